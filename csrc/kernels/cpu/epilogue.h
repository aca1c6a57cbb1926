// What becomes of a product's totals on their way to memory.
#pragma once

#include "core/dtype.h"

namespace torchq::cpu {

// A uint8 code stands for (code - zero_point) * scale. Codes can't hold NaN, so an image or row
// that had one gets NaN as its scale.
struct Affine {
  float scale = 1;
  int32_t zero_point = 0;
};

// The bits of the greatest and the least of some floats, each at least as far out as zero. A NaN
// is further out than any number.
struct Extremes {
  int32_t greatest = 0;
  uint32_t least = 0;
};

enum class Activation : uint8_t { None, Gelu, GeluTanh, Silu, Hardswish };

// output = activation(clamp((total + shift * weight_sum) * factor * gain + bias + residual))
//
// Each array starts at the first row and output of the job that it is given to. Those that are null
// are left out. The output is float32 or uint8 codes, and the residual float32 or bfloat16.
struct Epilogue {
  const float *weight_sums = nullptr, *gain = nullptr, *bias = nullptr;  // for each output
  float shift = 0, factor = 1;
  Array residual, output;
  float residual_scale = 1;
  Affine output_affine;
  // Codes may have this beside them, with the steps from their zero point before any were clipped.
  BFloat16* wide = nullptr;
  // With these, the output is int8 with a block for each panel, as a BlockJob writes it. The sums
  // are each block's share of its row's.
  float *block_scales = nullptr, *block_sums = nullptr;
  float low = -__builtin_inff(), high = __builtin_inff();
  Activation activation = Activation::None;
  // A column stride other than 1 gives each output a plane of its own, in which rows are adjacent.
  // The residual always has the row stride, and adjacent columns.
  int64_t row_stride = 0, column_stride = 1;
  float* spoiled_scale = nullptr;  // becomes NaN if codes had to be written for a NaN
  Extremes* extremes = nullptr;    // is widened to hold floating outputs; threads may share it
};

}  // namespace torchq::cpu
