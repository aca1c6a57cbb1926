// Lines tensors up with the kernels' view of them: dimensions in memory order.
#pragma once

#include "core/layout.h"
#include "torch/ops/blocks.h"
#include "torch/ops/types.h"

namespace torchq {

class Geometry {
 public:
  // `dense` has no gaps or overlaps.
  Geometry(const Tensor& dense, const Blocks& blocks);

  const Layout& layout() const { return layout_; }

  // A contiguous tensor with the parameter's elements in the kernels' order.
  Tensor in_kernel_order(const Tensor& parameter) const;
  // The inverse, for a contiguous tensor that a kernel has filled. The shape stays.
  Tensor in_caller_order(Tensor parameter) const;

 private:
  Layout layout_;
  // Both are empty unless the two orders differ.
  at::DimVector order_, grid_;
};

// Null for an undefined tensor.
inline Array array_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), *kernel_dtype(tensor.scalar_type())};
}

// Unlike array_of, this gives a copy-on-write tensor its own memory.
inline Array output_array_of(const Tensor& tensor) {
  if (tensor.defined()) tensor.mutable_data_ptr();
  return array_of(tensor);
}

// The only element of a CPU tensor, without a trip through the dispatcher.
double only_value(const Tensor& tensor);

}  // namespace torchq
