// What a device's linear kernels are given: output = input * weightsᵀ + bias.
#pragma once

#include "core/args.h"
#include "core/k_quants.h"
#include "core/packing.h"

namespace torchq {

// A quantized matrix as it is stored: contiguous rows, one for each output.
struct WeightMatrix {
  const uint8_t* codes;
  int64_t rows, columns;
  int64_t block_rows, block_columns;  // from 1 to the matrix's own
  Parameters parameters;

  TORCHQ_INLINE int64_t row_bytes() const {
    return packed_bytes(parameters.qtype.stored_codes(columns), parameters.qtype.bits);
  }
  // The blocks along a row.
  TORCHQ_INLINE int64_t groups() const { return ceil_div(columns, block_columns); }

  TORCHQ_INLINE bool has_groups_of_multiple(int64_t codes) const {
    return block_columns == columns || block_columns % codes == 0;
  }

  // Whether code 0 can stand for anything but zero.
  TORCHQ_INLINE bool is_shifted() const {
    return parameters.zero_point.may_be_nonzero() || parameters.offset.may_be_nonzero();
  }
};

// `input` is [rows][weights.columns], floating or int8, and `output` is [rows][weights.rows].
struct LinearArgs {
  WeightMatrix weights;
  int64_t rows;
  Array input, bias, output;
  // An int8 input has a scale for each `input_block` columns of a row, as [rows][blocks].
  const float* input_scales = nullptr;
  int64_t input_block = 1;       // at most the columns
  bool may_round_input = false;  // a floating one, to 16 bits, if that is faster

  TORCHQ_INLINE bool has_integer_input() const { return input.dtype == Dtype::I8; }
};

}  // namespace torchq
