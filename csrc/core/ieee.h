// The bits of V, which is float, double or a vector of floats.
#pragma once

#include <type_traits>

#include "core/portability.h"

namespace torchq {

template <class V>
struct Ieee {
  static constexpr bool kDouble = std::is_same_v<V, double>;
  using Scalar = std::conditional_t<kDouble, double, float>;
  using Int = std::conditional_t<kDouble, int64_t, int32_t>;
  using Bits = std::conditional_t<std::is_same_v<V, Scalar>, Int, decltype(V{} < V{})>;

  static constexpr int kSize = kDouble ? 64 : 32, kMantissa = kDouble ? 52 : 23;
  static constexpr Int kBias = kDouble ? 1023 : 127, kExponent = (2 * kBias + 1) << kMantissa;
  static constexpr Int kMagnitude = kExponent | ((Int{1} << kMantissa) - 1);
};

template <class V>
using BitsOf = typename Ieee<V>::Bits;

template <class V>
TORCHQ_INLINE BitsOf<V> bits_of(V value) {
  return bit_cast<BitsOf<V>>(value);
}

template <class V>
TORCHQ_INLINE V magnitude_of(V value) {
  return bit_cast<V>(bits_of(value) & Ieee<V>::kMagnitude);
}

// For a magnitude whose sign bit is clear.
template <class V>
TORCHQ_INLINE V with_sign_of(V source, V magnitude) {
  return bit_cast<V>(bits_of(magnitude) | (bits_of(source) & ~Ieee<V>::kMagnitude));
}

}  // namespace torchq
