// Makes the CPU kernels' outputs, and the memory for layers' weights.
#pragma once

#include <ATen/EmptyTensor.h>

#include "cpu/recycling.h"

namespace torchq::cpu {

// For what lives long and is read whole in each call. resident.cpp says why it has its own.
TORCHQ_EXPORT c10::Allocator& resident_allocator();

// The strides leave no gaps.
inline at::TensorBase empty_dense(at::IntArrayRef size, at::IntArrayRef stride,
                                  at::ScalarType dtype) {
  return at::detail::empty_strided_generic(size, stride, &output_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
}

}  // namespace torchq::cpu
