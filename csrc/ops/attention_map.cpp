// Pooled attention's map, alpha · activation(scale · Σ_segments rope(q + bias)·rope(k + bias)ᵀ) + prior.
//
// One head of one sample stays in the cache through all its steps. The backward pass computes its weights again.
#include "export.h"
#include "factor.h"
#include "rope.h"
#include "softmax.h"

namespace fastfusion {
namespace {

enum Activation : Index { kSoftmax, kTanh, kRelu };

constexpr Index kRows = 48;  // of the map at a time

// q and k are [batch, segment, token, head, channel], and the map is [batch, token, head, token]. The last axes are
// contiguous, and so are the small tensors.
struct Problem {
  Tensor q, k;
  const Tensor* bias;  // [2, head, channel]
  const Tensor *table, &log_betas, *alpha;
  float scale;
  Activation activation;
};

// q's or k's half of a packed tensor, which has an axis of 2 before the heads.
Tensor half(Tensor qk, Index side) {
  qk.data = qk.bytes() + side * qk.stride[3] * (qk.is_bfloat16 ? 2 : 4);
  for (int axis : {3, 4}) qk.size[axis] = qk.size[axis + 1], qk.stride[axis] = qk.stride[axis + 1];
  return qk;
}

Vec tanh(Vec x) {
  const Vec square = x * x;  // near zero the difference below cancels, and the series does not
  const Vec series = x * (1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315))));
  return square < 0.02f ? series : 2 * sigmoid(2 * x) - 1;
}

class Head {
 public:
  explicit Head(const Problem& problem)
      : p_(problem),
        tokens_(p_.q.size[2]),
        depth_(p_.q.size[1] * p_.q.size[4]),
        block_(std::min(kRows, tokens_)),
        q_(p_.q, block_, depth_, kLanes),
        k_(p_.q, tokens_, depth_, kLanes),
        dscores_(p_.q, block_, tokens_),
        weights_(block_, tokens_),
        dq_(block_, depth_ + kLanes),
        dk_(tokens_, depth_ + kLanes) {}

  void forward(Index b, Index h, const Tensor* prior, const Tensor& map) {
    start(b, h);
    for (Index first = 0; first < tokens_; first += kRows) {
      weigh(first);
      map.with_known_type([&, gain = gain_](Elements target) INLINED {
        for (Index r = 0; r < q_.rows; ++r) {
          const float *weights = weights_[r], *shifts = prior ? prior->floats() + prior->at(h, first + r) : nullptr;
          each_vector(tokens_, [=, out = map.at(b, first + r, h)](Index w, Index count) INLINED {
            target.store(out + w, count, gain * load(weights + w) + (shifts ? load(shifts + w, count) : Vec{}));
          });
        }
      });
    }
  }

  // Adds to `dprior`. `sums` [2 + 2 · channels] gets the gradients of alpha, β, q's bias and k's.
  void backward(Index b, Index h, const Tensor& dmap, const Tensor& dqk, Rows dprior, float* sums) {
    start(b, h);
    std::fill_n(sums, 2 + 2 * p_.q.size[4], 0.f);
    const Right keys = k_.right();
    for (Index first = 0; first < tokens_; first += kRows) {
      weigh(first);
      dscores_.rows = q_.rows;
      Vec dalpha{}, dbeta{};
      dmap.with_known_type([&, gain = gain_](Elements source) INLINED {
        for (Index r = 0; r < q_.rows; ++r) {
          float *const weights = weights_[r], *const gradient = dscores_[r], *const total = dprior[first + r];
          each_vector(tokens_, [&, in = dmap.at(b, first + r, h)](Index w, Index count) INLINED {
            const Vec incoming = source.load(in + w, count);
            add_to(total + w, incoming), store(gradient + w, gain * incoming);
            dalpha += incoming * load(weights + w);
          });
        }
      });
      for (Index r = 0; r < q_.rows; ++r) dbeta += differentiate(r);
      sums[0] += sum(dalpha), sums[1] += dbeta[0];
      multiply(dq_, dscores_.left(), keys);
      turn<false>(half(dqk, 0), dq_, first, q_.rows, p_.scale, sums + 2);
      multiply(dk_, dscores_.left_transposed(), q_.right(), first ? Into::kAdd : Into::kSet);
    }
    turn<false>(half(dqk, 1), dk_, 0, tokens_, 1, sums + 2 + p_.q.size[4]);
  }

 private:
  void start(Index b, Index h) {
    b_ = b, h_ = h, gain_ = p_.alpha ? p_.alpha->floats()[h] : 1;
    read(k_, p_.k, 1, 0, 1);
    keys_ = k_.right_transposed();
  }

  void read(const Factor& to, const Tensor& x, Index side, Index first, float scale) const {
    for (Index r = 0; r < to.rows; ++r) store(to[r] + padded(depth_) - kLanes, Vec{});
    turn<true>(x, to, first, to.rows, scale, p_.bias ? p_.bias->floats() + p_.bias->at(side, h_) : nullptr);
  }

