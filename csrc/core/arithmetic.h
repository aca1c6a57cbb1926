// The quantization formulas. They give the same bits everywhere, provided that the compiler neither
// reorders them nor fuses a multiplication with an addition.
//
// A value's *steps* are its code less the zero point. V is float, double or a vector of floats.
// Floats hold the steps of up to 16 bits exactly; int32 needs doubles.
#pragma once

#include <cfloat>
#include <type_traits>

#include "core/qtype.h"

namespace torchq {

enum class Op : uint8_t { Quantize, Dequantize, FakeQuantize };

// Adding this changes no value, not even the sign of a zero.
constexpr float kNoOffset = -0.0f;

// Exact below 2^22 (2^51 for double), and never -0. Larger values stay beyond every range.
template <class V>
TORCHQ_INLINE V round_half_even(V value) {
  if constexpr (std::is_same_v<V, double>) {
    return (value + 0x1.8p52) - 0x1.8p52;
  } else {
    return (value + 0x1.8p23f) - 0x1.8p23f;
  }
}

// NaN passes through.
template <class V>
TORCHQ_INLINE V clamp(V value, V low, V high) {
  return lesser(greater(value, low), high);
}

// `ratio` is x / scale; `low` and `high` are qmin and qmax less the zero point.
template <class V>
TORCHQ_INLINE V steps_of(V ratio, V low, V high) {
  return clamp(round_half_even(ratio), low, high);
}

template <class V>
struct Gradients {
  V input, scale, zero_point;
};

// One element's share of each straight-through gradient. `operand` is (x - offset) / scale, or for
// dequantize the steps. With `for_offset`, the last share is the offset's and not the zero point's.
template <Op op, class V>
TORCHQ_INLINE Gradients<V> straight_through(V grad, V operand, V scale, V low, V high,
                                            bool for_offset) {
  if constexpr (op == Op::Dequantize) {
    return {grad * scale, grad * operand, for_offset ? grad : -(grad * scale)};
  } else {
    const V steps = steps_of(operand, low, high);
    const auto inside = steps == round_half_even(operand);
    if constexpr (op == Op::Quantize) {
      const V input = grad / scale, shift = for_offset ? -input : grad;
      return {inside ? input : V{}, inside ? -(input * operand) : V{}, inside ? shift : V{}};
    } else {
      const V shift = for_offset ? grad : -(grad * scale);
      return {inside ? grad : V{}, grad * (inside ? steps - operand : steps), inside ? V{} : shift};
    }
  }
}

template <class T>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float kLargest = FLT_MAX, kSmallest = 0x1p-149f, kBelowOne = 1 - 0x1p-24f;
};

template <>
struct Limits<double> {
  static constexpr double kLargest = DBL_MAX, kSmallest = 0x1p-1074, kBelowOne = 1 - 0x1p-53;
};

// `scale` is a block's `extent` over its levels. It becomes 1 for zeros, stays above zero, and
// becomes NaN if it is not finite, so that the whole block decodes to NaN.
template <class T>
TORCHQ_INLINE T usable_scale(T scale, T extent) {
  const T nan = static_cast<T>(bit_cast<float>(0x7fc00000u));
  const T positive = extent == 0 ? T{1} : greater(scale, T{Limits<T>::kSmallest});
  return scale <= Limits<T>::kLargest ? positive : nan;
}

// `top` is 2^(bits - 1) - 1.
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

TORCHQ_INLINE int64_t symmetric_zero_point(const QType& qtype) {
  return qtype.qmin() + qtype.half_levels();
}

}  // namespace torchq
