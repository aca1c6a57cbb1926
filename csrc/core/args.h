// What a device's kernels are given, once the ops have checked their arguments and made them dense.
#pragma once

#include "core/scales.h"

namespace torchq {

// One of a call's parameters. It is absent, or has a value for each block, or one value for all.
struct Parameter {
  // `values` is in the layout's order.
  static TORCHQ_INLINE Parameter per_block(Array values) { return {values, 0, true}; }
  static TORCHQ_INLINE Parameter number(double value) { return {{}, value, true}; }
  // For one value that lies in a GPU's memory, where the host can't read it without waiting.
  static TORCHQ_INLINE Parameter one_element(Array value) { return {value, 0, true, true}; }

  TORCHQ_INLINE bool may_be_nonzero() const { return array.data || shared != 0; }

  Array array;
  double shared = 0;  // serves every block if `array` is null
  bool is_given = false;
  bool has_one_element = false;
};

// A code stands for (level - zero_point) * scale * tensor_scale + offset. A call gives the scale
// and at most one of the other three. Those that are absent share a value that changes nothing.
struct Parameters {
  QType qtype;
  bool float64;                     // the precision of the arithmetic
  Parameter scale;                  // a block format's scales are bytes
  Parameter zero_point{};           // for integer types
  Parameter offset{{}, kNoOffset};  // for integer types
  Parameter tensor_scale{{}, 1};    // for block formats, k-quants and rotated types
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
// `grad_shift` is the offset's gradient if the call has an offset, and otherwise the zero point's.
struct BackwardArgs {
  Op op;
  Parameters parameters;
  Array input, grad;
  Array grad_input, grad_scale, grad_shift;
};

struct PackArgs {
  bool unpacks;
  QType qtype;
  Packing packing;
  uint8_t *packed, *codes;
};

}  // namespace torchq
