// Which elements of a dense tensor share a scale.
#pragma once

#include "core/portability.h"

namespace torchq {

struct Dim {
  int64_t size;
  int64_t block;  // 1 <= block <= size; the last block may be short

  TORCHQ_INLINE int64_t blocks() const { return ceil_div(size, block); }
};

// A tensor's dimensions in memory order, outermost first, merged wherever that changes no block.
// Parameters are stored in the same order, one for each block.
//
//   per tensor, per row, groups that divide the row   [all elements / block]
//   per channel, NCHW                                 [N / N] [C*H*W / H*W]
//   per channel, channels innermost                   [N*H*W / N*H*W] [C / 1]
struct Layout {
  static constexpr int kMaxRank = 64;  // more dimensions of 2 or more would overflow the count

  int rank = 0;
  Dim dims[kMaxRank];

  TORCHQ_INLINE void append(Dim inner) {
    if (inner.size == 1) return;
    if (rank > 0) {
      Dim& outer = dims[rank - 1];
      if (inner.block == inner.size) {
        outer = {outer.size * inner.size, outer.block * inner.size};
        return;
      }
      if (outer.block == 1 && inner.blocks() * inner.block == inner.size) {
        outer = {outer.size * inner.size, inner.block};
        return;
      }
    }
    dims[rank++] = inner;
  }

  // Counts outward from the innermost dimension, which is 0. Missing dimensions have size 1.
  TORCHQ_INLINE Dim from_inside(int index) const {
    return index < rank ? dims[rank - 1 - index] : Dim{1, 1};
  }
};

}  // namespace torchq
