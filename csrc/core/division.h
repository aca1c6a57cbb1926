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

// For codes of at most 8 bits, x * reciprocal + x * residual rounds to the same integer as the true
// quotient does, in one operation fewer.
//
// Before its last rounding the sum is within 2^-46 of x / scale, relatively. That changes a code
// only if a rounding boundary next to a half-integer lies in between. As 25 bits, such a boundary M
// is 1 or -1 modulo 2^16, and for significands X and S the gap is (2^k X - M S) / (M S). So S must
// be within 8 of a multiple of 2^16, and not on it. Those scales get a residual of NaN.
template <class U, class V, class Fma>
TORCHQ_INLINE V reciprocal_residual(V scale, V reciprocal, Fma fma) {
  const U low_bits = bit_cast<U>(scale) & 0xffff;
  const auto risky = (((low_bits + 16) & 0xffff) <= 32) & (low_bits != 0);
  return risky ? bit_cast<V>(U{} + 0x7fc00000) : fma(-reciprocal, scale, V{} + 1) / scale;
}

template <class V, class Fma>
TORCHQ_INLINE V divide_for_bytes(V x, V reciprocal, V residual, Fma fma) {
  return fma(x, reciprocal, x * residual);
}

}  // namespace torchq
