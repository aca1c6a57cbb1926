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

}  // namespace torchq
