// Fresh outputs on huge pages: faulting in 4 KB pages takes several times as long as filling them.
#pragma once

#include <ATen/core/TensorBase.h>

namespace torchq::cpu {

// The strides leave no gaps.
at::TensorBase empty_dense(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype);

}  // namespace torchq::cpu
