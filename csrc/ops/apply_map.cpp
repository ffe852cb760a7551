// Mixes the tokens of every segment by its sample's map [batch, token · head, token].
//
// x is [batch, segment, token, channel], and y is [batch, segment, token · head, channel]. Their channels are
// neighbours, and so are the map's columns. Segments stand side by side, so that few channels still fill the lanes.
#include "export.h"
#include "factor.h"

namespace fastfusion {
namespace {

// Some segments and tokens of one sample.
struct Block {
  Index sample, first_segment, segments, first_token, tokens;

  void read(Factor& to, const Tensor& x) const {
    to.rows = tokens, to.columns = segments * x.size[3];
    for (Index t = 0; t < tokens; ++t) store(to[t] + padded(to.columns) - kLanes, Vec{});
    each(x, to, [](Elements x, Index at, Index count, float* row) INLINED { store(row, x.load(at, count)); });
  }

  void write(const Tensor& y, Rows from) const {
    each(y, from, [](Elements y, Index at, Index count, float* row) INLINED { y.store(at, count, load(row)); });
  }

  template <class Visit>
  INLINE void each(const Tensor& x, Rows rows, Visit visit) const {
    x.with_known_type([&, channels = x.size[3], step = x.stride[2], tokens = tokens](Elements elements) INLINED {
      for (Index s = 0; s < segments; ++s) {
        Index at = x.at(sample, first_segment + s, first_token);
        for (Index t = 0; t < tokens; ++t, at += step) {
          float* const row = rows[t] + s * channels;
          each_vector(channels, [&](Index c, Index count) INLINED { visit(elements, at + c, count, row + c); });
        }
      }
    });
  }
};

// A map as one segment, whose channels are its columns.
Tensor as_one_segment(Tensor map) {
  map.size[3] = map.size[2], map.size[2] = map.size[1], map.stride[2] = map.stride[1];
  return map;
}

// Each product takes this many rows of the map, which bounds the scratch memory.
constexpr Index kRows = 96;

// to = map · from, or that with the map transposed.
template <bool kTransposed>
void mix(const Pool& pool, const Tensor& map, const Tensor& from, const Tensor& to) {
  const Index rows = map.size[2], tokens = map.size[3], segments = from.size[1], channels = from.size[3];
  // No sum runs across segments, so their split may follow the threads.
  const Index for_threads = ceil_div(pool.threads, from.size[0]);
  const Index per_sample = std::min(segments, std::max(for_threads, ceil_div(segments * channels, 512)));
  const Index columns = ceil_div(segments, per_sample) * channels, block = std::min(rows, kRows);
  for_each_task(pool, from.size[0] * per_sample, from.elements * rows / 16, [&] {
    return
        [&, weights = Factor(map, block, tokens), values = Factor(map, kTransposed ? block : tokens, columns, kLanes),
         result = Matrix(kTransposed ? tokens : block, columns + kLanes)](Index task) mutable {
          const Range range(segments, task % per_sample, per_sample);
          const Block whole{task / per_sample, range.first, range.last - range.first, 0, tokens};
          Right right{};
          if (!kTransposed) whole.read(values, from), right = values.right();
          for (Index first = 0; first < rows; first += kRows) {
            const Block part{whole.sample, whole.first_segment, whole.segments, first, std::min(kRows, rows - first)};
            Block{whole.sample, 0, 1, first, part.tokens}.read(weights, map);
            if (kTransposed) {
              part.read(values, from);
              multiply(result, weights.left_transposed(), values.right(), first ? Into::kAdd : Into::kSet);
            } else {
              multiply(result, weights.left(), right);
              part.write(to, result);
            }
          }
          if (kTransposed) whole.write(to, result);
        };
  });
}

void apply_forward(const Pool& pool, const Tensor& map, const Tensor& x, const Tensor& y) {
  if (y.elements) mix<false>(pool, as_one_segment(map), x, y);
}

// Neither dy nor x may be empty.
void apply_backward(const Pool& pool, const Tensor& map, const Tensor& x, const Tensor& dy, const Tensor& dmap,
                    const Tensor& dx) {
  mix<true>(pool, as_one_segment(map), dy, dx);
  const Index rows = map.size[1], tokens = map.size[2], segments = x.size[1], columns = segments * x.size[3];
  const Index blocks = ceil_div(rows, kRows), block = std::min(rows, kRows);
  for_each_task(pool, x.size[0] * blocks, x.elements * rows / 16, [&] {
    return [&, values = Factor(x, tokens, columns, kLanes), incoming = Factor(x, block, columns, kLanes),
            result = Matrix(block, tokens), right = Right{}, sample = Index{-1}](Index task) mutable {
      if (std::exchange(sample, task / blocks) != task / blocks) {
        Block{sample, 0, segments, 0, tokens}.read(values, x);
        right = values.right_transposed();
      }
      const Index first = task % blocks * kRows, count = std::min(kRows, rows - first);
      Block{sample, 0, segments, first, count}.read(incoming, dy);
      multiply(result, incoming.left(), right);
      Block{sample, 0, 1, first, count}.write(as_one_segment(dmap), result);
    };
  });
}

EXPORT(apply_forward);
EXPORT(apply_backward);

}  // namespace
}  // namespace fastfusion
