// Small float32 matrices in scratch memory, and their product.
#pragma once

#include "parallel.h"

namespace fastfusion {

// The left factor of a product, which may have any strides.
struct Strided {
  const float* data;
  Index row_step, column_step;
};

// Rows of whole vectors.
struct Rows {
  float* data;
  Index pitch;

  float* operator[](Index row) const { return data + row * pitch; }
  operator Strided() const { return {data, pitch, 1}; }
  Strided transposed() const { return {data, 1, pitch}; }
};

class Matrix : Floats, public Rows {
 public:
  Matrix(Index rows, Index columns) : Floats(rows * padded(columns)), Rows{*this, padded(columns)} {}
};

enum class Into { kSet, kAdd };

// Keeps kRows × kVectors sums in registers along the whole depth. Smaller tiles take the rows that are left.
template <bool kPairs, int kRows, int kVectors>
void multiply_strip(Rows c, Strided a, Rows b, Index rows, Index depth, Into into) {
  for (; rows >= kRows; rows -= kRows, c.data = c[kRows], a.data += kRows * a.row_step) {
    Vec sums[kRows][kVectors];
    UNROLLED for (int r = 0; r < kRows; ++r) { UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{}; }
    for (Index k = 0; k < depth; ++k) {
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Vec factor = splat(a.data[r * a.row_step + k * a.column_step]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const Vec other = load(b[k] + v * kLanes);
          sums[r][v] = kPairs ? add_pair_products(sums[r][v], factor, other) : sums[r][v] + factor * other;
        }
      }
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* const to = c[r] + v * kLanes;
        into == Into::kAdd ? add_to(to, sums[r][v]) : store(to, sums[r][v]);
      }
    }
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_strip<kPairs, (kRows > 4 ? 4 : kRows / 2), kVectors>(c, a, b, rows, depth, into);
  }
}

// c[rows, columns] = a[rows, depth] · b[depth, columns], where the columns are rounded up to whole vectors.
template <bool kPairs = false, int kVectors = kRegisters / 8>
void multiply(Rows c, Strided a, Rows b, Index rows, Index columns, Index depth, Into into = Into::kSet) {
  constexpr int kRows = std::min<int>(8, 3 * kRegisters / 4 / kVectors);
  // The depth goes in equal parts, which keeps a part of b in the first cache and a long sum accurate.
  const Index part = depth <= 160 ? depth : ceil_div(depth, ceil_div(depth, 128));
  for (; columns > (kVectors - 1) * kLanes; columns -= kVectors * kLanes) {
    for (Index k = 0; k < depth; k += part) {
      const Strided later{a.data + k * a.column_step, a.row_step, a.column_step};
      multiply_strip<kPairs, kRows, kVectors>(c, later, {b[k], b.pitch}, rows, std::min(part, depth - k),
                                              k ? Into::kAdd : into);
    }
    c.data += kVectors * kLanes, b.data += kVectors * kLanes;
  }
  if constexpr (kVectors > 1) multiply<kPairs, kVectors - 1>(c, a, b, rows, columns, depth, into);
}

// Moves a matrix [rows, columns] tile by tile: `read(row, column)` gives a vector along a row, and `write(column, row,
// vector)` gets one along a column, with zeros beyond the last row.
template <class Read, class Write>
INLINE void transpose(Index rows, Index columns, Read read, Write write) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec tile[kLanes];
      UNROLLED for (Index i = 0; i < kLanes; ++i) tile[i] = row + i < rows ? read(row + i, column) : Vec{};
      transpose(tile);
      UNROLLED for (Index i = 0; i < kLanes; ++i) if (column + i < columns) write(column + i, row, tile[i]);
    }
  }
}

inline void transpose(Rows to, Rows from, Index rows, Index columns) {
  transpose(
      rows, columns, [=](Index row, Index column) { return load(from[row] + column); },
      [=](Index column, Index row, Vec value) { store(to[column] + row, value); });
}

}  // namespace fastfusion
