// NEON, which every aarch64 CPU has.
#pragma once

#define TORCHQ_ISA neon
#define TORCHQ_VECTOR_BYTES 16
#include "kernels/cpu/simd/types.h"

namespace torchq::cpu::neon {

template <class T>
TORCHQ_INLINE I load_raw(const T* from, Whole) {
  if constexpr (sizeof(T) == 4) {
    return I(vld1q_u8(reinterpret_cast<const uint8_t*>(from)));
  } else if constexpr (sizeof(T) == 2) {
    const uint16x4_t words = uint16x4_t(vld1_u8(reinterpret_cast<const uint8_t*>(from)));
    return std::is_signed_v<T> ? I(vmovl_s16(int16x4_t(words))) : I(vmovl_u16(words));
  } else {
    uint32_t raw;
    memcpy(&raw, from, sizeof(raw));
    const uint8x8_t bytes = uint8x8_t(vdup_n_u32(raw));
    return std::is_signed_v<T> ? I(vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(bytes)))))
                               : I(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
  }
}

template <class T>
TORCHQ_INLINE void store_raw(T* to, I value, Whole) {
  if constexpr (sizeof(T) == 4) {
    memcpy(to, &value, sizeof(value));
  } else if constexpr (sizeof(T) == 2) {
    const int16x4_t words = vmovn_s32(value);
    memcpy(to, &words, sizeof(words));
  } else {
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(value), int16x4_t{}));
    memcpy(to, &bytes, kWidth);
  }
}

}  // namespace torchq::cpu::neon

#include "kernels/cpu/simd/emulated_tails.h"

namespace torchq::cpu::neon {

TORCHQ_INLINE I join_bytes(I a, I b) { return I(vuzp1q_u8(uint8x16_t(a), uint8x16_t(b))); }

TORCHQ_INLINE I low_bytes(I a, I b, I c, I d) {
  return join_bytes(join_bytes(a, b), join_bytes(c, d));
}

TORCHQ_INLINE F load_float16(const uint16_t* from, Whole) {
  return vcvt_f32_f16(float16x4_t(vld1_u16(from)));
}

TORCHQ_INLINE F load_float16(const uint16_t* from, int count) {
  return vcvt_f32_f16(float16x4_t(vmovn_s32(load_raw(from, count))));
}

template <class Count>
TORCHQ_INLINE void store_float16(uint16_t* to, F value, Count count) {
  const uint16x4_t halves = uint16x4_t(vcvt_f16_f32(value));
  if constexpr (std::is_same_v<Count, Whole>) {
    vst1_u16(to, halves);
  } else {
    copy_short<uint16_t>(to, &halves, count);
  }
}

TORCHQ_INLINE I nearest_int(F value) { return vcvtnq_s32_f32(value); }

// Not FMAX and FMIN, which order the two zeros.
TORCHQ_INLINE F bound(F value, F low, F high) { return lesser(greater(value, low), high); }

TORCHQ_INLINE F square_root(F value) { return vsqrtq_f32(value); }

TORCHQ_INLINE F look_up(const float* sixteen, I index) {
  const U bytes = U(index) * 0x04040404 + 0x03020100;
  return F(vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(sixteen)), uint8x16_t(bytes)));
}

TORCHQ_INLINE I evens(I a, I b) { return vuzp1q_s32(a, b); }
TORCHQ_INLINE I odds(I a, I b) { return vuzp2q_s32(a, b); }

}  // namespace torchq::cpu::neon
