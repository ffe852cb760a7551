// Walks a dense x [batch, channel, ...] in the order of its memory, whether that is planes or channels-last.
#pragma once

#include <numeric>
#include <vector>

#include "parallel.h"
#include "tensor.h"

namespace fastfusion {

using PerChannel = std::vector<double>;

// One vector of x. Its lanes' channels are those of `slot` in a table from `ChannelWalk::spread`.
struct Place {
  Elements x;
  Index offset, count, slot;
  float weight;  // its sample's

  bool absent() const { return weight <= 0; }

  // Other tensors have x's type and layout.
  INLINE Vec load(void* tensor) const { return Elements{tensor, x.is_bfloat16}.load(offset, count); }
  INLINE void store(void* tensor, Vec value) const { Elements{tensor, x.is_bfloat16}.store(offset, count, value); }
};

// In planes, a slot is a channel. Channels-last memory repeats its channels after a period of whole vectors, and each
// of those is a slot.
class ChannelWalk {
 public:
  ChannelWalk(const Pool& pool, const Tensor& x, const Tensor* sample_weight)
      : pool_(pool),
        x_(x),
        weights_(sample_weight),
        planar_(x.elements > x.size[0] * x.size[1] && x.stride[1] != 1),
        batch_(planar_ || weights_ ? x.size[0] : 1),  // where nothing tells samples apart, they are one long sample
        channels_(x.size[1]),
        positions_(x.elements / std::max<Index>(batch_ * channels_, 1)),
        sample_(channels_ * positions_),
        period_(std::min(std::lcm(channels_, 4 * kLanes), padded(std::max(sample_, channels_)))),
        slots_(planar_ ? channels_ : period_ / kLanes),
        piece_(planar_ ? positions_ : 32 * period_),
        pieces_(planar_ ? channels_ : ceil_div(sample_, piece_)) {}

  // The values that a channel has, counted by their samples' weights.
  double count() const {
    double samples = 0;
    for (Index b = 0; b < batch_; ++b) samples += weight(b);
    return samples * positions_;
  }

  // A table with `value(channel)` in each lane.
  template <class Value>
  std::vector<Vec> spread(Value value) const {
    std::vector<Vec> table(slots_);
    float* const lanes = reinterpret_cast<float*>(table.data());
    for (Index c = 0; c < channels_; ++c) {
      if (planar_) table[c] = splat(value(c));
      else lanes[c] = value(c);
    }
    for (Index i = channels_; !planar_ && i < period_; i += channels_) {
      std::copy_n(lanes, std::min(channels_, period_ - i), lanes + i);
    }
    return table;
  }

  template <class Visit>
  void each(Visit visit) const {
    for_each_task(pool_, batch_ * pieces_, batch_ * sample_, [&] { return [&](Index piece) { walk(piece, visit); }; });
  }

  // Each channel's totals of the two vectors that `visit(place)` returns, over the samples that are present.
  template <class Visit>
  std::pair<PerChannel, PerChannel> sum(Visit visit) const {
    constexpr Index kLeastPart = 1 << 15;
    const Index pieces = batch_ * pieces_;
    const Index parts = std::min({kMostPartials, 1 + batch_ * sample_ / kLeastPart, std::max<Index>(pieces, 1)});
    std::vector<Sums> partials(parts * slots_);
    for_each_task(pool_, parts, batch_ * sample_, [&] {
      return [&, recent = std::vector<Sums>(slots_)](Index part) mutable {
        const Range range(pieces, part, parts);
        for (Index piece = range.first; piece < range.last; ++piece) {
          if (!(weight(piece / pieces_) <= 0)) sum_piece(piece, visit, recent.data(), &partials[part * slots_]);
        }
      };
    });
    for (Index i = parts * slots_ - 1; i >= slots_; --i) partials[i - slots_] += partials[i];
    PerChannel first(channels_), second(channels_);
    each_lane([&](Index slot, Index lane, Index c) {
      first[c] += partials[slot].first[lane], second[c] += partials[slot].second[lane];
    });
    return {first, second};
  }

  struct Sums {
    Vec first, second;

    INLINE void operator+=(Sums other) { first += other.first, second += other.second; }
  };

 private:
  float weight(Index sample) const { return weights_ ? weights_->floats()[sample] : 1; }

  template <class Visit>
  void each_lane(Visit visit) const {
    for (Index slot = 0, c = 0; slot < slots_; ++slot) {
      for (Index lane = 0; lane < kLanes; ++lane, c = c + 1 == channels_ ? 0 : c + 1) {
        visit(slot, lane, planar_ ? slot : c);
      }
    }
  }

  template <class Visit>
  INLINE void walk(Index piece, Visit visit) const {
    const Index sample = piece / pieces_, index = piece % pieces_, slots = slots_, step = !planar_;
    const Index first = sample * sample_ + index * piece_, end = std::min(first + piece_, (sample + 1) * sample_);
    x_.with_known_type([&](Elements x) INLINED {
      Place place{x, first, kLanes, planar_ ? index : 0, weight(sample)};
      for (; place.offset + kLanes <= end; place.offset += kLanes) {
        visit(place);
        if ((place.slot += step) == slots) place.slot = 0;
      }
      if ((place.count = end - place.offset)) visit(place);
    });
  }

  // A piece is summed by itself first, as a long sum of floats loses precision.
  template <class Visit>
  void sum_piece(Index piece, Visit visit, Sums* recent, Sums* totals) const {
    if (planar_) {
      Sums sums{};
      walk(piece, [&](Place place) INLINED { sums += visit(place); });
      return totals[piece % pieces_] += sums;
    }
    walk(piece, [=](Place place) INLINED { recent[place.slot] += visit(place); });
    for (Index slot = 0; slot < slots_; ++slot) totals[slot] += std::exchange(recent[slot], Sums{});
  }

  const Pool& pool_;
  const Elements x_;
  const Tensor* weights_;
  const bool planar_;
  const Index batch_, channels_, positions_, sample_, period_, slots_, piece_, pieces_;
};

}  // namespace fastfusion
