// Conversions between float32 and the 16-bit floats, rounding to nearest even.
//
// They have no branches, so F and U may be float and uint32_t, or vectors of those. A 16-bit value
// sits in the low half of a U.
#pragma once

#include "core/portability.h"

namespace torchq {

template <class F, class U>
TORCHQ_INLINE F from_bfloat16(U bits) {
  return bit_cast<F>(bits << 16);
}

template <class U, class F>
TORCHQ_INLINE U to_bfloat16(F value) {
  const U bits = bit_cast<U>(value);
  const U rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return value == value ? rounded : U{} + 0x7fc0u;
}

template <class F, class U>
TORCHQ_INLINE F from_float16(U bits) {
  const U magnitude = (bits & 0x7fffu) << 13;
  const U normal = magnitude + (112u << 23);
  // Read with an implicit leading one, a subnormal is too large by exactly 2^-14.
  const U subnormal = bit_cast<U>(bit_cast<F>(normal + (1u << 23)) - 0x1p-14f);
  const U finite = magnitude < (1u << 23) ? subnormal : normal;
  const U any = magnitude >= (31u << 23) ? magnitude | 0x7f800000u : finite;
  return bit_cast<F>(any | ((bits & 0x8000u) << 16));
}

template <class U, class F>
TORCHQ_INLINE U to_float16(F value) {
  const U bits = bit_cast<U>(value);
  const U magnitude = bits & 0x7fffffffu;
  const U normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // The last place of 0.5 is 2^-24, the spacing of subnormals, so the addition does the rounding.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - (126u << 23);
  const U finite = magnitude < (113u << 23) ? subnormal : normal;
  const U overflow = magnitude > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
  return (magnitude >= (143u << 23) ? overflow : finite) | ((bits >> 16) & 0x8000u);
}

}  // namespace torchq
