// True division without the divider, which is several times slower than the memory it would wait
// on.
#pragma once

#include "core/portability.h"

namespace torchq {

// Between these scales, nothing below overflows, or underflows enough to change a code.
constexpr float kLeastOrdinaryScale = 0x1p-60f, kGreatestOrdinaryScale = 0x1p60f;

// The correctly rounded x / scale, given the correctly rounded 1 / scale: one Newton step on the
// product (Markstein's correction). tests/native/division_check.cpp tries every pair of
// significands whose quotient is near enough to a rounding boundary for this to fail.
template <class V, class Fma>
TORCHQ_INLINE V divide_by_reciprocal(V x, V scale, V reciprocal, Fma fma) {
  const V estimate = x * reciprocal;
  return fma(fma(-estimate, scale, x), reciprocal, estimate);
}

// What 1 / scale loses in rounding.
template <class V, class Fma>
TORCHQ_INLINE V reciprocal_residual(V scale, V reciprocal, Fma fma) {
  return fma(-reciprocal, scale, V{} + 1) / scale;
}

// One operation fewer. For a few operands the last bit is wrong, but the same check shows that none
// of those quotients is beside a half-integer below 256. So codes of up to 8 bits are exact.
template <class V, class Fma>
TORCHQ_INLINE V divide_for_bytes(V x, V reciprocal, V residual, Fma fma) {
  return fma(x, reciprocal, x * residual);
}

}  // namespace torchq
