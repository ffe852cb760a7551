// `beta_attention` and `axis_attention`, at any length and in memory that is linear in it.
//
// Scores are held as [key, query], so a softmax runs down the rows with a query in each lane. A block of queries sees
// all the keys at once. The backward pass therefore computes the weights again, and needs nothing saved.
#include <optional>

#include "export.h"
#include "matrix.h"
#include "rope.h"
#include "softmax.h"
#include "tiny_attention.h"

namespace fastfusion {
namespace {

constexpr Index kBlock = kRegisters / 8 * kLanes;  // queries: the width of the product's largest tile
constexpr Index kSpan = 512;  // queries in a task of the forward pass, so that one long sequence fills the threads

// The tensors are [batch, group, head, token, channel], with neighbouring channels.
struct Problem {
  const Tensor &q, &k, &v;
  const Tensor* mask;  // [batch, group, token]
  bool masks_queries;
  const Tensor& log_betas;  // [head]
  Rope rope;
  float scale;
  bool causal;

  Index sequences() const { return q.size[0] * q.size[1] * q.size[2]; }
  Index cost() const { return sequences() * (q.size[3] + 8) * (k.size[3] + 8) * q.size[4] / 8; }

  std::optional<TinyProblem> as_tiny() const {
    const auto [shorter, longer] = std::minmax(q.size[3], k.size[3]);
    if (!shorter || longer > TinyProblem::kMostTokens || rope.turns() || causal) return {};
    return TinyProblem{q, k, v, mask, masks_queries, log_betas, scale};
  }
};

class Sequence {
 public:
  explicit Sequence(const Problem& problem)
      : p_(problem),
        queries_(p_.q.size[3]),
        keys_(p_.k.size[3]),
        channels_(p_.q.size[4]),
        block_(std::min(queries_, kBlock)),
        k_(keys_, channels_),
        v_(keys_, channels_),
        dk_(keys_, channels_),
        dv_(keys_, channels_),
        q_(block_, channels_),
        dout_(block_, channels_),
        result_(block_, channels_),
        by_channel_(channels_, block_),
        weights_(keys_, block_),
        dscores_(keys_, block_) {}

  void forward(Index sequence, Index span, const Tensor& out) {
    start(sequence);
    for (Index first = span * kSpan; first < std::min(queries_, (span + 1) * kSpan); first += kBlock) {
      const Tokens block = weigh(first);
      multiply(result_, weights_.transposed(), v_, block.count, channels_, keys_seen(block));
      write(out, result_, block);
    }
  }

  // Returns β's gradient.
  float backward(Index sequence, const Tensor& dout, const Tensor& dq, const Tensor& dk, const Tensor& dv) {
    start(sequence);
    Vec dbeta{};
    Index written = 0;  // rows of dk_ and dv_
    for (Index first = 0; first < queries_; first += kBlock) {
      const Tokens block = weigh(first);
      const Index seen = keys_seen(block);
      read(dout_, dout, block);
      transpose(by_channel_, dout_, block.count, channels_);
      multiply(dscores_, v_, by_channel_, seen, block.count, channels_);
      for (Index query = 0; query < block.count; query += kLanes) {
        dbeta -= scores(query, seen).differentiate(dscores_[0] + query) * inverse_totals_[query / kLanes];
      }
      multiply(result_, dscores_.transposed(), k_, block.count, channels_, seen);
      write(dq, result_, block, p_.scale, p_.rope);
      if (first) clear_gradients(written, seen);
      multiply(dk_, dscores_, q_, seen, channels_, block.count, first ? Into::kAdd : Into::kSet);
      multiply(dv_, weights_, dout_, seen, channels_, block.count, first ? Into::kAdd : Into::kSet);
      written = seen;
    }
    clear_gradients(written, keys_);
    write(dk, dk_, all_keys(), 1, p_.rope);
    write(dv, dv_, all_keys());
    return sum(dbeta);
  }

 private:
  struct Tokens {
    Index first, count;
    bool masked;
  };

  struct Place {
    Index batch, group, head;

    Index in(const Tensor& x) const { return x.at(batch, group, head); }
  };

  Place place(Index sequence) const {
    const Index heads = p_.q.size[2], groups = p_.q.size[1];
    return {sequence / heads / groups, sequence / heads % groups, sequence % heads};
  }

  Tokens all_keys() const { return {0, keys_, p_.mask != nullptr}; }
  Index keys_seen(Tokens block) const { return p_.causal ? std::min(keys_, block.first + block.count) : keys_; }
  bool present(Index token) const { return p_.mask->bytes()[p_.mask->at(at_.batch, at_.group, token)]; }
  Scores<1> scores(Index query, Index keys) const { return {weights_[0] + query, keys, weights_.pitch}; }

