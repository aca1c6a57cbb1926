// The public ops on a stored matrix: linear and embedding.
#include "torch/ops/layers.h"

#include <torch/library.h>

#include "torch/ops/autocast.h"

namespace torchq {
namespace {

Tensor linear(const Tensor& x, const Tensor& codes, const Tensor& scale,
              const OptionalTensor& zero_point, std::string_view qtype, Axis axis,
              BlockSize block_size, const OptionalTensor& bias, const OptionalTensor& offset,
              const OptionalTensor& tensor_scale, std::optional<std::string_view> input_qtype,
              int64_t input_block_size, const OptionalTensor& input_scale, int64_t input_min_rows) {
  const Call weights{codes, scale, {qtype, axis, block_size}, zero_point, offset, tensor_scale};
  check_parameters_given(weights);
  return leaf::linear(
      {weights, x, bias,
       input_scheme_from_schema(input_qtype, input_block_size, input_scale, input_min_rows)});
}

// index_select has no kernel for uint16 or float8, so those are viewed as a dtype of the same size.
Tensor select_rows(const Tensor& matrix, const Tensor& rows) {
  const ScalarType dtype = matrix.scalar_type();
  if (dtype != at::kUInt16 && !at::isFloat8Type(dtype)) return matrix.index_select(0, rows);
  return matrix.view(dtype == at::kUInt16 ? at::kShort : at::kByte)
      .index_select(0, rows)
      .view(dtype);
}

Tensor embedding(const Tensor& indices, const Tensor& codes, const Tensor& scale,
                 const OptionalTensor& zero_point, std::string_view name, Axis axis,
                 BlockSize block_size, const OptionalTensor& offset,
                 const OptionalTensor& tensor_scale, std::optional<int64_t> given_columns,
                 std::optional<ScalarType> given_dtype) {
  const Call table{codes, scale, {name, axis, block_size}, zero_point, offset, tensor_scale};
  check_parameters_given(table);
  const QType& qtype = matrix_qtype_named(name);
  const c10::SymInt columns = given_columns                        ? c10::SymInt(*given_columns)
                              : qtype.is_rotated() && tensor_scale ? tensor_scale->sym_numel()
                              : codes.dim() != 2 ? c10::SymInt(0)
                                                 : codes.sym_size(1) * 8 / std::min(qtype.bits, 8);
  const ScalarType dtype =
      given_dtype.value_or(qtype.is_block_format() ? at::kFloat : scale.scalar_type());
  return looked_up_rows(table, indices, columns, dtype);
}

void register_layers(torch::Library& m) {
  m.impl("linear", TORCH_FN(linear));
  m.impl("embedding", TORCH_FN(embedding));
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) { register_layers(m); }
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatchedDecomposition, m) { register_layers(m); }

TORCH_LIBRARY_IMPL(torchq, AutocastCPU, m) { m.impl("linear", TORCHQ_AUTOCAST(at::kCPU, linear)); }

TORCH_LIBRARY_IMPL(torchq, AutocastCUDA, m) {
  m.impl("linear", TORCHQ_AUTOCAST(at::kCUDA, linear));
}

}  // namespace

void check_parameters_given(const Call& matrix) {
  const QType& qtype = matrix_qtype_named(matrix.scheme.qtype);
  if (qtype.is_for_matrices()) {
    TORCH_CHECK(!matrix.zero_point && !matrix.offset, "torchq: ", qtype.name,
                " takes no zero_point or offset");
    return;
  }
  TORCH_CHECK(!matrix.zero_point || !matrix.offset,
              "torchq: give a zero_point or an offset, but not both");
  TORCH_CHECK(!qtype.is_block_format() || !(matrix.zero_point || matrix.offset),
              "torchq: ", qtype.name, " takes no zero_point or offset");
  if (matrix.tensor_scale) check_takes_tensor_scale(qtype);
  TORCH_CHECK(matrix.tensor_scale || qtype.scaling != Scaling::Float8, "torchq: ", qtype.name,
              " needs the tensor_scale that came with its scales");
}

Tensor looked_up_rows(const Call& table, const Tensor& indices, const c10::SymInt& columns,
                      ScalarType dtype) {
  if (has_look_up_kernel(table, indices, dtype)) {
    return leaf::look_up(table, indices, columns.expect_int(), dtype);
  }
  const Checked checked = check_matrix(table, columns);
  const Blocks& blocks = checked.blocks;
  TORCH_CHECK(indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt,
              "torchq: indices must be int64 or int32, but got ",
              dtype_name(indices.scalar_type()));

  const Tensor rows = indices.reshape(-1);
  const int64_t band = blocks.extents()[0], extents[] = {1, blocks.extents()[1]};
  const bool gathers = varies_by_row(table.scale, blocks);
  const Tensor bands = gathers && band > 1 ? rows.floor_divide(band) : rows;
  OwnedCall picked =
      table.transformed(select_rows(table.input, rows), [&](const Tensor& parameter) {
        const bool varies = checked.qtype.is_k_quant || varies_by_row(parameter, blocks);
        return varies ? select_rows(parameter, bands) : parameter;
      });
  if (gathers && table.scheme.block_size) picked.scheme.block_size = at::IntArrayRef(extents);
  if (checked.qtype.is_rotated()) {
    picked.scale = table.scale.index_select(0, rows);
  } else if (is_single(table.scale) && !checked.qtype.is_k_quant) {
    picked.scheme = {table.scheme.qtype};
  }

  const Tensor values = decoded_matrix(picked, columns, dtype);
  c10::SymDimVector shape(indices.sym_sizes().begin(), indices.sym_sizes().end());
  shape.push_back(columns);
  return values.reshape_symint(shape);
}

}  // namespace torchq
