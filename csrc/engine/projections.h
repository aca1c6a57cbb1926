// Linear layers that read the same rows, which are computed just before they are needed.
#pragma once

#include <algorithm>
#include <span>

#include "engine/rows.h"
#include "kernels/cpu/matmul.h"

namespace torchq::cpu {

// A linear layer with stored weights. It rounds its input to int8 as the `linear` op does.
struct Projection {
  WeightMatrix weights;
  Array bias;
  int64_t input_block = 0;  // 0 leaves the input floating, and so do fewer rows than `min_rows`
  int64_t min_rows = 0;
  const float* input_scale = nullptr;  // a calibrated one, for the whole row
  bool may_round_input = false;        // as in LinearArgs
};

// Whether there are kernels for its input, whatever the number of rows.
TORCHQ_EXPORT bool has_kernels(const Projection&);

// Each layer has an output of its own, which the source must not read.
void add_projections(Schedule&, int64_t rows, RowSource, std::span<const Projection>,
                     std::span<float* const> outputs);

// Some adjacent rows, and the one layer of a stack that they meet.
struct RowGroup {
  int64_t layer, first_row, rows;
};

// The stack has the weights and biases of `layers` equal layers, one below another.
void add_grouped_projections(Schedule&, std::span<const RowGroup>, RowSource,
                             const Projection& stack, int64_t layers, float* output);

}  // namespace torchq::cpu
