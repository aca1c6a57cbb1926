// Proves core/division.h by exhaustion.
//
// Before their last rounding, both forms are within 2^-46 of the quotient of significands X / S. So
// they can round wrongly only if 2^k X - M S is at most 8 in size, for a rounding boundary M: an
// odd number of 25 bits. This solves for every such X, with twice the margin.
#include <cmath>

#include "check.h"
#include "core/division.h"

using namespace torchq;

constexpr int kMargin = 16;

uint32_t inverse_of(uint32_t odd) {
  uint32_t inverse = odd;
  for (int step = 0; step < 4; ++step) inverse *= 2 - odd * inverse;
  return inverse;
}

int main() {
  const auto fma = [](float a, float b, float c) { return std::fma(a, b, c); };
  int64_t tried = 0, misses = 0;
  for (int64_t s = 1 << 23; s < 1 << 24; ++s) {
    const float scale = s, reciprocal = 1 / scale;
    const float residual = reciprocal_residual(scale, reciprocal, fma);
    const int twos = __builtin_ctzll(s);
    if (1 << twos > kMargin) continue;
    const uint32_t inverse = inverse_of(s >> twos), period = 1 << (24 - twos);
    // M is odd, so the gap has as many factors of two as S.
    for (int odd = -(kMargin >> twos) | 1; odd <= kMargin >> twos; odd += 2) {
      for (int64_t m = (1 << 24) + (-odd * inverse & (period - 1)); m < 1 << 25; m += period) {
        const int64_t exact = m * s + odd * (1 << twos);
        const float x = exact;
        if (static_cast<int64_t>(x) != exact) continue;
        ++tried;
        CHECK(divide_by_reciprocal(x, scale, reciprocal, fma) == x / scale);
        if (divide_for_bytes(x, reciprocal, residual, fma) == x / scale) continue;
        ++misses;
        // A half-integer below 256 has 9 bits, so the boundaries beside it have this form.
        CHECK(m % 65536 != 1 && m % 65536 != 65535);
      }
    }
  }
  printf("%ld pairs, %ld misses\n", tried, misses);
  // Finding the misses shows that these are the hard cases.
  CHECK(tried > 50'000'000 && misses > 100'000);
}
