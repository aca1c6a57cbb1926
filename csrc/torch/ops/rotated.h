// The rotated types of core/rotated.h, for any device.
#pragma once

#include "torch/ops/checks.h"

namespace torchq {

// Takes the place of check_parameters for a matrix of this size.
Checked check_rotated(const Call& weights, const QType& qtype, c10::SymIntArrayRef size);

// These have every gradient. Each works in float32, or in float64 for x or a dtype of that.

// Rotates the last dimension, once it has been multiplied by any scales.
Tensor rotated_rows(const Tensor& x, const OptionalTensor& scales);
// The levels times their rows' scales, which is what a rotated input meets.
Tensor scaled_levels(const Call& weights, const c10::SymInt& columns, ScalarType dtype);
Tensor decoded_rotated(const Call& weights, const c10::SymInt& columns, ScalarType dtype);

}  // namespace torchq
