// The kernels of embedding and embedding_bag. Elsewhere they gather codes and then dequantize them.
#include <c10/util/strides.h>
#include <torch/library.h>

#include <atomic>

#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/matmul.h"
#include "kernels/registry.h"
#include "platform/threads.h"
#include "torch/cpu/allocators.h"
#include "torch/ops/embedding_bag.h"
#include "torch/ops/leaves/operands.h"

namespace torchq::cpu {
namespace {

Tensor dense_rows(const Tensor& indices) {
  return (indices.scalar_type() == at::kLong ? indices : indices.to(at::kLong)).contiguous();
}

void check_rows(const Tensor& rows, int64_t available) {
  const int64_t* chosen = rows.const_data_ptr<int64_t>();
  for (int64_t i = 0, count = rows.numel(); i < count; ++i) {
    TORCH_CHECK_INDEX(0 <= chosen[i] && chosen[i] < available, "torchq: index ", chosen[i],
                      " is out of range for a table of ", available, " rows");
  }
}

// Its output is float32.
void look_up_rotated(const LookUpJob& job, int64_t begin, int64_t end) {
  const auto decode = product_kernels().decode_rotated;
  for (int64_t i = begin; i < end; ++i)
    decode(job.table, job.rows[i], static_cast<float*>(job.output.data) + i * job.table.columns);
}

Tensor look_up(const Call& table, const Tensor& indices, int64_t columns, ScalarType dtype) {
  const Checked checked = check_matrix(table, columns);
  TORCH_CHECK(has_look_up_kernel(table, indices, dtype), "torchq: _look_up has no such kernel");
  const Tensor codes = table.input.contiguous();
  const Tensor rows = dense_rows(indices);
  check_rows(rows, codes.size(0));
  at::DimVector shape(rows.sizes().begin(), rows.sizes().end());
  shape.push_back(columns);
  const bool is_rotated = checked.qtype.is_rotated();
  Tensor values =
      empty_dense(shape, c10::contiguous_strides(shape), is_rotated ? at::kFloat : dtype);
  if (values.numel() == 0) return values.to(dtype);
  const leaves::Bound bound(table, checked.qtype, leaves::is_cpu_tensor);
  const LookUpJob job{leaves::matrix_of(codes, columns, checked.blocks, bound),
                      rows.const_data_ptr<int64_t>(), array_of(values)};
  run(is_rotated ? look_up_rotated : kernels().look_up, job, rows.numel(), values.numel());
  return values.to(dtype);
}

Tensor embedding_bag(const BagCall& call) {
  const Checked checked = check_bags(call);
  const Tensor codes = call.table.input.contiguous();
  if (codes.element_size() != 1 || codes.numel() == 0 ||
      precision_of(Op::Dequantize, call.dtype, call.table.scale.scalar_type()) != at::kFloat) {
    return composed_embedding_bag(call);
  }
  const leaves::Bound bound(call.table, checked.qtype, leaves::is_cpu_tensor);
  const WeightMatrix table = leaves::matrix_of(codes, call.columns, checked.blocks, bound);
  if (!has_pool_kernel(table)) return composed_embedding_bag(call);

  const std::vector<int64_t> edges = bag_edges(call);
  const int64_t bags = std::ssize(edges) - 1;
  Tensor pooled = empty_dense({bags, call.columns}, {call.columns, 1}, call.dtype);
  const Tensor indices = dense_rows(call.indices);
  const Tensor weights = is_given(call.per_sample_weights)
                             ? call.per_sample_weights->to(at::kFloat).contiguous()
                             : Tensor();
  const PoolJob job{table,
                    call.mode == "sum"    ? Pooling::Sum
                    : call.mode == "mean" ? Pooling::Mean
                                          : Pooling::Max,
                    indices.const_data_ptr<int64_t>(),
                    edges.data(),
                    weights.defined() ? weights.const_data_ptr<float>() : nullptr,
                    call.padding_row().expect_int(),
                    array_of(pooled)};

  // Bags may differ much in length, so threads share out the steps: one for each index and each
  // bag.
  const auto first_bag_from = [&](int64_t step) {
    const auto is_earlier = [&](const int64_t& edge) { return edge + (&edge - job.edges) < step; };
    return std::partition_point(job.edges, job.edges + bags, is_earlier) - job.edges;
  };
  // Waiting for a row takes about as long as quantizing this many elements.
  constexpr int64_t kRowLatency = 32;
  const int64_t steps = edges.back() + bags;
  std::atomic<bool> is_complete = true;
  parallel_for(steps, steps * (kRowLatency + call.columns / 2), [&](int64_t begin, int64_t end) {
    if (!kernels().pool(job, first_bag_from(begin), first_bag_from(end))) is_complete = false;
  });
  if (!is_complete) check_rows(indices, table.rows);
  TORCH_CHECK(is_complete, "torchq: the indices changed while embedding_bag was reading them");
  return pooled;
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) {
  m.impl("_look_up", TORCHQ_FLAT(look_up));
  m.impl("embedding_bag", TORCHQ_FLAT(embedding_bag));
}

}  // namespace
}  // namespace torchq::cpu
