// A checked matrix of codes on the CPU, for the engine.
#pragma once

#include "core/linear.h"
#include "torch/ops/call.h"

namespace torchq::cpu {

// Keeps alive the dense tensors that `weights` points into.
struct StoredMatrix {
  WeightMatrix weights;
  std::shared_ptr<const void> owner;
};

// Gives nothing for codes that are floating, or wider than a byte, since no kernel reads those.
TORCHQ_EXPORT std::optional<StoredMatrix> stored_matrix(const Call& call, int64_t columns);

}  // namespace torchq::cpu
