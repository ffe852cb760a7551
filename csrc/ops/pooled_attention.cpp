// What lies between pooled attention's products: RoPE with a change of layout, and the map's activation.
#include "export.h"
#include "rope.h"
#include "softmax.h"

namespace fastfusion {
namespace {

enum Activation : Index { kSoftmax, kTanh, kRelu };

// One row of a map, from its scores to its weights.
class MapRow {
 public:
  MapRow(Index tokens, Activation activation) : tokens_(tokens), activation_(activation), weights_(tokens) {}

  const float* weights() const { return weights_; }

  void activate(Elements scores, Index offset, float log_beta) {
    float* const row = weights_;
    const Index tokens = tokens_, last = padded(tokens) - kLanes;
    for (Index w = 0; w < tokens; w += kLanes) store(row + w, scores.load(offset + w, tokens - w));
    if (activation_ == kSoftmax) {
      store(row + last, first_lanes(tokens - last) ? load(row + last) : splat(-INFINITY));
      inverse_total_ = as_scores().softmax(log_beta)[0];
      return;
    }
    for (Index w = 0; w < tokens; w += kLanes) {
      store(row + w, activation_ == kTanh ? tanh(load(row + w)) : max(Vec{}, load(row + w)));
    }
  }

  // Turns the weights' gradient into the scores', and returns β's.
  float differentiate(float* gradient) const {
    if (activation_ == kSoftmax) return -as_scores().differentiate(gradient)[0] * inverse_total_;
    for (Index w = 0; w < tokens_; w += kLanes) {
      const Vec y = load(weights_ + w), dy = load(gradient + w);
      store(gradient + w, activation_ == kTanh ? dy * (1 - y * y) : y > 0 ? dy : Vec{});
    }
    return 0;
  }

 private:
  Scores<kLanes> as_scores() const { return {weights_, ceil_div(tokens_, kLanes), kLanes}; }

  static Vec tanh(Vec x) {
    const Vec square = x * x;  // near zero the difference below cancels, and the series does not
    const Vec series = x * (1 + square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315))));
    return square < 0.02f ? series : 2 * sigmoid(2 * x) - 1;
  }

  const Index tokens_;
  const Activation activation_;
  Floats weights_;
  float inverse_total_ = 0;
};

// to = scale · rope(from + bias), for tensors [batch, segment, token, head, channel] with neighbouring channels.
// A `direction` of -1 turns back. `bias` is [head, channel]. `sums` [batch, head, channel] gets the sums of `to`.
void turn_rows(const Pool& pool, const Tensor& from, const Tensor* bias, const Tensor* table, Index direction,
               double scale, const Tensor& to, const Tensor* sums) {
  const Index batch = from.size[0], segments = from.size[1], tokens = from.size[2], heads = from.size[3];
  const Index channels = from.size[4];
  for_each_task(pool, batch, batch * heads * segments * tokens * channels, [&] {
    return [&](Index b) {
      Floats totals(heads * padded(channels), 0);
      const auto turn_sample = [&, rope = Rope(table), factor = float(scale)](Elements source) INLINED {
        const Elements target{to.data, source.is_bfloat16};
        const Index source_step = from.stride[1], target_step = to.stride[1];
        const float sign = direction;
        for (Index t = 0; t < tokens; ++t) {
          for (Index h = 0; h < heads; ++h) {
            for (Index c = 0, count = channels; c < channels; c += kLanes, count -= kLanes) {
              const Vec shift = bias ? load(bias->floats() + bias->at(h) + c, count) : Vec{};
              const Turn turn = rope.turn(t, c, sign);
              Index in = from.at(b, 0, t, h) + c, out = to.at(b, 0, t, h) + c;
              Vec total{};
              for (Index s = 0; s < segments; ++s, in += source_step, out += target_step) {
                const Vec y = turn(source.load(in, count) + shift) * factor;
                target.store(out, count, y);
                total += y;
              }
              add_to(totals + h * padded(channels) + c, total);
            }
          }
        }
      };
      from.with_known_type(turn_sample);
      for (Index h = 0; sums && h < heads; ++h) {
        std::copy_n(totals + h * padded(channels), channels, sums->floats() + sums->at(b, h));
      }
    };
  });
}

