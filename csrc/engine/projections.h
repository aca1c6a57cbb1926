// Linear layers that read the same rows, which are computed just before they are needed.
#pragma once

#include <algorithm>
#include <span>

#include "engine/schedule.h"
#include "kernels/cpu/matmul.h"

namespace torchq::cpu {

// A linear layer with stored weights. It rounds its input to int8 as the `linear` op does.
struct Projection {
  WeightMatrix weights;
  Array bias;
  int64_t input_block = 0;  // 0 leaves the input floating, and so do fewer rows than `min_rows`
  int64_t min_rows = 0;
  const float* input_scale = nullptr;    // a calibrated one, for the whole row
  const int64_t* input_order = nullptr;  // the input that each column meets, unless it is its own
};

// Whether there are kernels for its input, whatever the number of rows.
TORCHQ_EXPORT bool has_kernels(const Projection&);

// Writes one row of floats. Several threads may ask for the same row at once.
using RowSource = std::function<void(int64_t row, float* values)>;

inline RowSource rows_of(const float* matrix, int64_t columns) {
  return [=](int64_t row, float* values) { std::copy_n(matrix + row * columns, columns, values); };
}

// The layers' outputs lie side by side in each row of `output`, or are added to what is there.
// The source must not read `output`.
void add_projections(Schedule&, int64_t rows, RowSource, std::span<const Projection>, float* output,
                     bool adds_to_output = false);

// Some adjacent rows, and the one layer of a stack that they meet.
struct RowGroup {
  int64_t layer, first_row, rows;
};

// The stack has the weights and biases of `layers` equal layers, one below another.
TORCHQ_EXPORT void add_grouped_projections(Schedule&, std::span<const RowGroup>, RowSource,
                                           const Projection& stack, int64_t layers, float* output);

TORCHQ_EXPORT int64_t outputs_of(std::span<const Projection>);

}  // namespace torchq::cpu
