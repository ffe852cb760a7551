// Softmax-β, exp(s) / (Σ exp(s) + β), and its gradient, in place.
#pragma once

#include "simd.h"

namespace fastfusion {

// `count` vectors, `step` floats apart. A row of scores has the same kRun neighbouring lanes in each.
template <int kRun>
struct Scores {
  float* data;
  Index count, step;

  // Scores of -inf get no weight. Returns exp(unit) / (Σ exp(s) + β), which β's gradient needs, or with a unit of
  // log β that of log β.
  INLINE Vec softmax(float log_beta, float unit = 0) const {
    const auto [data, count, step] = *this;
    Vec top = splat(log_beta);
    for (Index i = 0; i < count; ++i) top = max(load(data + i * step), top);
    top = across<kRun / 2>(top, [](Vec a, Vec b) { return max(a, b); });
    top = top == -INFINITY ? Vec{} : top;
    Vec total{};
    for (Index i = 0; i < count; ++i) {
      const Vec weight = bounded_exp(load(data + i * step) - top);
      store(data + i * step, weight);
      total += weight;
    }
    total = sum_across<kRun / 2>(total) + (log_beta == -INFINITY ? Vec{} : exp(log_beta - top));
    const Vec share = 1 / (total == 0 ? splat(1) : total);
    for (Index i = 0; i < count; ++i) store(data + i * step, load(data + i * step) * share);
    return exp(unit - top) * share;
  }

  // After `softmax`: turns the weights' gradient, laid out as they are, into the scores'. Returns Σ weight · gradient.
  INLINE Vec differentiate(float* gradient) const {
    const auto [data, count, step] = *this;
    Vec mean{};
    for (Index i = 0; i < count; ++i) mean += load(data + i * step) * load(gradient + i * step);
    mean = sum_across<kRun / 2>(mean);
    for (Index i = 0; i < count; ++i) {
      store(gradient + i * step, load(data + i * step) * (load(gradient + i * step) - mean));
    }
    return mean;
  }
};

}  // namespace fastfusion
