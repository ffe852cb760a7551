// A matrix in scratch memory that enters products on either side, transposed or not.
//
// Where the processor multiplies bfloat16, a product runs twice as fast on pairs of neighbours along its depth. A pair
// takes the place of one float, so that the same loops move and multiply both forms.
#pragma once

#include "matrix.h"
#include "tensor.h"

namespace fastfusion {

struct Left {
  Strided data;
  Index rows, depth;
  bool in_pairs;

  Left rows_from(Index first, Index count) const {
    return {{data.data + first * data.row_step, data.row_step, data.column_step}, count, depth, in_pairs};
  }
};

struct Right {
  Rows data;
  Index columns;
  bool in_pairs;

  // `first` must be even.
  Right rows_from(Index first) const { return {{data[in_pairs ? first / 2 : first], data.pitch}, columns, in_pairs}; }
};

inline void multiply(Rows c, Left a, Right b, Into into = Into::kSet) {
  if (a.in_pairs) multiply<kHasPairs>(c, a.data, b.data, a.rows, b.columns, ceil_div(a.depth, 2), into);
  else multiply(c, a.data, b.data, a.rows, b.columns, a.depth, into);
}

// Fill it, set its size if that is less than the largest, and take it as a factor. That stays valid until it is filled
// again, or taken in the same way.
class Factor : public Matrix {
 public:
  Index rows, columns;

  // It has the precision of `like`. A row has `spare` floats behind its columns.
  Factor(const Tensor& like, Index rows, Index columns, Index spare = 0)
      : Matrix(rows, columns + spare),
        rows(rows),
        columns(columns),
        in_pairs_(like.is_bfloat16 && multiplies_pairs()),
        along_(in_pairs_ * rows, ceil_div(columns, 2)),
        across_(in_pairs_ * ceil_div(rows, 2), columns),
        turned_(columns, rows) {}

  Left left() const { return {along_rows(), rows, columns, in_pairs_}; }
  Left left_transposed() const { return {across_rows().transposed(), columns, rows, in_pairs_}; }
  Right right() const { return {across_rows(), columns, in_pairs_}; }

  Right right_transposed() const {
    transpose(turned_, along_rows(), rows, in_pairs_ ? ceil_div(columns, 2) : columns);
    return {turned_, rows, in_pairs_};
  }

 private:
  Rows along_rows() const {
    if (!in_pairs_) return *this;
    for (Index r = 0, last = columns; r < rows; ++r) {
      const float* const from = (*this)[r];
      float* const to = along_[r];
      Index c = 0;
      for (; c + 2 * kLanes <= last; c += 2 * kLanes) {
        store(to + c / 2, pair_along(load(from + c), load(from + c + kLanes)));
      }
      if (c == last) continue;
      const Vec second = last - c > kLanes ? load(from + c + kLanes, last - c - kLanes) : Vec{};
      store(to + c / 2, pair_along(load(from + c, last - c), second));
    }
    return along_;
  }

  Rows across_rows() const {
    if (!in_pairs_) return *this;
    for (Index r = 0, last = columns; r < rows; r += 2) {
      const float *first = (*this)[r], *second = r + 1 < rows ? first + pitch : nullptr;
      float* const to = across_[r / 2];
      for (Index c = 0; c < last; c += kLanes) {
        store(to + c, pair_across(load(first + c), second ? load(second + c) : Vec{}));
      }
    }
    return across_;
  }

  const bool in_pairs_;
  const Matrix along_, across_, turned_;
};

}  // namespace fastfusion
