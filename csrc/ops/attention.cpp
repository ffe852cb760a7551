// Every attention but the pooled one, at any length and in memory that is linear in it.
//
// Scores are held as [key, query], so a softmax runs down the rows with a query in each lane. A block of queries sees
// all its keys at once. The backward pass therefore computes the weights again, and needs nothing saved.
#include <optional>

#include "attention_pairs.h"
#include "export.h"
#include "factor.h"
#include "rope.h"
#include "softmax.h"
#include "tiny_attention.h"

namespace fastfusion {
namespace {

constexpr Index kBlock = kRegisters / 8 * kLanes;  // queries: the width of the product's largest tile
constexpr Index kSpan = 512;  // queries in a task of the forward pass, so that one long sequence fills the threads

// The whole numbers of a call, as ops/cpu/attention.py lists them.
struct Settings {
  Index axes[4];  // where the tensors have their batch, group (-1 for nowhere), head and token
  Index masks_queries, sinks, halves, earliest, latest, table_query, noise_is_seeds, threshold;

  explicit Settings(const Index* numbers) { memcpy(static_cast<void*>(this), numbers, sizeof *this); }

  // x as [batch, group, head, token, channel]. A packed x has a `part` for each of q, k and v.
  Tensor view(const Tensor& x, std::optional<Index> part = {}) const {
    const Index last = axes[1] < 0 ? 2 : 3;  // a packed tensor has its parts there
    Tensor result = x;
    for (Index to = 0; to < 5; ++to) {
      const Index plain = to < 4 ? axes[to] : last + 1, from = plain + (part && plain >= last);
      result.size[to] = plain < 0 ? 1 : x.size[from], result.stride[to] = plain < 0 ? 0 : x.stride[from];
    }
    if (part) result.data = x.bytes() + *part * x.stride[last] * (x.is_bfloat16 ? 2 : 4), result.elements /= 3;
    return result;
  }
};

// The inputs or their gradients, with neighbouring channels. Without k and v, q is packed.
struct Triple {
  Tensor q, k, v;

  Triple(const Settings& settings, const Tensor& q, const Tensor* k, const Tensor* v)
      : q(k ? settings.view(q) : settings.view(q, 0)),
        k(k ? settings.view(*k) : settings.view(q, 1)),
        v(v ? settings.view(*v) : settings.view(q, 2)) {}
};

struct Problem : Triple {
  Settings settings;
  const Tensor* mask;       // [batch, group, token]
  const Tensor& log_betas;  // [head], or [group · head]
  const Tensor* table;      // as `Rope` takes it, with a last axis for the batch if the samples differ
  const Tensor* bias;
  Dropout dropout;
  float scale;

  Problem(const Tensor& q, const Tensor* k, const Tensor* v, const Tensor* mask, const Tensor& log_betas,
          const Tensor* table, const Tensor* bias, const Tensor* noise, const Settings& settings, float scale,
          float gain)
      : Triple(settings, q, k, v),
        settings(settings),
        mask(mask),
        log_betas(log_betas),
        table(table),
        bias(bias),
        dropout{noise, bool(settings.noise_is_seeds), uint32_t(settings.threshold), gain},
        scale(scale) {}

  Index sequences() const { return q.size[0] * q.size[1] * q.size[2]; }
  Index cost() const { return sequences() * (q.size[3] + 8) * (k.size[3] + 8) * q.size[4] / 8; }
  Band band() const { return {settings.earliest, settings.latest}; }

  // `like_out` is the output or its gradient. A saved-tensor hook may hand back an input in another type than that.
  std::optional<TinyProblem> as_tiny(const Tensor& like_out) const {
    for (const Tensor* input : {&q, &k, &v}) {
      if (input->is_bfloat16 != like_out.is_bfloat16) return {};
    }
    const bool plain = !table && !bias && !dropout.noise && !settings.sinks && log_betas.size[0] == q.size[2] &&
                       v.size[4] == q.size[4] && !band().hides({0, k.size[3]}, {0, q.size[3]});
    const auto [shorter, longer] = std::minmax(q.size[3], k.size[3]);
    if (!plain || !shorter || longer > TinyProblem::kMostTokens) return {};
    return TinyProblem{q, k, v, mask, bool(settings.masks_queries), log_betas, scale};
  }
};

class Sequence {
 public:
  explicit Sequence(const Problem& problem)
      : p_(problem),
        queries_(p_.q.size[3]),
        keys_(p_.k.size[3]),
        channels_(p_.q.size[4]),
        values_(p_.v.size[4]),
        block_(std::min(queries_, kBlock)),
        k_(p_.q, keys_, channels_),
        v_(p_.q, keys_, values_),
        dk_(keys_, channels_),
        dv_(keys_, values_),
        q_(p_.q, block_, channels_),
        dout_(p_.q, block_, values_),
        result_(block_, std::max(channels_, values_)),
        weights_(p_.q, keys_, block_),
        dscores_(p_.q, keys_, block_),
        factors_(p_.dropout.noise ? keys_ : 0, block_) {}

