// The clipping search. It runs once for each layer, so other devices borrow the CPU's kernel.
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "kernels/cpu/elementwise.h"
#include "kernels/registry.h"
#include "platform/threads.h"
#include "torch/ops/leaves/operands.h"

namespace torchq::cpu {
namespace {

bool is_dense_float(const Tensor& tensor, int64_t rank) {
  return tensor.dim() == rank && tensor.scalar_type() == at::kFloat && tensor.is_contiguous();
}

// Gives each block's scale, and with offsets the value of its bottom code.
TensorPair search(const Tensor& matrix, const Tensor& importance, std::string_view name,
                  int64_t block, bool offsets) {
  const QType& qtype = qtype_named(name);
  TORCH_CHECK(is_dense_float(matrix, 2) && is_dense_float(importance, 1) &&
                  importance.size(0) == matrix.size(1) && 0 < block && block <= matrix.size(1),
              "torchq: _search takes a float32 matrix, an importance for each column, and a block "
              "that fits a row");
  TORCH_CHECK(qtype.bits <= 8 && !qtype.is_block_format() && (qtype.is_integer() || !offsets),
              "torchq: _search has no kernel for ", name);
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  Tensor scale = at::detail::empty_cpu({rows, ceil_div(columns, block)}, at::kFloat);
  Tensor bottom = at::detail::empty_cpu(scale.sizes(), at::kFloat);
  const SearchJob job{
      qtype,   offsets, matrix.const_data_ptr<float>(),  importance.const_data_ptr<float>(),
      columns, block,   scale.mutable_data_ptr<float>(), bottom.mutable_data_ptr<float>()};
  const auto search_rows = kernels().search_rows;
  parallel_for(rows, 32 * matrix.numel(), [&](int64_t begin, int64_t end) {
    const at::DataPtr scratch = c10::GetCPUAllocator()->allocate(64 * block);
    search_rows(job, begin, end, static_cast<uint8_t*>(scratch.get()));
  });
  return {std::move(scale), std::move(bottom)};
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) { m.impl("_search", search); }

}  // namespace
}  // namespace torchq::cpu
