// The embedding op's own kernel. Elsewhere it gathers codes and then dequantizes them.
#include <c10/util/strides.h>
#include <torch/library.h>

#include "cpu/allocator.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "ops/leaves/operands.h"
#include "ops/linear.h"

namespace torchq::cpu {
namespace {

Tensor look_up(const Call& table, const Tensor& indices, int64_t columns, ScalarType dtype) {
  const Checked checked = check_matrix(table, columns);
  TORCH_CHECK(has_look_up_kernel(table, indices, dtype), "torchq: _look_up has no such kernel");
  const Tensor codes = table.input.contiguous();
  const Tensor rows =
      (indices.scalar_type() == at::kLong ? indices : indices.to(at::kLong)).contiguous();
  const int64_t* chosen = rows.const_data_ptr<int64_t>();
  const int64_t count = rows.numel(), available = codes.size(0);
  for (int64_t i = 0; i < count; ++i) {
    TORCH_CHECK_INDEX(0 <= chosen[i] && chosen[i] < available, "torchq: index ", chosen[i],
                      " is out of range for a table of ", available, " rows");
  }
  at::DimVector shape(rows.sizes().begin(), rows.sizes().end());
  shape.push_back(columns);
  Tensor values = empty_dense(shape, c10::contiguous_strides(shape), dtype);
  if (values.numel() == 0) return values;
  const leaves::Bound bound(table, checked.qtype, leaves::is_cpu_tensor);
  const LookUpJob job{leaves::matrix_of(codes, columns, checked.blocks, bound), chosen,
                      array_of(values)};
  run(kernels().look_up, job, count, values.numel());
  return values;
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) { m.impl("_look_up", TORCHQ_FLAT(look_up)); }

}  // namespace
}  // namespace torchq::cpu