  void start(Index sequence) {
    at_ = place(sequence), soon_ = place(sequence + ceil_div(kLanes, std::max<Index>(keys_, 1)));
    read(k_, p_.k, all_keys(), 1, p_.rope);
    read(v_, p_.v, all_keys());
  }

  // Fills q_, weights_ and inverse_totals_ for the block of queries that starts at `first`.
  Tokens weigh(Index first) {
    const Tokens block{first, std::min(kBlock, queries_ - first), p_.mask && p_.masks_queries};
    const Index seen = keys_seen(block);
    read(q_, p_.q, block, p_.scale, p_.rope);
    transpose(by_channel_, q_, block.count, channels_);
    multiply(weights_, k_, by_channel_, seen, block.count, channels_);
    for (Index key = 0; (p_.mask || p_.causal) && key < seen; ++key) {
      const Index blind = p_.mask && !present(key) ? padded(block.count) : p_.causal ? key - first : 0;
      std::fill_n(weights_[key], std::max<Index>(blind, 0), -INFINITY);
    }
    for (Index query = 0; query < block.count; query += kLanes) {
      inverse_totals_[query / kLanes] = scores(query, seen).softmax(p_.log_betas.floats()[at_.head]);
    }
    return block;
  }

  // An absent token may hold NaN, so it is read and written as zeros.
  template <bool kReads>
  INLINE void copy(const Tensor& x, Rows rows, Tokens tokens, float scale, Rope rope) const {
    const Index step = x.stride[3], channels = channels_, ahead = soon_.in(x)-at_.in(x);
    x.with_known_type([&](Elements elements) INLINED {
      Index at = at_.in(x) + tokens.first * step;
      float* row = rows[0];
      for (Index token = tokens.first; token < tokens.first + tokens.count; ++token, at += step, row += rows.pitch) {
        const bool keep = !tokens.masked || present(token);
        for (Index c = 0; c < channels; c += kLanes) {
          elements.prefetch(at + c + ahead);
          const Vec value = keep ? (kReads ? elements.load(at + c, channels - c) : load(row + c)) * scale : Vec{};
          if (kReads) store(row + c, rope.turn(token, c, 1)(value));
          else elements.store(at + c, channels - c, rope.turn(token, c, -1)(value));
        }
      }
    });
  }

  INLINE void read(Rows to, const Tensor& x, Tokens tokens, float scale = 1, Rope rope = {}) const {
    copy<true>(x, to, tokens, scale, rope);
  }

  INLINE void write(const Tensor& x, Rows from, Tokens tokens, float scale = 1, Rope rope = {}) const {
    copy<false>(x, from, tokens, scale, rope);
  }

  void clear_gradients(Index first, Index last) {
    std::fill(dk_[first], dk_[last], 0.f);
    std::fill(dv_[first], dv_[last], 0.f);
  }

  const Problem& p_;
  const Index queries_, keys_, channels_, block_;
  Place at_{}, soon_{};  // this sequence, and the one to prefetch
  Matrix k_, v_, dk_, dv_, q_, dout_, result_, by_channel_, weights_, dscores_;
  Vec inverse_totals_[kBlock / kLanes];
};

void attention_forward(const Pool& pool, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor* mask,
                       Index masks_queries, const Tensor& log_betas, const Tensor* rope, double scale, Index causal,
                       const Tensor& out) {
  const Problem problem{q, k, v, mask, bool(masks_queries), log_betas, Rope(rope), float(scale), bool(causal)};
  if (const auto tiny = problem.as_tiny()) {
    return each_tiny_task(pool, *tiny, [&](auto& heads, Index task) { heads.forward(task, out); });
  }
  const Index spans = ceil_div(q.size[3], kSpan);
  for_each_task(pool, problem.sequences() * spans, problem.cost(), [&] {
    return [&, sequence = Sequence(problem)](Index task) mutable { sequence.forward(task / spans, task % spans, out); };
  });
}

// `dbetas` has an element for each sequence.
void attention_backward(const Pool& pool, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor* mask,
                        Index masks_queries, const Tensor& log_betas, const Tensor* rope, double scale, Index causal,
                        const Tensor& dout, const Tensor& dq, const Tensor& dk, const Tensor& dv,
                        const Tensor& dbetas) {
  const Problem problem{q, k, v, mask, bool(masks_queries), log_betas, Rope(rope), float(scale), bool(causal)};
  if (const auto tiny = problem.as_tiny()) {
    return each_tiny_task(pool, *tiny,
                          [&](auto& heads, Index task) { heads.backward(task, dout, dq, dk, dv, dbetas); });
  }
  for_each_task(pool, problem.sequences(), problem.cost(), [&] {
    return [&, sequence = Sequence(problem)](Index task) mutable {
      dbetas.floats()[task] = sequence.backward(task, dout, dq, dk, dv);
    };
  });
}

EXPORT(attention_forward);
EXPORT(attention_backward);

}  // namespace
}  // namespace fastfusion
