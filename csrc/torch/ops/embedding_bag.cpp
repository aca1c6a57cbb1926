#include "torch/ops/embedding_bag.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_embedding_bag.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "torch/ops/layers.h"
#include "torch/ops/leaf_handle.h"
#include "torch/ops/recording.h"

namespace torchq {
namespace {

void check_positions(const char* name, const Tensor& positions, const Tensor& codes) {
  const ScalarType dtype = positions.scalar_type();
  TORCH_CHECK(dtype == at::kLong || dtype == at::kInt, "torchq: ", name,
              " must be int64 or int32, but got ", dtype_name(dtype));
  TORCH_CHECK(positions.device() == codes.device(), "torchq: ", name, " are on device ",
              positions.device(), " but the table is on ", codes.device());
}

Tensor bags_shape_alone(const BagCall& call) {
  check_bags(call);
  return at::empty_symint({call.bags(), call.columns}, call.indices.options().dtype(call.dtype));
}

// The kernel has no gradients, since a frozen table seldom needs any.
Tensor differentiable_bags(const BagCall& call) {
  const OptionalTensor& weights = call.per_sample_weights;
  if (is_recording(call.table) || (is_given(weights) && is_recording(*weights))) {
    return composed_embedding_bag(call);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return leaf::embedding_bag(call);
}

TORCH_LIBRARY_IMPL(torchq, Meta, m) { m.impl("embedding_bag", TORCHQ_FLAT(bags_shape_alone)); }
TORCH_LIBRARY_IMPL(torchq, CUDA, m) {
  m.impl("embedding_bag", TORCHQ_FLAT(composed_embedding_bag));
}
TORCH_LIBRARY_IMPL(torchq, Autograd, m) {
  m.impl("embedding_bag", TORCHQ_FLAT(differentiable_bags));
}
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatched, m) {
  m.impl("embedding_bag", TORCHQ_FLAT(composed_embedding_bag));
}

}  // namespace

c10::SymInt BagCall::bags() const {
  return is_given(offsets) ? offsets->sym_size(0) - int64_t{include_last_offset}
                           : indices.sym_size(0);
}

c10::SymInt BagCall::padding_row() const {
  if (!padding_idx) return -1;
  return *padding_idx < 0 ? table.input.sym_size(0) + *padding_idx : c10::SymInt(*padding_idx);
}

Checked check_bags(const BagCall& call) {
  const Tensor &codes = call.table.input, &indices = call.indices;
  check_parameters_given(call.table);
  const Checked checked = check_matrix(call.table, call.columns);
  check_floating("the result's dtype", call.dtype);
  TORCH_CHECK(call.mode == "sum" || call.mode == "mean" || call.mode == "max",
              "torchq: mode must be 'sum', 'mean' or 'max', but got '", call.mode, "'");
  check_positions("indices", indices, codes);
  TORCH_CHECK_VALUE(indices.dim() == (is_given(call.offsets) ? 1 : 2),
                    "torchq: give 1-D indices with offsets, or 2-D indices without; these have "
                    "shape ",
                    indices.sym_sizes(), is_given(call.offsets) ? " and" : " and no", " offsets");
  if (is_given(call.offsets)) {
    check_positions("offsets", *call.offsets, codes);
    TORCH_CHECK_VALUE(call.offsets->dim() == 1, "torchq: offsets must be 1-D, but have shape ",
                      call.offsets->sym_sizes());
    TORCH_SYM_CHECK(call.bags().sym_ge(0), "torchq: include_last_offset needs at least one offset");
  }
  if (is_given(call.per_sample_weights)) {
    const Tensor& weights = *call.per_sample_weights;
    TORCH_CHECK_NOT_IMPLEMENTED(call.mode == "sum",
                                "torchq: per_sample_weights need the mode 'sum', but it is '",
                                call.mode, "'");
    check_operand("per_sample_weights", weights, codes);
    TORCH_CHECK_VALUE(weights.sym_sizes() == indices.sym_sizes(),
                      "torchq: per_sample_weights must have the indices' shape ",
                      indices.sym_sizes(), ", but have shape ", weights.sym_sizes());
  }
  TORCH_CHECK(
      !call.padding_idx || (call.padding_row() >= 0 && call.padding_row() < codes.sym_size(0)),
      "torchq: padding_idx ", *call.padding_idx, " is out of range for a table of ",
      codes.sym_size(0), " rows");
  return checked;
}

std::vector<int64_t> bag_edges(const BagCall& call) {
  const int64_t bags = call.bags().expect_int(), count = call.indices.numel();
  std::vector<int64_t> edges(bags + 1, count);
  if (!is_given(call.offsets)) {
    const int64_t length = call.indices.size(1);
    for (int64_t bag = 0; bag < bags; ++bag) edges[bag] = bag * length;
    return edges;
  }
  const Tensor offsets = call.offsets->contiguous();
  if (offsets.numel() == 0) return edges;
  if (offsets.scalar_type() == at::kLong) {
    std::copy_n(offsets.const_data_ptr<int64_t>(), offsets.numel(), edges.data());
  } else {
    std::copy_n(offsets.const_data_ptr<int32_t>(), offsets.numel(), edges.data());
  }
  TORCH_CHECK(edges[0] == 0, "torchq: offsets must start at 0, but start at ", edges[0]);
  for (int64_t i = 1; i <= bags; ++i) {
    TORCH_CHECK(edges[i - 1] <= edges[i] && edges[i] <= count,
                "torchq: offsets must never fall, nor exceed the ", count, " indices, but offsets[",
                i, "] is ", edges[i], " after ", edges[i - 1]);
  }
  return edges;
}

// Decodes a row for each index, and lets torch pool those by their positions.
Tensor composed_embedding_bag(const BagCall& call) {
  check_bags(call);
  const bool has_offsets = is_given(call.offsets);
  // torch's own kernel reads beyond its arrays if the offsets are out of order.
  if (has_offsets && call.offsets->is_cpu() && !at::isTensorSubclassLike(*call.offsets)) {
    bag_edges(call);
  }
  const Tensor indices = call.indices.flatten();
  const at::TensorOptions integers = indices.options().dtype(at::kLong);
  // As in the kernel, totals have at least the precision of float32.
  const ScalarType precision = call.dtype == at::kDouble ? at::kDouble : at::kFloat;
  const Tensor rows = looked_up_rows(call.table, indices, call.columns, precision);
  if (call.bags().maybe_as_int() == 0) return rows.narrow(0, 0, 0).to(call.dtype);

  // Position 0 is a row of zeros, which stands for the padding.
  Tensor positions = at::arange(1, indices.sym_size(0) + 1, integers);
  if (call.padding_idx) positions = positions.masked_fill(indices.eq(call.padding_row()), 0);
  const Tensor offsets = has_offsets ? call.offsets->to(at::kLong)
                                     : at::arange(call.bags(), integers) * call.indices.sym_size(1);
  OptionalTensor weights;
  if (is_given(call.per_sample_weights)) weights = call.per_sample_weights->flatten().to(precision);
  const int64_t mode = call.mode == "sum" ? 0 : call.mode == "mean" ? 1 : 2;
  // A last offset starts one more bag, of any indices that are left over, and that one is dropped.
  // at::embedding_bag would fix the number of rows in a graph, as it checks its padding_idx.
  const Tensor pooled = std::get<0>(
      at::_embedding_bag(at::constant_pad_nd(rows, {0, 0, 1, 0}), positions, offsets.contiguous(),
                         false, mode, false, weights, false, call.padding_idx ? 0 : -1));
  return pooled.narrow_symint(0, 0, call.bags()).to(call.dtype);
}

Tensor leaf::embedding_bag(const BagCall& call) {
  static constinit Handle<decltype(Flat<&composed_embedding_bag>::call)> leaf(
      "torchq::embedding_bag");
  const Call& table = call.table;
  return leaf->call(call.indices, call.offsets, table.input, table.scale, table.zero_point,
                    table.scheme.qtype, table.scheme.axis, table.scheme.block_size, table.offset,
                    table.tensor_scale, call.columns, call.dtype, call.mode,
                    call.per_sample_weights, call.include_last_offset, call.padding_idx);
}

}  // namespace torchq
