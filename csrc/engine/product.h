// The one product under linear layers and convolutions. Its rows come from a matrix or from the
// windows of images, its weights are stored or packed, and its totals go through an epilogue.
#pragma once

#include "engine/value.h"
#include "kernels/cpu/matmul.h"

namespace torchq::cpu {

// Int8 weights, as one instruction set's panels. Each group of outputs has panels of its own.
struct PackedMatrix {
  const ProductKernels* kernels;
  PackedFor input;
  int64_t groups, outputs, channels, taps;  // each group has these outputs and channels
  uint8_t* panels = nullptr;
  int32_t* sums = nullptr;

  int64_t columns() const { return channels * taps; }
  int64_t panels_in_group() const { return ceil_div(outputs, kernels->panel_outputs); }
  int64_t sum_count() const { return groups * round_up(outputs, kernels->vector_outputs); }
  int64_t panel_bytes() const { return sum_count() * round_up(columns(), 4); }
};

// A product costs about an eighth of quantizing an element.
inline int64_t work_of(int64_t rows, int64_t outputs, int64_t columns) {
  return outputs * columns / 8 * lesser<int64_t>(rows, 1024);
}

// The rows must start at the top of a block.
WeightMatrix some_rows(WeightMatrix, int64_t first, int64_t count);

// Whether the codes are int8 with nothing but a scale for each row, which is the epilogue's gain.
TORCHQ_EXPORT bool can_pack(const WeightMatrix& weights);
// Whether stored weights can take codes as their input. Each row needs parameters of its own.
TORCHQ_EXPORT bool can_multiply_codes(const WeightMatrix& weights);

TORCHQ_EXPORT void add_packing(Schedule&, const uint8_t* codes, const PackedMatrix& packed);
// Gives back the codes that were packed.
TORCHQ_EXPORT void unpack(const PackedMatrix& packed, uint8_t* codes);

// x is codes, or blocks if the window is a single pixel.
TORCHQ_EXPORT void add_product(Schedule&, const Value& x, const Window&,
                               const PackedMatrix& weights, const Finishing&, const Value& output);
// x is codes, or if the window is a single pixel, blocks or floats.
TORCHQ_EXPORT void add_product(Schedule&, const Value& x, const Window&,
                               const WeightMatrix& weights, int64_t groups, const Finishing&,
                               const Value& output);
// A matrix of any dtype. An epilogue takes the place of the arguments' bias and output.
TORCHQ_EXPORT void add_product(Schedule&, const LinearArgs&, const std::optional<Epilogue>& = {});

}  // namespace torchq::cpu
