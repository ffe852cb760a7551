// What attention may ask for each pair of a query and a key: a band of visible keys, a bias, and dropout.
//
// A tile of scores is [key, query]. Tensors with an element for each pair are [batch, group, head, query, key].
#pragma once

#include "matrix.h"
#include "tensor.h"

namespace fastfusion {
namespace {

struct Tokens {
  Index first, count;

  Index end() const { return first + count; }
};

struct Place {
  Index batch, group, head;

  Index in(const Tensor& x) const { return x.at(batch, group, head); }
};

struct Tile {
  Rows rows;
  Tokens keys, queries;
};

// Query i sees the keys from i + earliest to i + latest.
struct Band {
  Index earliest, latest;

  bool hides(Tokens keys, Tokens queries) const {
    return keys.first < queries.end() - 1 + earliest || keys.end() - 1 > queries.first + latest;
  }

  Tokens seen_by(Tokens queries, Index keys) const {
    const Index first = std::clamp<Index>(queries.first + earliest, 0, keys);
    return {first, std::clamp(queries.end() + latest, first, keys) - first};
  }

  void hide(const Tile& scores) const {
    if (!hides(scores.keys, scores.queries)) return;
    const Index width = scores.queries.count;
    for (Index key = 0; key < scores.keys.count; ++key) {
      const Index level = scores.keys.first + key - scores.queries.first;  // the query that stands where the key does
      float* const row = scores.rows[key];
      std::fill(row, row + std::clamp<Index>(level - latest, 0, width), -INFINITY);
      std::fill(row + std::clamp<Index>(level - earliest + 1, 0, width), row + width, -INFINITY);
    }
  }
};

// Its keys are neighbours, or else all the same element.
inline void add_bias(const Tile& scores, const Tensor& bias, Place at) {
  const auto [rows, keys, queries] = scores;
  const Index down = bias.stride[3], along = bias.stride[4];
  const Index start = at.in(bias) + queries.first * down + keys.first * along, count = keys.count;
  bias.with_known_type([&, rows = rows, width = queries.count](Elements elements) INLINED {
    const auto one = [=](Index offset) { return splat(elements.load(start + offset, 1)[0]); };
    if (!down) {
      for (Index key = 0; key < count; ++key) {
        for (Index query = 0; query < width; query += kLanes) add_to(rows[key] + query, one(key * along));
      }
      return;
    }
    const auto read = [=](Index query, Index key) INLINED {
      return along ? elements.load(start + query * down + key, count - key) : one(query * down);
    };
    transpose(width, count, read, [=](Index key, Index query, Vec value) INLINED { add_to(rows[key] + query, value); });
  });
}

// `sums` are [batch, group, head, key, query], with a stride of 0 wherever the bias is broadcast.
inline void add_bias_gradient(const Tile& dscores, const Tensor& sums, Index offset) {
  const Index width = dscores.queries.count, step = sums.stride[4];
  const Elements to{sums.data, false};
  for (Index key = 0; key < dscores.keys.count; ++key) {
    const Index row = offset + (dscores.keys.first + key) * sums.stride[3] + dscores.queries.first * step;
    for (Index query = 0; query < width; query += kLanes) {
      const Vec value = load(dscores.rows[key] + query);
      if (step) to.store(row + query, width - query, to.load(row + query, width - query) + value);
      else to.floats()[row] += sum(first_lanes(width - query) ? value : Vec{});
    }
  }
}

// As in reference/dropout.py.
struct Dropout {
  const Tensor* noise;  // a dense flag for each pair, or else two seeds; null without dropout
  bool is_seeds;
  uint32_t threshold;
  float gain;

  template <class Bits>
  static INLINE Bits mix(Bits x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
  }

  // The factor of each weight. `row` counts the queries of all sequences up to the tile's first.
  void fill(const Tile& factors, Index row, Index all_keys) const {
    const Rows to = factors.rows;
    const Index first = factors.keys.first, count = factors.keys.count;
    const Vec kept = splat(gain);
    if (!is_seeds) {
      const uint8_t* const flags = noise->bytes() + row * all_keys + first;
      const auto read = [=](Index query, Index key)
                            INLINED { return load_words(flags + query * all_keys + key, count - key) ? kept : Vec{}; };
      transpose(factors.queries.count, count, read,
                [=](Index key, Index query, Vec value) INLINED { store(to[key] + query, value); });
      return;
    }
    const uint32_t* const seeds = static_cast<const uint32_t*>(noise->data);
    for (Index query = 0; query < factors.queries.count; query += kLanes) {
      const Words rows = mix(Words(lane_numbers(Lanes{})) + uint32_t(row + query + seeds[0]));
      for (Index key = 0; key < count; ++key) {
        const Words bits = mix(rows + mix(uint32_t(first + key + seeds[1])));
        store(to[key] + query, bits >> 8 >= threshold ? kept : Vec{});
      }
    }
  }
};

inline void multiply_by(const Tile& tile, Rows factors) {
  for (Index key = 0; key < tile.keys.count; ++key) {
    for (Index query = 0; query < tile.queries.count; query += kLanes) {
      store(tile.rows[key] + query, load(tile.rows[key] + query) * load(factors[key] + query));
    }
  }
}

}  // namespace
}  // namespace fastfusion
