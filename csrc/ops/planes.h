// Some channels of one sample, copied out of either memory format into float32 planes that have zeros around them.
#pragma once

#include <vector>

#include "matrix.h"
#include "tensor.h"

namespace fastfusion {

// The grid of one body part in x [batch, channel, row, token], where a token is frame · all_joints + joint.
struct Grid {
  Index height, width, joints;
  std::vector<Index> tokens;  // of each column

  Grid(const Tensor& x, Index first_joint, Index joints, Index all_joints)
      : height(x.size[2]), width(x.size[3] / all_joints * joints), joints(joints), tokens(width) {
    for (Index w = 0; w < width; ++w) tokens[w] = w / joints * all_joints + first_joint + w % joints;
  }
};

// One row of zeros lies between two planes, and at least one zero between two rows.
class Planes {
 public:
  const Index pitch, plane;

  Planes(const Grid& grid, Index channels)
      : pitch(padded(grid.width + 1)),
        plane((grid.height + 1) * pitch),
        grid_(grid),
        floats_(channels * plane + pitch + 2 * kLanes),
        origin_(floats_ + kLanes + pitch) {
    std::fill(&floats_[0], origin_, 0.f);
    for (Index c = 0; c < channels; ++c) {
      for (Index h = 0; h < grid.height; ++h) store(row(c, h) + pitch - kLanes, Vec{});
      // A stencil's unused lanes reach the next plane, which a short slab never fills, and 0 · NaN would spoil a sum.
      std::fill_n(row(c, grid.height), pitch + kLanes, 0.f);
    }
  }

  float* row(Index channel, Index h) const { return origin_ + channel * plane + h * pitch; }

  void read(const Tensor& x, Index sample, Index first, Index channels) const {
    copy<true>(x, sample, first, channels);
  }
  void write(const Tensor& y, Index sample, Index first, Index channels) const {
    copy<false>(y, sample, first, channels);
  }

 private:
  template <bool kReads>
  void copy(const Tensor& x, Index sample, Index first_channel, Index channels) const {
    x.with_known_type([&](Elements elements) INLINED {
      const Index start = x.at(sample, first_channel);
      x.stride[1] == 1 ? copy_turned<kReads>(elements, x, start, channels)
                       : copy_rows<kReads>(elements, x, start, channels);
    });
  }

  // Tiles of a vector's worth of columns and of channels. Most are whole, and those test no bounds.
  template <bool kReads>
  INLINE void copy_turned(Elements elements, const Tensor& x, Index start, Index channels) const {
    const Index width = grid_.width, step = x.stride[3], ahead = ceil_div(32, width) * x.stride[2], plane = this->plane;
    for (Index h = 0; h < grid_.height; ++h, start += x.stride[2]) {
      for (Index w = 0; w < width; w += kLanes) {
        const Index* const tokens = grid_.tokens.data() + w;
        const auto copy_tile = [=, first = row(0, h) + w](Index c, Index columns, Index count) INLINED {
          Vec tile[kLanes];
          UNROLLED for (Index i = 0; i < kLanes; ++i) {
            if (kReads) tile[i] = i < columns ? elements.load(start + tokens[i] * step + c, count) : Vec{};
            else tile[i] = i < count ? load(first + (c + i) * plane) : Vec{};
            if (i < columns) elements.prefetch(start + tokens[i] * step + c + count - 1 + ahead);
          }
          transpose(tile);
          UNROLLED for (Index i = 0; i < kLanes; ++i) {
            if (kReads && i < count) store(first + (c + i) * plane, tile[i]);
            if (!kReads && i < columns) elements.store(start + tokens[i] * step + c, count, tile[i]);
            if (i < count) __builtin_prefetch(first + (c + i) * plane + kLanes);
          }
        };
        for (Index c = 0; c < channels; c += kLanes) {
          if (w + kLanes <= width && c + kLanes <= channels) copy_tile(c, kLanes, kLanes);
          else copy_tile(c, width - w, std::min(kLanes, channels - c));
        }
      }
    }
  }

  // A vector's unused lanes may reach into the next row of a plane, which is either read later or all zeros.
  template <bool kReads>
  INLINE void copy_rows(Elements elements, const Tensor& x, Index start, Index channels) const {
    const Index width = grid_.width, joints = grid_.joints, ahead = x.stride[1], *tokens = grid_.tokens.data();
    for (Index c = 0; c < channels; ++c) {
      for (Index h = 0; h < grid_.height; ++h) {
        float* const first = row(c, h);
        for (Index w = 0, offset = start + x.at(0, c, h); w < width; w += joints) {
          for (Index j = 0, at = offset + tokens[w]; j < joints; j += kLanes, at += kLanes) {
            elements.prefetch(at + ahead);
            if (kReads) store(first + w + j, elements.load(at, joints - j));
            else elements.store(at, joints - j, load(first + w + j));
          }
        }
      }
    }
  }

  const Grid& grid_;
  Floats floats_;
  float* const origin_;
};

}  // namespace fastfusion
