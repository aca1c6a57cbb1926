// Linear layers that read the same rows, which are computed just before they are needed.
#pragma once

#include <span>

#include "cpu/linear.h"
#include "engine/schedule.h"

namespace torchq::cpu {

// A linear layer with stored weights. It rounds its input to int8 as the `linear` op does.
struct Projection {
  WeightMatrix weights;
  Array bias;
  int64_t input_block = 0;  // 0 leaves the input floating, and so do fewer rows than `min_rows`
  int64_t min_rows = 0;
  const float* input_scale = nullptr;  // a calibrated one, for the whole row
};

// Writes one row of floats. Several threads may ask for the same row at once.
using RowSource = std::function<void(int64_t row, float* values)>;

// The layers' outputs lie side by side in each row of `output`, or are added to what is there.
// The source must not read `output`.
void add_projections(Schedule&, int64_t rows, RowSource, std::span<const Projection>, float* output,
                     bool adds_to_output = false);

TORCHQ_EXPORT int64_t outputs_of(std::span<const Projection>);

}  // namespace torchq::cpu
