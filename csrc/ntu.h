// NTU RGB+D's `.skeleton` text: parsing it, and choosing the actors among the bodies that it records.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace fastfusion::ntu {

constexpr int kJoints = 25, kPoseSize = 3 * kJoints;
constexpr int kMaxBodiesInFrame = 16, kMaxTracks = 1024;

// The poses that share a body ID. Frames are numbered without those that have no body.
struct Track {
  uint64_t id;
  std::vector<int> frames;
  std::vector<float> poses;
};

// values[person][frame][joint][axis], zero where a person is absent.
struct Actors {
  int persons = 0, frames = 0;
  std::vector<float> values;
};

// Throws std::invalid_argument with the line and the cause. Memory follows the text, never its counts.
std::vector<Track> parse(std::string_view text, int max_frames);

Actors choose_actors(const std::vector<Track>& tracks);

}  // namespace fastfusion::ntu
