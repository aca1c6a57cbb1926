// Fresh outputs on huge pages: faulting in 4 KB pages takes several times as long as filling them.
#pragma once

#include <ATen/core/TensorBase.h>

namespace torchq::cpu {

constexpr uintptr_t kHugePage = 2 << 20;

// For memory that has not been touched yet, and spans at least one whole huge page.
void prefer_huge_pages(const void* data, size_t bytes);

// The strides leave no gaps.
at::TensorBase empty_dense(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype);

}  // namespace torchq::cpu
