// platform/'s two kinds of memory, as torch's allocators. Both leave small blocks to torch.
#pragma once

#include <ATen/EmptyTensor.h>

#include "core/portability.h"

namespace torchq::cpu {

// For outputs and workspaces. It leaves every block to torch if torch's allocator was replaced.
TORCHQ_EXPORT c10::Allocator& output_allocator();

// For what lives long and is read whole in each call.
TORCHQ_EXPORT c10::Allocator& resident_allocator();

// The strides leave no gaps.
inline at::TensorBase empty_dense(at::IntArrayRef size, at::IntArrayRef stride,
                                  at::ScalarType dtype) {
  return at::detail::empty_strided_generic(size, stride, &output_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
}

}  // namespace torchq::cpu
