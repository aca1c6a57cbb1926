// Every granularity as one block shape. Sizes may be symbolic.
#pragma once

#include <ATen/core/DimVector.h>

#include "torch/ops/call.h"

namespace torchq {

class Blocks {
 public:
  static constexpr int64_t kWhole = -1;

  // Raises if the scheme does not fit a tensor of this rank.
  Blocks(const Scheme& scheme, int64_t rank);

  // For each dimension, the block's extent or kWhole.
  at::IntArrayRef extents() const { return extents_; }
  bool per_tensor() const { return !axis_ && !blocked_; }

  // How many blocks lie along each dimension.
  c10::SymDimVector grid(c10::SymIntArrayRef size) const;
  // The shape that callers see: [] per tensor, [channels] per channel, and otherwise the grid.
  c10::SymDimVector scale_shape(c10::SymIntArrayRef size) const;

 private:
  at::DimVector extents_;
  Axis axis_;
  bool blocked_;
};

}  // namespace torchq
