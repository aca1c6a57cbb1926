// What a device's kernels are given, once the ops have checked their arguments and made them dense.
#pragma once

#include "core/arithmetic.h"

namespace torchq {

// A scale and a zero point for each block, in the layout's order.
struct Parameters {
  QType qtype;
  bool float64;  // the precision of the arithmetic
  Array scale;
  Array zero_point;  // null: `shared_zero_point` serves every block
  double shared_zero_point = 0;
  // Only for devices other than the CPU:
  double shared_scale = 0;      // serves if `scale` is null
  bool one_zero_point = false;  // `zero_point` has one element, for every block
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
};

// Outputs that are null are skipped. The parameters' gradients have the arithmetic's precision.
struct BackwardArgs {
  Op op;
  Parameters parameters;
  Array input, grad;
  Array grad_input, grad_scale, grad_zero_point;
};

struct UnpackArgs {
  QType qtype;
  Packing packing;
  const uint8_t* packed;
  uint8_t* codes;
};

}  // namespace torchq
