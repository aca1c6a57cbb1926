// Combines a vector's lanes.
#pragma once

#include "kernels/cpu/simd/shuffles.h"

namespace torchq::cpu::TORCHQ_ISA {

template <int distance>
constexpr int partner_lane(int lane) {
  return lane ^ distance;
}

// Gives every lane the combination of them all.
template <int distance = kWidth / 2, class V, class Combine>
TORCHQ_INLINE V across_lanes(V value, Combine combine) {
  value = combine(value, V(shuffled<partner_lane<distance>>(I(value), I(value))));
  if constexpr (distance > 1) return across_lanes<distance / 2>(value, combine);
  return value;
}

// Lane i of the result combines the lanes of v[i], for kWidth vectors.
template <int count = kWidth, class V, class Combine>
TORCHQ_INLINE V across_each(const V* v, Combine combine) {
  if constexpr (count == 1) {
    return v[0];
  } else {
    const I a = I(across_each<count / 2>(v, combine));
    const I b = I(across_each<count / 2>(v + count / 2, combine));
    return combine(V(evens(a, b)), V(odds(a, b)));
  }
}

struct Add {
  template <class V>
  TORCHQ_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Greater {
  template <class V>
  TORCHQ_INLINE V operator()(V a, V b) const {
    return b > a ? b : a;
  }
};

TORCHQ_INLINE bool has_nan(F value) {
  const float sum = across_lanes(value, Add{})[0];
  return sum != sum;
}

}  // namespace torchq::cpu::TORCHQ_ISA
