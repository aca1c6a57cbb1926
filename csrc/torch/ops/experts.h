// Products with the experts that each token has chosen: their arguments and checks.
#pragma once

#include "torch/ops/linear.h"

namespace torchq {

// All operands are borrowed. The result is [tokens, chosen, outputs].
struct ExpertCall {
  // [tokens, chosen, inputs], or [tokens, 1, inputs] if a token's experts share its row.
  const Tensor& x;
  // [tokens, chosen]. The number `experts` stands for none, whose result is zero.
  const Tensor& choices;
  const Call& weights;  // the experts' matrices, one below another
  int64_t experts;
  std::optional<InputScheme> input = {};
  // If this is given, x meets each matrix without a transpose, as a gradient does.
  std::optional<int64_t> columns = {};
};

template <class Result, Result (*function)(const ExpertCall&)>
struct Flat<function> {
  static Result call(const Tensor& x, const Tensor& choices, const Tensor& codes,
                     const Tensor& scale, const OptionalTensor& zero_point,
                     const OptionalTensor& offset, const OptionalTensor& tensor_scale,
                     std::string_view qtype, Axis axis, BlockSize block_size, int64_t experts,
                     std::optional<std::string_view> input_qtype, int64_t input_block_size,
                     int64_t input_min_rows, std::optional<int64_t> columns) {
    return function(
        {x,
         choices,
         {codes, scale, {qtype, axis, block_size}, zero_point, offset, tensor_scale},
         experts,
         input_scheme_from_schema(input_qtype, input_block_size, kAbsent, input_min_rows),
         columns});
  }
};

Checked check_experts(const ExpertCall& call);

// Returns the choices as dense int64 on the CPU, having checked their values.
Tensor checked_choices(const ExpertCall& call);

// This is a product for each expert, so it has every gradient that those have.
Tensor composed_experts(const ExpertCall& call);

namespace leaf {

Tensor expert_linear(const ExpertCall& call);

}  // namespace leaf
}  // namespace torchq
