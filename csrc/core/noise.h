// Stochastic rounding. An element's noise depends on the seed and its place in memory alone.
#pragma once

#include "core/portability.h"

namespace torchq {

// Each bit of the input flips about half of the result's. The constants are MurmurHash3's.
template <class U>
TORCHQ_INLINE U scramble(U bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// One of 2^23 evenly spaced numbers between 0 and 1, for the element `lane` places after `first`.
// F and U are float and uint32_t, or vectors of those.
template <class F = float, class U = uint32_t>
TORCHQ_INLINE F noise_at(uint64_t seed, uint64_t first, U lane = {}) {
  const U low = lane + static_cast<uint32_t>(first);
  const U high = (low < lane ? U{} + 1u : U{}) + static_cast<uint32_t>(first >> 32);
  const U bits = scramble(scramble(low ^ static_cast<uint32_t>(seed)) ^
                          (high + static_cast<uint32_t>(seed >> 32)));
  return bit_cast<F>((bits >> 9) | 0x3f800000u) - (1 - 0x1p-24f);
}

// Gives `nearest`, or the grid point `spacing` from it on the other side of `value`, so that the
// mean is `value`.
template <class V>
TORCHQ_INLINE V either_neighbour(V value, V nearest, V spacing, V noise) {
  const V threshold = noise * spacing;
  return nearest + (value - nearest > threshold ? spacing : V{}) -
         (nearest - value > threshold ? spacing : V{});
}

}  // namespace torchq
