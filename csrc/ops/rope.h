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
  Rope(const Tensor* table = nullptr) {
    if (table) cos_ = table->floats(), sin_ = cos_ + table->stride[0], channels_ = table->size[2];
  }

  bool turns() const { return cos_; }

  // A `direction` of -1 turns back, as a gradient must be.
  INLINE Turn turn(Index token, Index channel, float direction) const {
    if (!cos_) return {false, Vec{}, Vec{}};
    const Index at = token * channels_ + channel, count = channels_ - channel;
    return {true, load(cos_ + at, count), direction * load(sin_ + at, count)};
  }

 private:
  const float *cos_ = nullptr, *sin_ = nullptr;
  Index channels_ = 0;
};

}  // namespace fastfusion
