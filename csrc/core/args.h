// What a device's kernels are given, once the ops have checked their arguments and made them dense.
#pragma once

#include "core/scales.h"

namespace torchq {

// A scale and a zero point for each block, in the layout's order. Only integer types have zero
// points. A block format's scales are bytes, and its tensor scale takes the zero point's place.
struct Parameters {
  QType qtype;
  bool float64;      // the precision of the arithmetic
  Array scale;       // null: `shared_scale` serves every block
  Array zero_point;  // null: `shared_zero_point` does
  double shared_scale = 0, shared_zero_point = 0;
  bool offsets = false;  // the zero points are real-valued offsets
  // An array of one element that serves every block. Only for devices other than the CPU.
  bool one_scale = false, one_zero_point = false;
};

// A tensor of `codes` packed in rows of `columns`. Both are 0 if each code has its own element.
struct Packing {
  int64_t codes = 0;
  int64_t columns = 0;
};

struct MapArgs {
  Op op;
  Parameters parameters;
  Array input, output;
  Packing packing;
  Parameters source{};            // decodes the input first, when integer codes are quantized
  const int64_t* seed = nullptr;  // in the device's memory; null to round to nearest

  TORCHQ_INLINE bool requantizes() const { return op == Op::Quantize && !is_floating(input.dtype); }
};

// Outputs that are null are skipped. The parameters' gradients have the arithmetic's precision.
struct BackwardArgs {
  Op op;
  Parameters parameters;
  Array input, grad;
  Array grad_input, grad_scale, grad_zero_point;
};

struct PackArgs {
  bool unpacks;
  QType qtype;
  Packing packing;
  uint8_t *packed, *codes;
};

}  // namespace torchq
