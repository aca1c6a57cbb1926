// How parameters are chosen from a block's range, and what one-byte scales stand for.
#pragma once

#include "core/arithmetic.h"
#include "core/dtype.h"

namespace torchq {

template <class T>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float kLargest = __FLT_MAX__, kSmallest = 0x1p-149f, kBelowOne = 1 - 0x1p-24f;
};

template <>
struct Limits<double> {
  static constexpr double kLargest = __DBL_MAX__, kSmallest = 0x1p-1074, kBelowOne = 1 - 0x1p-53;
};

// `scale` is a block's `extent` over its levels. It becomes 1 for zeros, stays above zero, and
// becomes NaN if it is not finite, so that the whole block decodes to NaN.
template <class T>
TORCHQ_INLINE T usable_scale(T scale, T extent) {
  const T nan = static_cast<T>(bit_cast<float>(0x7fc00000u));
  const T positive = extent == 0 ? T{1} : greater(scale, T{Limits<T>::kSmallest});
  return scale <= Limits<T>::kLargest ? positive : nan;
}

// The step or level that a block's greatest magnitude becomes.
template <class T>
TORCHQ_INLINE T symmetric_top(const QType& qtype) {
  return qtype.is_integer() ? static_cast<T>(qtype.half_levels() - 1) : qtype.largest;
}

template <class T>
TORCHQ_INLINE T symmetric_scale(T magnitude, T top) {
  const T scale = magnitude / top;
  // A quotient that was rounded up can make the top code decode to infinity.
  const bool overflows = scale * top > Limits<T>::kLargest;
  return usable_scale(scale * (overflows ? T{Limits<T>::kBelowOne} : T{1}), magnitude);
}

// For low <= 0 <= high. `levels` is qmax - qmin.
template <class T>
TORCHQ_INLINE T asymmetric_scale(T low, T high, T levels) {
  const T extent = high - low;
  const T shrink = extent > Limits<T>::kLargest ? T{0.5} : T{1};
  return usable_scale((high * shrink - low * shrink) / (levels * shrink), extent);
}

// V holds the codes exactly. A block that has no scale gets 0, which is a code of every type.
template <class V, class T>
TORCHQ_INLINE V asymmetric_zero_point(T low, T scale, V qmin, V qmax) {
  const V zero_point = steps_of(static_cast<V>(static_cast<T>(qmin) - low / scale), qmin, qmax);
  return scale == scale ? zero_point : V{};
}

template <class T>
TORCHQ_INLINE T largest_finite(Dtype dtype) {
  if (dtype == Dtype::F16) return 65504;
  return dtype == Dtype::BF16 ? T{0x1.fep127} : Limits<T>::kLargest;
}

// Rounding the zero point can move a grid half a step beyond the data. This lowers the scale if an
// end of the grid would then exceed `largest`, and so decode to infinity. Zeros keep their scale
// of 1.
template <class V, class T>
TORCHQ_INLINE T finite_scale(T extent, T scale, V zero_point, V qmin, V qmax, T largest) {
  const T steps = static_cast<T>(greater(zero_point - qmin, qmax - zero_point));
  return extent != 0 && scale * steps > largest ? symmetric_scale(largest, steps) : scale;
}

TORCHQ_INLINE int64_t symmetric_zero_point(const QType& qtype) {
  return qtype.is_integer() ? qtype.qmin() + qtype.half_levels() : 0;
}

// From here up, a block's multiplier is finite.
template <class T>
constexpr T kLeastTensorScale = std::is_same_v<T, float> ? 0x1p-117 : 0x1p-1013;

// `magnitude` is the greatest finite one.
template <class T>
TORCHQ_INLINE T tensor_scale_for(T magnitude, T largest_level) {
  const T scale = symmetric_scale(magnitude, largest_level * kE4M3.largest);
  return greater(scale, T{kLeastTensorScale<T>});
}

// The one-byte scales. Each byte is NaN for a block that isn't finite.
template <class T>
TORCHQ_INLINE int power_of_two_byte(T magnitude, T largest_level) {
  using E = Ieee<T>;
  const int exponent =
      (bits_of(magnitude_of(magnitude)) >> E::kMantissa) - (bits_of(largest_level) >> E::kMantissa);
  return magnitude <= Limits<T>::kLargest ? clamp(exponent + 127, 0, 254) : 255;
}

template <class T>
TORCHQ_INLINE int float8_byte(T magnitude, T largest_level, T tensor_scale) {
  constexpr Minifloat format = kE4M3;
  const int byte = format.code(greater(magnitude / largest_level / tensor_scale, T{0x1p-6}));
  return magnitude <= Limits<T>::kLargest ? byte : 0x7f;
}

// A block format encodes x * multiplier, and decodes to level * scale. For a power of two, that
// product is the true quotient.
template <class T>
struct BlockScale {
  TORCHQ_INLINE BlockScale(Scaling scaling, int byte, T tensor_scale) {
    constexpr Minifloat format = kE4M3;
    // Of the two ends, the lower is subnormal and the upper is NaN: both set this bit.
    const int32_t power = byte << 23 | (byte == 0 || byte == 255 ? 1 << 22 : 0);
    const T own = scaling == Scaling::Float8 ? format.value<float>(byte) : bit_cast<float>(power);
    scale = own * tensor_scale;
    multiplier = 1 / tensor_scale / own;
  }

  T scale, multiplier;
};

}  // namespace torchq