  void forward(Index sequence, Index span, const Tensor& out) {
    const Tokens queries{span * kSpan, std::min(kSpan, queries_ - span * kSpan)};
    start(sequence, sequence + ceil_div(kLanes, keys_), queries);
    const Right values = v_.right();
    for (Index first = queries.first; first < queries.end(); first += kBlock) {
      const Tile weights = weigh(first);
      if (p_.dropout.noise) multiply_by(weights, factors_);
      mix(weights_, values, weights.keys);
      write(out, result_, weights.queries, masks_queries());
    }
  }

  // Returns the gradient of β, or of the sink. The bias's is added to `dbias`, from `offset` on, if that is there.
  float backward(Index sequence, Index next, const Tensor& dout, const Triple& to, const Tensor* dbias, Index offset) {
    start(sequence, next, {0, queries_});
    const Left values = v_.left();
    const Right keys = k_.right();
    Vec dbeta{};
    Index written = 0;  // rows of dk_ and dv_
    for (Index first = 0; first < queries_; first += kBlock) {
      const Tile weights = weigh(first), dscores{dscores_, weights.keys, weights.queries};
      const Tokens seen = weights.keys, block = weights.queries;
      read(dout_, dout, block, masks_queries());
      dout_.rows = dscores_.columns = block.count, dscores_.rows = seen.count;
      multiply(dscores_, values.rows_from(seen.first - held_.first, seen.count), dout_.right_transposed());
      if (p_.dropout.noise) multiply_by(dscores, factors_);
      for (Index query = 0; query < block.count; query += kLanes) {
        dbeta -= scores(query, seen).differentiate(dscores_[0] + query) * inverse_totals_[query / kLanes];
      }
      if (p_.dropout.noise) multiply_by(weights, factors_);
      if (dbias) add_bias_gradient(dscores, *dbias, offset + at_.in(*dbias));
      mix(dscores_, keys, seen);
      write(to.q, result_, block, masks_queries(), p_.scale, query_rope_);
      const Into into = written ? Into::kAdd : Into::kSet;
      clear_gradients(written, written ? seen.end() : seen.first);
      multiply(from(dk_, seen), dscores_.left(), q_.right(), into);
      multiply(from(dv_, seen), weights_.left(), dout_.right(), into);
      written = seen.end();
    }
    clear_gradients(written, keys_);
    write(to.k, dk_, {0, keys_}, p_.mask, 1, key_rope_);
    write(to.v, dv_, {0, keys_}, p_.mask);
    return sum(dbeta);
  }

 private:
  static Rows from(Rows rows, Tokens tokens) { return {rows[tokens.first], rows.pitch}; }

  Place place(Index sequence) const {
    const Index heads = p_.q.size[2], groups = p_.q.size[1];
    return {sequence / heads / groups, sequence / heads % groups, sequence % heads};
  }

  bool masks_queries() const { return p_.mask && p_.settings.masks_queries; }
  bool present(Index token) const { return p_.mask->bytes()[p_.mask->at(at_.batch, at_.group, token)]; }
  Scores<1> scores(Index query, Tokens keys) const { return {weights_[0] + query, keys.count, weights_.pitch}; }

  // From an even key on, since the products may take them in pairs. The band hides any key that this adds.
  Tokens seen_by(Tokens queries) const {
    const Tokens seen = p_.band().seen_by(queries, keys_);
    return {seen.first - seen.first % 2, seen.count + seen.first % 2};
  }

  // `soon` is the sequence to prefetch.
  void start(Index sequence, Index soon, Tokens queries) {
    sequence_ = sequence, at_ = place(sequence), soon_ = place(soon);
    log_beta_ = p_.log_betas.floats()[sequence % p_.log_betas.size[0]];
    if (p_.table) {
      key_rope_ = Rope(p_.table, at_.batch * p_.table->stride[3]);
      query_rope_ = Rope(p_.table, at_.batch * p_.table->stride[3] + p_.settings.table_query * channels_);
    }
    held_ = seen_by(queries), k_.rows = v_.rows = held_.count;
    read(k_, p_.k, held_, p_.mask, 1, key_rope_);
    read(v_, p_.v, held_, p_.mask);
    keys_left_ = k_.left();
  }