  // Between a tensor and rows that have the segments side by side. Reading adds `bias`, and writing adds to it.
  template <bool kReads>
  void turn(const Tensor& x, Rows rows, Index first, Index tokens, float scale, float* bias) const {
    const Index segments = x.size[1], channels = x.size[4], step = x.stride[1], ahead = 8 * x.stride[2];
    x.with_known_type([&, rope = Rope(p_.table)](Elements elements) INLINED {
      // The last vector goes first, since its unused lanes reach into the next segment.
      for (Index c = padded(channels) - kLanes, count = channels - c; c >= 0; c -= kLanes, count = kLanes) {
        const Vec shift = kReads && bias ? load(bias + c, count) : Vec{};
        Vec total{};
        for (Index r = 0; r < tokens; ++r) {
          const Turn turn = rope.turn(first + r, c, kReads ? 1 : -1);
          float* row = rows[r] + c;
          for (Index s = 0, at = x.at(b_, 0, first + r, h_) + c; s < segments; ++s, at += step, row += channels) {
            elements.prefetch(at + ahead);
            const Vec y = turn(kReads ? elements.load(at, count) + shift : load(row)) * scale;
            if (kReads) store(row, y);
            else elements.store(at, count, y), total += y;
          }
        }
        if (!kReads) Elements{bias, false}.store(c, count, load(bias + c, count) + total);
      }
    });
  }

  Scores<kLanes> scores(Index r) const { return {weights_[r], ceil_div(tokens_, kLanes), kLanes}; }

  // Fills q_ and weights_ for the rows from `first` on.
  void weigh(Index first) {
    q_.rows = std::min(kRows, tokens_ - first);
    read(q_, p_.q, 0, first, p_.scale);
    multiply(weights_, q_.left(), keys_);
    const Index last = padded(tokens_) - kLanes;
    for (Index r = 0; r < q_.rows; ++r) {
      float* const row = weights_[r];
      store(row + last,
            first_lanes(tokens_ - last) ? load(row + last) : splat(p_.activation == kSoftmax ? -INFINITY : 0));
      if (p_.activation == kSoftmax) inverse_totals_[r] = scores(r).softmax(p_.log_betas.floats()[h_])[0];
      for (Index w = 0; p_.activation != kSoftmax && w < tokens_; w += kLanes) {
        store(row + w, p_.activation == kTanh ? tanh(load(row + w)) : max(Vec{}, load(row + w)));
      }
    }
  }

  // Turns a row of the weights' gradient into the scores', and returns β's.
  INLINE Vec differentiate(Index r) const {
    float* const gradient = dscores_[r];
    if (p_.activation == kSoftmax) return -scores(r).differentiate(gradient) * inverse_totals_[r];
    for (Index w = 0; w < tokens_; w += kLanes) {
      const Vec y = load(weights_[r] + w), dy = load(gradient + w);
      store(gradient + w, p_.activation == kTanh ? dy * (1 - y * y) : y > 0 ? dy : Vec{});
    }
    return Vec{};
  }

  const Problem& p_;
  const Index tokens_, depth_, block_;
  Factor q_, k_, dscores_;
  Matrix weights_, dq_, dk_;
  Right keys_{};
  Index b_ = 0, h_ = 0;
  float gain_ = 1, inverse_totals_[kRows];
};

void map_forward(const Pool& pool, const Tensor& q, const Tensor* k, const Tensor* bias, const Tensor* table,
                 const Tensor& log_betas, const Tensor* alpha, double scale, Activation activation, const Tensor* prior,
                 const Tensor& map) {
  const Problem problem{k ? q : half(q, 0), k ? *k : half(q, 1), bias, table, log_betas, alpha,
                        float(scale),       activation};
  const Index heads = map.size[2];
  for_each_task(pool, map.size[0] * heads, 4 * map.elements, [&] {
    return [&, head = Head(problem)](Index task) mutable { head.forward(task / heads, task % heads, prior, map); };
  });
}

// `dqk` is packed. `sums` is [batch, head, 2 + 2 · channel], as in Head::backward.
void map_backward(const Pool& pool, const Tensor& q, const Tensor* k, const Tensor* bias, const Tensor* table,
                  const Tensor& log_betas, const Tensor* alpha, double scale, Activation activation, const Tensor& dmap,
                  const Tensor& dqk, const Tensor& dprior, const Tensor& sums) {
  const Problem problem{k ? q : half(q, 0), k ? *k : half(q, 1), bias, table, log_betas, alpha,
                        float(scale),       activation};
  const Index batch = dmap.size[0], tokens = dmap.size[1], heads = dmap.size[2];
  // The prior's gradient is summed apart for each chunk of samples. Large maps get fewer chunks.
  constexpr Index kMostFloats = 1 << 19, kLeastChunks = 2;
  const Index chunks = std::clamp<Index>(batch, 1, std::max(kLeastChunks, kMostFloats / dprior.elements));
  const Matrix partials(chunks * heads * tokens, tokens);
  for_each_task(pool, chunks * heads, 8 * dmap.elements, [&] {
    return [&, head = Head(problem)](Index task) mutable {
      const Index h = task % heads;
      const Range range(batch, task / heads, chunks);
      const Rows partial{partials[task * tokens], partials.pitch};
      std::fill(partial[0], partial[tokens], 0.f);
      for (Index b = range.first; b < range.last; ++b) {
        head.backward(b, h, dmap, dqk, partial, sums.floats() + sums.at(b, h));
      }
    };
  });
  for (Index row = 0; row < heads * tokens; ++row) {
    each_vector(tokens, [&](Index w, Index count) INLINED {
      Vec total{};
      for (Index chunk = 0; chunk < chunks; ++chunk) total += load(partials[chunk * heads * tokens + row] + w);
      dprior.store(row * tokens + w, count, total);
    });
  }
}

EXPORT(map_forward);
EXPORT(map_backward);

}  // namespace
}  // namespace fastfusion
