// The exponential, and the activations that are built on it. Each is within a few parts in ten
// million of its argument's size.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Gives 0 below about -87, and stays finite above 88. NaN passes through.
TORCHQ_INLINE F exponential(F x) {
  x = bound(x, splat(-88.0f), splat(88.0f));
  // x = n ln 2 + r. The sum's last place is 1, so its low bits are n's biased exponent.
  const F shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f + 127));
  const F n = shifted - (0x1.8p23f + 127);
  const F r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  F series = splat(1.0f / 720);
  series = multiply_add(series, r, splat(1.0f / 120));
  series = multiply_add(series, r, splat(1.0f / 24));
  series = multiply_add(series, r, splat(1.0f / 6));
  series = multiply_add(series, r, splat(0.5f));
  series = multiply_add(series, r, splat(1.0f));
  return multiply_add(series, r, splat(1.0f)) * F(U(shifted) << 23);
}

// Gives 0 and infinity where those are the nearest floats, or nearly.
TORCHQ_INLINE F unbounded_exponential(F x) {
  const F half = exponential(x * 0.5f);
  return x < -87 ? F{} : x > 80 ? half * half : exponential(x);
}

TORCHQ_INLINE F magnitude_of(F x) { return F(U(x) & 0x7fffffff); }

// log(1 + x) = 2 atanh(x / (2 + x)), for x from -0.3 to 1.
TORCHQ_INLINE F log_one_plus(F x) {
  const F t = x / (2 + x), square = t * t;
  F series = splat(2.0f / 13);
  for (const float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})
    series = multiply_add(series, square, splat(term));
  return series * t;
}

TORCHQ_INLINE F logarithm(F x) {
  const F normal = x < __FLT_MIN__ ? x * 0x1p24f : x;
  // x = m 2ⁿ, with m within a factor of √2 of 1.
  const I n = I(U(normal) - 0x3f3504f3) >> 23;
  const F exponent = __builtin_convertvector(n, F) - (x < __FLT_MIN__ ? splat(24.0f) : F{});
  const F finite =
      multiply_add(exponent, splat(0.693147181f), log_one_plus(F(U(normal) - (U(n) << 23)) - 1));
  const F infinity = splat(__builtin_inff());
  return x > 0 ? (x == infinity ? x : finite) : x == 0 ? -infinity : splat(__builtin_nanf(""));
}

TORCHQ_INLINE F softplus(F x) {
  return (x > 0 ? x : F{}) + log_one_plus(exponential(-magnitude_of(x)));
}

TORCHQ_INLINE F sigmoid(F x) { return 1 / (1 + exponential(-x)); }

// Near zero the quotient would lose its precision, so a series takes over.
TORCHQ_INLINE F hyperbolic_tangent(F x) {
  const F square = x * x, far = 1 - 2 / (1 + exponential(x + x));
  const F series = multiply_add(square, splat(2.0f / 15), splat(-1.0f / 3));
  return square < 1.0f / 64 ? multiply_add(x * square, series, x) : far;
}

// One over the normal distribution's two tails, from formula 26.2.19 of Abramowitz and Stegun.
TORCHQ_INLINE F inverse_tails(F size) {
  F base = splat(0.0000053830f);
  base = multiply_add(base, size, splat(0.0000488906f));
  base = multiply_add(base, size, splat(0.0000380036f));
  base = multiply_add(base, size, splat(0.0032776263f));
  base = multiply_add(base, size, splat(0.0211410061f));
  base = multiply_add(base, size, splat(0.0498673470f));
  base = multiply_add(base, size, splat(1.0f));
  // A large power overflows to infinity, which gives the right tail of 0. A small one would
  // underflow, which is slow.
  base *= base, base *= base, base *= base, base *= base;
  return base;
}

TORCHQ_INLINE F gelu(F x) {
  // The tails end long before this bound, which keeps an infinite x from giving NaN.
  const F size = bound(magnitude_of(x), F{}, splat(64.0f));
  return multiply_add(size / inverse_tails(size), splat(-0.5f), x > 0 ? x : F{});
}

// The exponential stays finite, so beyond its range a large x would be left over.
TORCHQ_INLINE F times_sigmoid(F x, F minus_argument) {
  return (minus_argument > 88 ? F{} : x) / (1 + exponential(minus_argument));
}

TORCHQ_INLINE F error_function(F x) {
  const F size = 1 - 1 / inverse_tails(magnitude_of(x) * 1.41421356f);
  return x < 0 ? -size : size;
}

template <Activation activation>
TORCHQ_INLINE F activate(F x) {
  if constexpr (activation == Activation::Gelu) {
    return gelu(x);
  } else if constexpr (activation == Activation::GeluTanh) {
    return times_sigmoid(x, x * multiply_add(x * x, splat(-0.0713548163f), splat(-1.59576912f)));
  } else if constexpr (activation == Activation::Silu) {
    return times_sigmoid(x, -x);
  } else {
    return x * bound(multiply_add(x, splat(1.0f / 6), splat(0.5f)), F{}, splat(1.0f));
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
