// The CPU's kernels that turn a matrix: rotating its rows, and transposing it.
#include <c10/util/strides.h>
#include <torch/library.h>

#include "kernels/cpu/matmul.h"
#include "kernels/registry.h"
#include "platform/threads.h"
#include "torch/cpu/allocators.h"
#include "torch/ops/leaves/operands.h"

namespace torchq::cpu {
namespace {

Tensor rotate(const Tensor& given, const OptionalTensor& given_scales) {
  TORCH_CHECK(given.scalar_type() == at::kFloat && given.dim() > 0,
              "torchq: only rows of float32 can be rotated");
  const Tensor x = given.contiguous();
  const Tensor scales = is_given(given_scales) ? given_scales->contiguous() : Tensor();
  const int64_t columns = x.size(-1);
  TORCH_CHECK(!scales.defined() || (scales.numel() == columns && is_real(scales.scalar_type())),
              "torchq: a rotation takes a scale for each column");
  Tensor result = empty_dense(x.sizes(), c10::contiguous_strides(x.sizes()), at::kFloat);
  if (x.numel() == 0) return result;
  const Parameter factors =
      scales.defined() ? Parameter::per_block(array_of(scales)) : Parameter::number(1);
  const auto kernel = product_kernels().rotate;
  const float* const from = x.const_data_ptr<float>();
  float* const to = result.mutable_data_ptr<float>();
  parallel_for(x.numel() / columns, 4 * x.numel(), [&](int64_t row, int64_t end) {
    for (; row < end; ++row) kernel(from + row * columns, columns, factors, to + row * columns);
  });
  return result;
}

// Gives float32. ATen's copy moves one element at a time, on one thread.
Tensor transpose(const Tensor& x) {
  TORCH_CHECK(x.dim() == 2 && x.stride(1) == 1 && is_real(x.scalar_type()) &&
                  x.scalar_type() != at::kDouble,
              "torchq: _transpose_on_cpu takes rows of up to 32 bits");
  constexpr int64_t kStrip = 32;
  const int64_t rows = x.size(0), columns = x.size(1), stride = x.stride(0);
  Tensor result = empty_dense({columns, rows}, {rows, 1}, at::kFloat);
  if (x.numel() == 0) return result;
  const auto kernel = product_kernels().transpose;
  const Array from = array_of(x);
  float* const to = result.mutable_data_ptr<float>();
  parallel_for(ceil_div(columns, kStrip), x.numel(), [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kStrip;
    kernel(from + first, rows, stride, lesser(end * kStrip, columns) - first, to + first * rows);
  });
  return result;
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) {
  m.impl("_rotate_on_cpu", rotate);
  m.impl("_transpose_on_cpu", transpose);
}

}  // namespace
}  // namespace torchq::cpu
