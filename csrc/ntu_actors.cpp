// The Kinect also tracks furniture, and gives a body a new ID when it loses it. These are the field's rules for
// finding the one or two actors, so their constants must not be tuned.
#include <algorithm>
#include <cmath>

#include "ntu.h"

namespace fastfusion::ntu {
namespace {

constexpr size_t kLongestGlimpse = 11;
constexpr double kWidestAspect = 0.8, kMostWideFrames = 0.69754;

// var(x) + var(y) + var(z) over the joints of many poses.
class Spread {
 public:
  void add(const float* pose) {
    for (const float* joint = pose; joint != pose + kPoseSize; joint += 3) {
      if (std::isnan(joint[0] + joint[1] + joint[2])) continue;
      ++joints_;
      for (int axis = 0; axis < 3; ++axis) {
        sums_[axis] += joint[axis];
        squares_ += double(joint[axis]) * joint[axis];
      }
    }
  }

  double total() const {
    if (!joints_) return 0;
    return (squares_ - (sums_[0] * sums_[0] + sums_[1] * sums_[1] + sums_[2] * sums_[2]) / joints_) / joints_;
  }

 private:
  double sums_[3] = {}, squares_ = 0, joints_ = 0;
};

bool upright(const float* pose) {
  float low[2] = {INFINITY, INFINITY}, high[2] = {-INFINITY, -INFINITY};
  for (const float* joint = pose; joint != pose + kPoseSize; joint += 3) {
    for (int axis = 0; axis < 2; ++axis) {
      low[axis] = std::min(low[axis], joint[axis]);
      high[axis] = std::max(high[axis], joint[axis]);
    }
  }
  return high[0] - low[0] <= kWidestAspect * (high[1] - low[1]);
}

struct Candidate {
  const Track* track;
  double score, wide_share;
};

Candidate assess(const Track& track) {
  Spread all, when_upright;
  size_t wide = 0;
  for (size_t start = 0; start < track.poses.size(); start += kPoseSize) {
    const float* pose = &track.poses[start];
    all.add(pose);
    if (upright(pose)) when_upright.add(pose);
    else ++wide;
  }
  const size_t frames = track.frames.size();
  return {&track, wide == frames ? all.total() : std::min(all.total(), when_upright.total()), double(wide) / frames};
}

// Candidates come best first, and the best stays if none would.
template <class Rule>
void drop(std::vector<Candidate>& candidates, Rule spurious) {
  const Candidate best = candidates.front();
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), spurious), candidates.end());
  if (candidates.empty()) candidates.push_back(best);
}

std::vector<const Track*> ranked(const std::vector<Track>& tracks) {
  if (tracks.size() == 1) return {&tracks.front()};
  std::vector<Candidate> candidates;
  for (const Track& track : tracks) candidates.push_back(assess(track));
  std::stable_sort(candidates.begin(), candidates.end(), [](auto& a, auto& b) { return a.score > b.score; });
  drop(candidates, [](const Candidate& c) { return c.track->frames.size() <= kLongestGlimpse; });
  drop(candidates, [](const Candidate& c) { return c.wide_share >= kMostWideFrames; });
  std::vector<const Track*> kept;
  for (const Candidate& candidate : candidates) kept.push_back(candidate.track);
  return kept;
}

struct Person {
  std::vector<const Track*> tracks;
  int first = INT32_MAX, last = -1;

  bool adopt(const Track* track) {
    if (std::min(last, track->frames.back()) > std::max(first, track->frames.front())) return false;
    tracks.push_back(track);
    first = std::min(first, track->frames.front());
    last = std::max(last, track->frames.back());
    return true;
  }
};

}  // namespace

Actors choose_actors(const std::vector<Track>& tracks) {
  if (tracks.empty()) return {};
  Person persons[2];
  for (const Track* track : ranked(tracks)) {
    if (!persons[0].adopt(track)) persons[1].adopt(track);
  }

  // Frames that held only dropped bodies are closed up.
  std::vector<int> places(std::max(persons[0].last, persons[1].last) + 1);
  for (const Person& person : persons) {
    for (const Track* track : person.tracks) {
      for (int frame : track->frames) places[frame] = 1;
    }
  }
  Actors actors;
  for (int& place : places) place = place ? actors.frames++ : -1;

  actors.persons = persons[1].tracks.empty() ? 1 : 2;
  actors.values.resize(size_t(actors.persons) * actors.frames * kPoseSize);
  for (size_t person = 0; person < 2; ++person) {
    for (const Track* track : persons[person].tracks) {
      for (size_t i = 0; i < track->frames.size(); ++i) {
        const size_t row = person * actors.frames + places[track->frames[i]];
        std::copy_n(&track->poses[i * kPoseSize], kPoseSize, &actors.values[row * kPoseSize]);
      }
    }
  }
  return actors;
}

}  // namespace fastfusion::ntu
