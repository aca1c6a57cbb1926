// Converts between torch's dtypes, the kernels' dtypes and qtypes.
#pragma once

#include "torch/ops/call.h"

namespace torchq {

const QType& qtype_named(std::string_view name);
// This knows the rotated types and the k-quants too, which only a stored matrix can have.
const QType& matrix_qtype_named(std::string_view name);

// Lists for an error message either the block formats, or the other types that aren't integers.
std::string qtype_names(bool block_formats);

// The widest qtype that codes of this dtype can be. Floating codes could be anything: int32.
const QType& qtype_held_in(ScalarType codes);

// torch's dtype for each Dtype, in the same order.
inline constexpr ScalarType kScalarTypes[] = {at::kFloat, at::kDouble, at::kHalf,  at::kBFloat16,
                                              at::kChar,  at::kByte,   at::kShort, at::kUInt16,
                                              at::kInt,   at::kLong};

// The dtype that holds one code in each element.
inline ScalarType storage_of(const QType& qtype) {
  switch (qtype.float8) {
    case Float8Dtype::E4M3Fn:
      return at::kFloat8_e4m3fn;
    case Float8Dtype::E5M2:
      return at::kFloat8_e5m2;
    default:
      return kScalarTypes[static_cast<int>(qtype.storage())];
  }
}

// The dtype of a block format's scales.
inline ScalarType scale_storage_of(const QType& qtype) {
  return qtype.scaling == Scaling::Float8 ? at::kFloat8_e4m3fn : at::kFloat8_e8m0fnu;
}

// Whether a dtype holds values. Float8 counts as floating in torch, but holds codes here.
inline bool is_real(ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

// Whether every code of the qtype is exact in the dtype.
bool holds_codes(ScalarType dtype, const QType& qtype);

// The dtype of codes while autograd is recording.
ScalarType floating_codes(ScalarType input, const QType& qtype);

// The dtype that kernels read a tensor as, if they can read it. They read float8 as its bits.
inline std::optional<Dtype> kernel_dtype(ScalarType dtype) {
#pragma GCC unroll 16
  for (size_t i = 0; i < std::size(kScalarTypes); ++i) {
    if (dtype == kScalarTypes[i]) return static_cast<Dtype>(i);
  }
  if (dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2 || dtype == at::kFloat8_e8m0fnu) {
    return Dtype::U8;
  }
  return std::nullopt;
}

// A dtype's name as it is written in Python, for error messages.
std::string dtype_name(ScalarType dtype);

// The dtype that an op computes in. `values` is the dtype of x, or of dequantize's result.
inline ScalarType precision_of(Op op, ScalarType values, ScalarType scale) {
  const bool wide = values == at::kDouble || (op == Op::Dequantize && scale == at::kDouble);
  return wide ? at::kDouble : at::kFloat;
}

inline ScalarType chosen_scale_dtype(const Tensor& x) {
  return x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace torchq