  // Fills q_, weights_, inverse_totals_ and dropout's factors_ for the block of queries that starts at `first`.
  Tile weigh(Index first) {
    const Tokens block{first, std::min(kBlock, queries_ - first)}, seen = seen_by(block);
    const Tile weights{weights_, seen, block};
    read(q_, p_.q, block, masks_queries(), p_.scale, query_rope_);
    q_.rows = weights_.columns = block.count, weights_.rows = seen.count;
    multiply(weights_, keys_left_.rows_from(seen.first - held_.first, seen.count), q_.right_transposed());
    if (p_.bias) add_bias(weights, *p_.bias, at_);
    for (Index key = 0; p_.mask && key < seen.count; ++key) {
      if (!present(seen.first + key)) std::fill_n(weights_[key], padded(block.count), -INFINITY);
    }
    p_.band().hide(weights);
    for (Index query = 0; query < block.count; query += kLanes) {
      inverse_totals_[query / kLanes] = scores(query, seen).softmax(log_beta_, p_.settings.sinks ? log_beta_ : 0);
    }
    if (p_.dropout.noise) p_.dropout.fill({factors_, seen, block}, sequence_ * queries_ + first, keys_);
    return weights;
  }

  // result_ = for each query, the sum of the `seen` keys' rows times its numbers in the tile.
  void mix(const Factor& tile, Right rows, Tokens seen) {
    if (!seen.count) std::fill(result_[0], result_[tile.columns], 0.f);
    multiply(result_, tile.left_transposed(), rows.rows_from(seen.first - held_.first));
  }

  // An absent token may hold NaN, so it is read and written as zeros.
  template <bool kReads>
  INLINE void copy(const Tensor& x, Rows rows, Tokens tokens, bool masked, float scale, Rope rope) const {
    const Index step = x.stride[3], channels = x.size[4], ahead = soon_.in(x)-at_.in(x);
    x.with_known_type([&](Elements elements) INLINED {
      Index at = at_.in(x) + tokens.first * step;
      float* row = rows[0];
      for (Index token = tokens.first; token < tokens.end(); ++token, at += step, row += rows.pitch) {
        const bool keep = !masked || present(token);
        for (Index c = 0; c < channels; c += kLanes) {
          elements.prefetch(at + c + ahead);
          const Vec value = keep ? (kReads ? elements.load(at + c, channels - c) : load(row + c)) * scale : Vec{};
          if (kReads) store(row + c, rope.turn(token, c, 1)(value));
          else elements.store(at + c, channels - c, rope.turn(token, c, -1)(value));
        }
      }
    });
  }

  INLINE void read(Rows to, const Tensor& x, Tokens tokens, bool masked, float scale = 1, Rope rope = {}) const {
    copy<true>(x, to, tokens, masked, scale, p_.settings.halves ? Rope{} : rope);
    if (p_.settings.halves) turn_halves(to, tokens, rope, 1);
  }

  // It may change `rows`.
  INLINE void write(const Tensor& x, Rows rows, Tokens tokens, bool masked, float scale = 1, Rope rope = {}) const {
    if (p_.settings.halves) turn_halves(rows, tokens, rope, -1);
    copy<false>(x, rows, tokens, masked, scale, p_.settings.halves ? Rope{} : rope);
  }

  static void turn_halves(Rows rows, Tokens tokens, Rope rope, float direction) {
    for (Index i = 0; rope.turns() && i < tokens.count; ++i) rope.turn_halves(tokens.first + i, rows[i], direction);
  }

  void clear_gradients(Index first, Index last) {
    std::fill(dk_[first], dk_[last], 0.f);
    std::fill(dv_[first], dv_[last], 0.f);
  }

