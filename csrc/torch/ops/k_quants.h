// The types of core/k_quants.h, for any device.
#pragma once

#include "torch/ops/checks.h"

namespace torchq {

// Takes the place of check_parameters for a matrix of this size.
Checked check_k_quant(const Call& weights, const QType& qtype, c10::SymIntArrayRef size);

Tensor decoded_k_quant(const Call& weights, const c10::SymInt& columns, ScalarType dtype);

}  // namespace torchq
