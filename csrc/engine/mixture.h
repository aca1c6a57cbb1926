// A decoder's mixture of experts: each token chooses a few MLPs, and sums their results.
#pragma once

#include "engine/projections.h"

namespace torchq::cpu {

// A token takes the experts with the greatest scores. Their weights are a softmax of the scores.
struct Router {
  Array weight, bias;  // floating, with a row for each expert; the bias may be absent
  int64_t experts, chosen;
  bool normalizes;  // whether the softmax is over the chosen experts alone
};

// Turns the outputs of an MLP's first layers into the input of its last.
struct Gate {
  Activation activation;
  // With a limit, gates and values alternate, and `LayerKernels::clamp_and_gate` applies.
  float limit = 0, sharpness = 1;

  RowSource rows(const float* inputs, int64_t count) const;
};

// Adds `factor` times the mixture to each row of `output`. Both layers stack the experts' matrices.
// It runs the stages that the schedule has so far, because the scores decide the next ones.
void add_mixture(Schedule&, int64_t rows, const RowSource&, const Router&, const Projection& first,
                 const Gate&, const Projection& last, float factor, float* output);

}  // namespace torchq::cpu