// to[b, j, i] = from[b, i, j], for rows of neighbouring channels. PyTorch copies short rows slowly.
void swap_rows(const Pool& pool, const Tensor& from, const Tensor& to) {
  const Index bytes = from.is_bfloat16 ? 2 : 4, length = from.size[3] * bytes, rows = from.size[1];
  for_each_task(pool, from.size[0] * from.size[2], from.size[0] * to.stride[0], [&] {
    return [&](Index task) {
      const Index b = task / from.size[2], j = task % from.size[2], step = from.stride[1] * bytes;
      const uint8_t* source = from.bytes() + from.at(b, 0, j) * bytes;
      uint8_t* target = to.bytes() + to.at(b, j) * bytes;
      for (Index i = 0; i < rows; ++i) memcpy(target + i * length, source + i * step, length);
    };
  });
}

// map = alpha · activation(scores) + prior. Both are [batch, head, token, token], with neighbouring columns.
void map_forward(const Pool& pool, const Tensor& scores, Activation activation, const Tensor& log_betas,
                 const Tensor* alpha, const Tensor* prior, const Tensor& map) {
  const Index batch = scores.size[0], heads = scores.size[1], tokens = scores.size[2];
  for_each_task(pool, batch * heads * tokens, batch * heads * tokens * tokens, [&] {
    return [&, row = MapRow(tokens, activation)](Index task) mutable {
      const Index u = task % tokens, h = task / tokens % heads, b = task / tokens / heads;
      const float gain = alpha ? alpha->floats()[h] : 1;
      row.activate(scores, scores.at(b, h, u), log_betas.floats()[h]);
      const float* const shifts = prior ? prior->floats() + prior->at(h, u) : nullptr;
      const Elements target = map;
      for (Index w = 0, out = map.at(b, h, u); w < tokens; w += kLanes) {
        const Vec shift = shifts ? load(shifts + w, tokens - w) : Vec{};
        target.store(out + w, tokens - w, gain * load(row.weights() + w) + shift);
      }
    };
  });
}

// A task owns some rows of one head in every sample, and so sums over the batch alone. `by_row` [2, head, token] gets
// each row's part in the gradients of alpha and β.
void map_backward(const Pool& pool, const Tensor& scores, Activation activation, const Tensor& log_betas,
                  const Tensor* alpha, const Tensor& dmap, const Tensor& dscores, const Tensor& dprior,
                  const Tensor& by_row) {
  constexpr Index kRows = 16;
  const Index batch = scores.size[0], heads = scores.size[1], tokens = scores.size[2];
  const Index blocks = ceil_div(tokens, kRows), pitch = padded(tokens);
  for_each_task(pool, heads * blocks, batch * heads * tokens * tokens, [&] {
    return [&, row = MapRow(tokens, activation), gradient = Floats(tokens)](Index task) mutable {
      const Index h = task / blocks, first = task % blocks * kRows, rows = std::min(kRows, tokens - first);
      const float gain = alpha ? alpha->floats()[h] : 1;
      const Elements source = dmap, target = dscores;
      const Floats totals(rows * pitch, 0);
      Vec dalpha[kRows] = {};
      float dbeta[kRows] = {};
      for (Index b = 0; b < batch; ++b) {
        for (Index r = 0, u = first; r < rows; ++r, ++u) {
          const Index in = dmap.at(b, h, u), out = dscores.at(b, h, u);
          row.activate(scores, scores.at(b, h, u), log_betas.floats()[h]);
          Vec moment{};
          for (Index w = 0; w < tokens; w += kLanes) {
            const Vec incoming = source.load(in + w, tokens - w);
            add_to(totals + r * pitch + w, incoming);
            moment += incoming * load(row.weights() + w);
            store(gradient + w, gain * incoming);
          }
          dalpha[r] += moment, dbeta[r] += row.differentiate(gradient);
          for (Index w = 0; w < tokens; w += kLanes) target.store(out + w, tokens - w, load(gradient + w));
        }
      }
      for (Index r = 0, u = first; r < rows; ++r, ++u) {
        std::copy_n(totals + r * pitch, tokens, dprior.floats() + dprior.at(h, u));
        by_row.floats()[by_row.at(0, h, u)] = sum(dalpha[r]);
        by_row.floats()[by_row.at(1, h, u)] = dbeta[r];
      }
    };
  });
}

EXPORT(turn_rows);
EXPORT(swap_rows);
EXPORT(map_forward);
EXPORT(map_backward);

}  // namespace
}  // namespace fastfusion