  const Problem& p_;
  const Index queries_, keys_, channels_, values_, block_;
  Index sequence_ = 0;
  Place at_{}, soon_{};
  float log_beta_ = 0;
  Rope query_rope_, key_rope_;
  Factor k_, v_;
  Matrix dk_, dv_;
  Factor q_, dout_;
  Matrix result_;
  Factor weights_, dscores_;
  Matrix factors_;
  Tokens held_{};  // the keys in k_ and v_
  Left keys_left_{};
  Vec inverse_totals_[kBlock / kLanes];
};

// The sequences that add to the same elements of a bias's gradient are split into shares, each with sums of its own.
// A task is one share, and goes through it in order.
class BiasTasks {
 public:
  // `sums` are [share, batch, group, head, key, query], with a size of 1 wherever the bias is broadcast.
  BiasTasks(const Problem& problem, const Tensor& sums) : p_(problem), sums_(sums), one_(sums) {
    for (Index axis = 0; axis < 5; ++axis) one_.stride[axis] = sums.size[axis + 1] > 1 ? sums.stride[axis + 1] : 0;
  }

  Index count() const { return sums_.size[0] * biases(); }

  template <class Visit>
  void each_sequence(Index task, Visit visit) const {
    const Index share = task / biases(), bias = task % biases();
    const Range users(p_.sequences() / biases(), share, sums_.size[0]);
    for (Index user = users.first; user < users.last; ++user) {
      visit(sequence(bias, user), sequence(bias, user + 1), &one_, sums_.at(share));
    }
  }

 private:
  Index biases() const { return sums_.size[1] * sums_.size[2] * sums_.size[3]; }

  Index sequence(Index bias, Index user) const {
    Index result = 0, step = 1;
    for (Index axis = 2; axis >= 0; step *= p_.q.size[axis--]) {
      Index& digits = sums_.size[axis + 1] > 1 ? bias : user;
      result += digits % p_.q.size[axis] * step, digits /= p_.q.size[axis];
    }
    return result;
  }

  const Problem& p_;
  const Tensor& sums_;
  Tensor one_;  // a share, broadcast like the bias
};

void attention_forward(const Pool& pool, const Tensor& q, const Tensor* k, const Tensor* v, const Tensor* mask,
                       const Tensor& log_betas, const Tensor* table, const Tensor* bias, const Tensor* noise,
                       const Index* settings, double scale, double gain, const Tensor& result) {
  const Problem problem(q, k, v, mask, log_betas, table, bias, noise, Settings(settings), scale, gain);
  const Tensor out = problem.settings.view(result);
  if (!out.elements) return;
  if (const auto tiny = problem.as_tiny(out)) {
    return each_tiny_task(pool, *tiny, [&](auto& heads, Index task) { heads.forward(task, out); });
  }
  const Index spans = ceil_div(problem.q.size[3], kSpan);
  for_each_task(pool, problem.sequences() * spans, problem.cost(), [&] {
    return [&, sequence = Sequence(problem)](Index task) mutable { sequence.forward(task / spans, task % spans, out); };
  });
}

// `dbetas` has an element for each sequence. `dbias` holds zeros, and is as `BiasTasks` takes it.
void attention_backward(const Pool& pool, const Tensor& q, const Tensor* k, const Tensor* v, const Tensor* mask,
                        const Tensor& log_betas, const Tensor* table, const Tensor* bias, const Tensor* noise,
                        const Index* settings, double scale, double gain, const Tensor& incoming, const Tensor& dq,
                        const Tensor* dk, const Tensor* dv, const Tensor& dbetas, const Tensor* dbias) {
  const Problem problem(q, k, v, mask, log_betas, table, bias, noise, Settings(settings), scale, gain);
  const Tensor dout = problem.settings.view(incoming);
  const Triple to(problem.settings, dq, dk, dv);
  if (!problem.sequences() || !problem.k.size[3]) return;
  if (const auto tiny = problem.as_tiny(dout)) {
    return each_tiny_task(pool, *tiny,
                          [&](auto& heads, Index task) { heads.backward(task, dout, to.q, to.k, to.v, dbetas); });
  }
  const auto shared = dbias ? std::make_optional<BiasTasks>(problem, *dbias) : std::nullopt;
  const Index ahead = ceil_div(kLanes, problem.k.size[3]);
  for_each_task(pool, shared ? shared->count() : problem.sequences(), problem.cost(), [&] {
    return [&, sequence = Sequence(problem)](Index task) mutable {
      const auto run = [&](Index index, Index next, const Tensor* sums, Index offset) {
        dbetas.floats()[index] = sequence.backward(index, next, dout, to, sums, offset);
      };
      shared ? shared->each_sequence(task, run) : run(task, task + ahead, nullptr, 0);
    };
  });
}

EXPORT(attention_forward);
EXPORT(attention_backward);

}  // namespace
}  // namespace fastfusion
