// Four lanes in the compiler's generic vectors, for any CPU.
#pragma once

#define TORCHQ_PORTABLE
#define TORCHQ_ISA portable
#define TORCHQ_VECTOR_BYTES 16
#include "kernels/cpu/simd/types.h"

namespace torchq::cpu::portable {

template <class T>
TORCHQ_INLINE I load_raw(const T* from, Whole) {
  I value{};
  if constexpr (sizeof(T) == 4) {
    memcpy(&value, from, sizeof(value));
    return value;
  } else {
    // Doubling each element until it fills a lane leaves one shift to extend it.
    std::conditional_t<sizeof(T) == 1, uint32_t, uint64_t> raw;
    memcpy(&raw, from, sizeof(raw));
    if constexpr (sizeof(T) == 1) {
      value = I(TORCHQ_SHUFFLE(Bytes, Bytes(U{raw}), Bytes{}, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6,
                               6, 7, 7));
    } else {
      value = I(Groups{raw});
    }
    value = I(TORCHQ_SHUFFLE(Words, Words(value), Words{}, 0, 0, 1, 1, 2, 2, 3, 3));
    constexpr int kSpare = 32 - 8 * sizeof(T);
    return std::is_signed_v<T> ? value >> kSpare : I(U(value) >> kSpare);
  }
}

TORCHQ_INLINE I join_bytes(I a, I b) {
  return I(TORCHQ_SHUFFLE(Bytes, Bytes(a), Bytes(b), 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24,
                          26, 28, 30));
}

TORCHQ_INLINE I low_bytes(I a, I b, I c, I d) {
  return join_bytes(join_bytes(a, b), join_bytes(c, d));
}

template <class T>
TORCHQ_INLINE void store_raw(T* to, I value, Whole) {
  if constexpr (sizeof(T) == 1) {
    value = low_bytes(value, value, value, value);
  } else if constexpr (sizeof(T) == 2) {
    value = I(TORCHQ_SHUFFLE(Words, Words(value), Words(value), 0, 2, 4, 6, 8, 10, 12, 14));
  }
  memcpy(to, &value, kWidth * sizeof(T));
}

}  // namespace torchq::cpu::portable

#include "kernels/cpu/simd/emulated_tails.h"

namespace torchq::cpu::portable {

template <class Count>
TORCHQ_INLINE F load_float16(const uint16_t* from, Count count) {
  return from_float16<F>(U(load_raw(from, count)));
}

template <class Count>
TORCHQ_INLINE void store_float16(uint16_t* to, F value, Count count) {
  store_raw(to, I(to_float16<U>(value)), count);
}

// The sum's last place is 1, so its low bits are the rounded value in two's complement.
TORCHQ_INLINE I nearest_int(F value) { return I(value + 0x1.8p23f) & (value == value); }

TORCHQ_INLINE F bound(F value, F low, F high) { return lesser(greater(value, low), high); }

TORCHQ_INLINE F square_root(F value) {
  for (int i = 0; i < kWidth; ++i) value[i] = __builtin_sqrtf(value[i]);
  return value;
}

TORCHQ_INLINE F look_up(const float* sixteen, I index) {
  return F{sixteen[index[0]], sixteen[index[1]], sixteen[index[2]], sixteen[index[3]]};
}

TORCHQ_INLINE I evens(I a, I b) { return TORCHQ_SHUFFLE(I, a, b, 0, 2, 4, 6); }
TORCHQ_INLINE I odds(I a, I b) { return TORCHQ_SHUFFLE(I, a, b, 1, 3, 5, 7); }

}  // namespace torchq::cpu::portable
