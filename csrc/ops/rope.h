// Rotary position encoding of a vector of a token's channels.
#pragma once

#include "tensor.h"

namespace fastfusion {

struct Turn {
  bool turns;
  Vec cos, sin;

  INLINE Vec operator()(Vec x) const { return turns ? x * cos + swap_pairs(x) * sin : x; }
};

class Rope {
 public:
  // `table` is [2, tokens, head size], or null for no rotation: each pair's (cos, cos), and then its (-sin, sin).
  // The first token's row is at `offset`.
  Rope(const Tensor* table = nullptr, Index offset = 0) {
    if (table) cos_ = table->floats() + offset, sin_ = cos_ + table->stride[0], channels_ = table->size[2];
  }

  bool turns() const { return cos_; }

  // A `direction` of -1 turns back, as a gradient must be.
  INLINE Turn turn(Index token, Index channel, float direction) const {
    if (!cos_) return {false, Vec{}, Vec{}};
    const Index at = token * channels_ + channel, count = channels_ - channel;
    return {true, load(cos_ + at, count), direction * load(sin_ + at, count)};
  }

  // For pairs (i, i + D/2), with a table whose rows are laid out likewise. It turns one token's channels in place.
  INLINE void turn_halves(Index token, float* channels, float direction) const {
    const Index half = channels_ / 2;
    const Elements x{channels, false};
    for (Index c = 0; c < half; c += kLanes) {
      const Index at = token * channels_ + half + c, count = half - c;
      const Vec cos = load(cos_ + at, count), sin = direction * load(sin_ + at, count);
      const Vec a = x.load(c, count), b = x.load(half + c, count);
      x.store(c, count, a * cos - b * sin), x.store(half + c, count, a * sin + b * cos);
    }
  }

 private:
  const float *cos_ = nullptr, *sin_ = nullptr;
  Index channels_ = 0;
};

}  // namespace fastfusion
