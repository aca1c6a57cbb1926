// What the public ops on a stored matrix share.
#pragma once

#include "torch/ops/linear.h"

namespace torchq {

// Checks that a stored matrix comes with no parameter but those that its qtype has.
void check_parameters_given(const Call& matrix);

// Gathers the rows' codes and parameters, and decodes those alone.
Tensor looked_up_rows(const Call& table, const Tensor& indices, const c10::SymInt& columns,
                      ScalarType dtype);

}  // namespace torchq
