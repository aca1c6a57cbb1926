// MXNet's quantization to 8 bits over a range, bit for bit wherever MXNet's result is defined.
#pragma once

#include "core/arithmetic.h"

namespace torchq {

struct Range {
  Range() = default;

  // Signed codes are symmetric about zero, and leave out -128.
  TORCHQ_INLINE Range(float given_min, float given_max, bool is_signed)
      : min(given_min), max(given_max), offset(given_min) {
    if (is_signed) {
      const float below = min < 0 ? -min : min + 0.0f, above = max < 0 ? -max : max + 0.0f;
      max = above == above ? greater(below, above) : above;
      min = -max;
      offset = kNoOffset;
    }
    qmin = is_signed ? -127 : 0;
    qmax = is_signed ? 127 : 255;
    const float extent = is_signed ? max : max - min;
    scale = extent / qmax;
    // An empty range saturates, and its one value gets code 0.
    multiplier = clamp(qmax / extent, -__FLT_MAX__, __FLT_MAX__);
    // MXNet adds one half in float64 for uint8. Adding the float below it truncates the same.
    half = is_signed ? 0.5f : 0.49999997f;
  }

  // The code is this, clamped and then truncated. U has F's lanes as uint32.
  template <class U, class F>
  TORCHQ_INLINE F position(F x) const {
    const F steps = (x - offset) * multiplier;
    return steps + bit_cast<F>((bit_cast<U>(steps) & 0x80000000u) | bit_cast<uint32_t>(half));
  }

  float min, max, offset, scale, multiplier, half, qmin, qmax;
};

// A number in a device's memory, or else `value`.
struct Number {
  Array array;
  float value;
};

// Codes are bytes or float32. Quantizing also writes the range that they stand for.
struct RangeArgs {
  Op op;
  bool is_signed;
  Number min, max;
  int64_t count;
  Array input, output;
  float *used_min, *used_max;
};

}  // namespace torchq
