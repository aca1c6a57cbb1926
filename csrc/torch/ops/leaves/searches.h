// The leaves that choose a matrix's codes and parameters. No graph holds them.
#pragma once

#include "core/rotated.h"
#include "core/searches.h"
#include "torch/ops/leaves/operands.h"

namespace torchq::leaves {

inline bool is_like(const Tensor& tensor, const Tensor& other, at::IntArrayRef size,
                    ScalarType dtype) {
  return tensor.sizes() == size && tensor.scalar_type() == dtype && tensor.is_contiguous() &&
         tensor.device() == other.device() && tensor.numel() > 0;
}

// Gives each block's scale, and with offsets the value of its bottom code.
template <class Backend>
TensorPair search_clips(const Tensor& matrix, const Tensor& importance, std::string_view name,
                        int64_t block, bool offsets) {
  const QType& qtype = matrix_qtype_named(name);
  const int64_t rows = matrix.size(0), columns = matrix.size(-1);
  TORCH_CHECK(is_like(matrix, matrix, {rows, columns}, at::kFloat) &&
                  is_like(importance, matrix, {columns}, at::kFloat) && 0 < block &&
                  block <= columns,
              "torchq: _search takes a float32 matrix, an importance for each column, and a block "
              "that fits a row");
  TORCH_CHECK(qtype.bits <= 8 && (qtype.is_k_quant || !qtype.is_block_format()) &&
                  !qtype.is_rotated() && (qtype.is_integer() || !offsets),
              "torchq: _search has no kernel for ", name);
  Tensor scale = empty<Backend>({rows, ceil_div(columns, block)}, at::kFloat, matrix);
  Tensor bottom = empty<Backend>(scale.sizes(), at::kFloat, matrix);
  Backend::search_clips(
      matrix.device(),
      {qtype, offsets, matrix.const_data_ptr<float>(), importance.const_data_ptr<float>(), rows,
       columns, block, scale.mutable_data_ptr<float>(), bottom.mutable_data_ptr<float>()});
  return {std::move(scale), std::move(bottom)};
}

// The operands are those of ColumnArgs.
template <class Backend>
Tensor round_columns(const Tensor& columns, const Tensor& targets, const Tensor& shares,
                     const Tensor& scale, const OptionalTensor& offset, std::string_view name) {
  const int64_t count = columns.size(0), rows = columns.size(-1);
  const ScalarType dtype = columns.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  const auto suits = [&](const Tensor& each) {
    return is_like(each, columns, {count, rows}, dtype);
  };
  TORCH_CHECK(count <= kMostRoundedColumns && suits(columns) && suits(targets) && suits(scale) &&
                  (!is_given(offset) || suits(*offset)) &&
                  is_like(shares, columns, {count, count}, dtype),
              "torchq: _round_columns takes a few columns, with parameters for each weight");
  Tensor rounded = empty<Backend>({count, rows}, dtype, columns);
  Backend::round_columns(
      columns.device(), {matrix_qtype_named(name), static_cast<int>(count), rows, array_of(columns),
                         array_of(targets), array_of(shares), array_of(scale),
                         array_of(offset.value_or(Tensor())), array_of(rounded)});
  return rounded;
}

// Takes [steps][rows], and gives the codes and levels of the first `kept` steps.
template <class Backend>
TensorPair search_trellis(const Tensor& targets, const Tensor& states, std::string_view name,
                          int64_t kept) {
  const QType& qtype = matrix_qtype_named(name);
  const int64_t steps = targets.size(0), rows = targets.size(-1);
  TORCH_CHECK(qtype.is_rotated() && is_like(targets, targets, {steps, rows}, at::kFloat) &&
                  is_like(states, targets, {rows}, at::kByte) && 0 < kept && kept <= steps &&
                  steps <= kMostTrellisSteps,
              "torchq: _search_trellis takes a few steps of float32, and a state for each row");
  Tensor codes = empty<Backend>({kept, rows}, at::kByte, targets);
  Tensor levels = empty<Backend>({kept, rows}, at::kFloat, targets);
  const Trellis& trellis = trellis_of(qtype.bits);
  TrellisArgs args{trellis.count(),
                   {},
                   static_cast<int>(steps),
                   static_cast<int>(kept),
                   rows,
                   targets.const_data_ptr<float>(),
                   states.mutable_data_ptr<uint8_t>(),
                   codes.mutable_data_ptr<uint8_t>(),
                   levels.mutable_data_ptr<float>()};
  for (int i = 0; i < args.count; ++i) args.table[i] = trellis.level_at(i);
  Backend::search_trellis(targets.device(), args);
  return {std::move(codes), std::move(levels)};
}

}  // namespace torchq::leaves
