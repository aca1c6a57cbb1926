// The loop over time of a recurrent layer with quantized weights: its arguments and checks.
#pragma once

#include "torch/ops/linear.h"

namespace torchq {

// One direction of one layer, with all operands borrowed. It returns the output, and the final
// hidden and cell states. The last is empty but for an LSTM.
struct RecurrenceCall {
  // The input's share of the gates, as [steps, batch, gates]. With `batch_sizes` it is packed as
  // [rows, gates], and so is the output.
  const Tensor& from_input;
  const OptionalTensor& batch_sizes;
  const Tensor& hidden;
  const OptionalTensor& cell;
  std::string_view mode;  // as in torch: "LSTM", "GRU", "RNN_TANH" or "RNN_RELU"
  bool reverse;
  const Call& weights;
  const OptionalTensor& bias;
  const Call* projection;            // null if there is none
  std::optional<InputScheme> input;  // how both products round what they multiply
};

template <class Result, Result (*function)(const RecurrenceCall&)>
struct Flat<function> {
  static Result call(
      const Tensor& from_input, const OptionalTensor& batch_sizes, const Tensor& hidden,
      const OptionalTensor& cell, std::string_view mode, bool reverse, const Tensor& codes,
      const Tensor& scale, const OptionalTensor& zero_point, const OptionalTensor& offset,
      const OptionalTensor& tensor_scale, std::string_view qtype, Axis axis, BlockSize block_size,
      const OptionalTensor& bias, std::optional<std::string_view> input_qtype,
      int64_t input_block_size, int64_t input_min_rows, const OptionalTensor& projection_codes,
      const OptionalTensor& projection_scale, const OptionalTensor& projection_zero_point,
      const OptionalTensor& projection_offset, const OptionalTensor& projection_tensor_scale,
      std::string_view projection_qtype, Axis projection_axis, BlockSize projection_block_size) {
    TORCH_CHECK(is_given(projection_codes) == is_given(projection_scale),
                "torchq: give both projection_codes and projection_scale, or neither");
    const Tensor absent;
    const Call projection{projection_codes ? *projection_codes : absent,
                          projection_scale ? *projection_scale : absent,
                          {projection_qtype, projection_axis, projection_block_size},
                          projection_zero_point,
                          projection_offset,
                          projection_tensor_scale};
    return function(
        {from_input,
         batch_sizes,
         hidden,
         cell,
         mode,
         reverse,
         {codes, scale, {qtype, axis, block_size}, zero_point, offset, tensor_scale},
         bias,
         is_given(projection_codes) ? &projection : nullptr,
         input_scheme_from_schema(input_qtype, input_block_size, kAbsent, input_min_rows)});
  }
};

void check_recurrence(const RecurrenceCall& call);

// The rows of each step. It reads `batch_sizes`, and checks them.
std::vector<int64_t> rows_of_steps(const RecurrenceCall& call);

// This is made of other ops, so it has every gradient and batching rule.
TensorTriple composed_recurrence(const RecurrenceCall& call);

namespace leaf {

TensorTriple recur(const RecurrenceCall& call);

}  // namespace leaf
}  // namespace torchq
