// Products with a quantized matrix: their arguments and checks.
#pragma once

#include "torch/ops/checks.h"

namespace torchq {

// How x is quantized before the product.
struct InputScheme {
  std::string_view qtype;
  int64_t block_size;
  const OptionalTensor& scale;  // calibrated; if it is absent, one is chosen for each block
  int64_t min_rows;             // an x with fewer rows stays floating
};

// Gathers the schemas' four arguments. Without a qtype there is no scheme.
std::optional<InputScheme> input_scheme_from_schema(std::optional<std::string_view> qtype,
                                                    int64_t block_size, const OptionalTensor& scale,
                                                    int64_t min_rows);

// Undoes that, but for the scale.
inline std::tuple<std::optional<std::string_view>, int64_t, int64_t> fields_of(
    const std::optional<InputScheme>& input) {
  if (!input) return {std::nullopt, Blocks::kWhole, 0};
  return {input->qtype, input->block_size, input->min_rows};
}

// The operands of x * weightsᵀ + bias, all borrowed. `weights.input` holds the codes of a matrix
// that has a row for each output.
struct LinearCall {
  const Call& weights;
  const Tensor& x;
  const OptionalTensor& bias = kAbsent;
  std::optional<InputScheme> input = {};  // absent if x stays floating

  const OptionalTensor& calibrated_scale() const { return input ? input->scale : kAbsent; }
};

// The operands of x * weights, without a transpose. The number of `columns` is given, because the
// shape of packed codes does not determine it.
struct MatmulCall {
  const Call& weights;
  const Tensor& x;
  c10::SymInt columns;
};

template <class Result, Result (*function)(const LinearCall&)>
struct Flat<function> {
  static Result call(const Tensor& codes, const Tensor& scale, const OptionalTensor& second,
                     std::string_view qtype, Axis axis, BlockSize block_size, bool offsets,
                     const Tensor& x, const OptionalTensor& bias,
                     std::optional<std::string_view> input_qtype, int64_t input_block_size,
                     const OptionalTensor& input_scale, int64_t input_min_rows) {
    return function(
        {call_from_schema(codes, scale, second, {qtype, axis, block_size}, offsets), x, bias,
         input_scheme_from_schema(input_qtype, input_block_size, input_scale, input_min_rows)});
  }
};

template <class Result, Result (*function)(const MatmulCall&)>
struct Flat<function> {
  static Result call(const Tensor& codes, const Tensor& scale, const OptionalTensor& second,
                     std::string_view qtype, Axis axis, BlockSize block_size, bool offsets,
                     const Tensor& x, c10::SymInt columns) {
    return function({call_from_schema(codes, scale, second, {qtype, axis, block_size}, offsets), x,
                     std::move(columns)});
  }
};

// Checks that an operand is floating, and on the device of the codes.
void check_operand(const char* name, const Tensor& operand, const Tensor& codes);
void check_bias(const OptionalTensor& bias, const Tensor& codes);
Checked check_matrix(const Call& weights, const c10::SymInt& columns);
Checked check_linear(const LinearCall& call);
Checked check_matmul(const MatmulCall& call);

// x's shape, with another last dimension.
c10::SymDimVector with_last(const Tensor& x, c10::SymInt last);

// Whether the parameter has a row for each band of the matrix's rows.
bool varies_by_row(const Tensor& parameter, const Blocks& blocks);

// Whether an embedding can use the leaf _look_up, which has no gradient and can't be traced.
bool has_look_up_kernel(const Call& table, const Tensor& indices, ScalarType dtype);

// These are made of other ops, so they have every gradient and batching rule.
Tensor decoded_matrix(const Call& weights, const c10::SymInt& columns, ScalarType dtype);
Tensor rounded_input(const Tensor& x, const InputScheme& input);
Tensor composed_linear(const LinearCall& call);
Tensor composed_matmul(const MatmulCall& call);

// Whether the call has an input scheme, and x has enough rows for it to apply.
bool quantizes_input(const LinearCall& call);

namespace leaf {

Tensor linear(const LinearCall& call);
Tensor matmul(const MatmulCall& call);
Tensor look_up(const Call& table, const Tensor& indices, int64_t columns, ScalarType dtype);

}  // namespace leaf
}  // namespace torchq
