// AVX-512 F, BW, DQ and VL.
#pragma once

#define TORCHQ_ISA avx512
#define TORCHQ_VECTOR_BYTES 64
#include "kernels/cpu/simd/types.h"

namespace torchq::cpu::avx512 {

TORCHQ_INLINE __mmask16 lanes(int count) { return static_cast<__mmask16>((1u << count) - 1); }
TORCHQ_INLINE __mmask16 lanes(Whole) { return 0xffff; }

template <class T>
TORCHQ_INLINE I widen(__m128i bytes) {
  return I(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

template <class T>
TORCHQ_INLINE I widen(__m256i words) {
  return I(std::is_signed_v<T> ? _mm512_cvtepi16_epi32(words) : _mm512_cvtepu16_epi32(words));
}

template <class T>
TORCHQ_INLINE I load_raw(const T* from, Whole) {
  if constexpr (sizeof(T) == 1) {
    return widen<T>(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  } else if constexpr (sizeof(T) == 2) {
    return widen<T>(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  } else {
    return I(_mm512_loadu_si512(from));
  }
}

template <class T>
TORCHQ_INLINE I load_raw(const T* from, int count) {
  if constexpr (sizeof(T) == 1) {
    return widen<T>(_mm_maskz_loadu_epi8(lanes(count), from));
  } else if constexpr (sizeof(T) == 2) {
    return widen<T>(_mm256_maskz_loadu_epi16(lanes(count), from));
  } else {
    return I(_mm512_maskz_loadu_epi32(lanes(count), from));
  }
}

template <class T>
TORCHQ_INLINE void store_raw(T* to, I value, Whole) {
  if constexpr (sizeof(T) == 1) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(value)));
  } else if constexpr (sizeof(T) == 2) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(value)));
  } else {
    _mm512_storeu_si512(to, __m512i(value));
  }
}

template <class T>
TORCHQ_INLINE void store_raw(T* to, I value, int count) {
  if constexpr (sizeof(T) == 1) {
    _mm512_mask_cvtepi32_storeu_epi8(to, lanes(count), __m512i(value));
  } else if constexpr (sizeof(T) == 2) {
    _mm512_mask_cvtepi32_storeu_epi16(to, lanes(count), __m512i(value));
  } else {
    _mm512_mask_storeu_epi32(to, lanes(count), __m512i(value));
  }
}

TORCHQ_INLINE I low_bytes(I a, I b, I c, I d) {
  const __m512i pick = _mm512_set1_epi32(0x0c080400);
  __m512i bytes = _mm512_shuffle_epi8(__m512i(a), pick);
  bytes = _mm512_mask_shuffle_epi8(bytes, 0x00f000f000f000f0, __m512i(b), pick);
  bytes = _mm512_mask_shuffle_epi8(bytes, 0x0f000f000f000f00, __m512i(c), pick);
  bytes = _mm512_mask_shuffle_epi8(bytes, 0xf000f000f000f000, __m512i(d), pick);
  const I order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return I(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

TORCHQ_INLINE I join_bytes(I a, I b) {
  const Groups order = {0, 2, 4, 6, 1, 3, 5, 7};
  return I(_mm512_permutexvar_epi64(__m512i(order), _mm512_packus_epi16(__m512i(a), __m512i(b))));
}

template <class Count>
TORCHQ_INLINE F load_float16(const uint16_t* from, Count count) {
  return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(lanes(count), from));
}

template <class Count>
TORCHQ_INLINE void store_float16(uint16_t* to, F value, Count count) {
  const __m256i halves = _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  _mm256_mask_storeu_epi16(to, lanes(count), halves);
}

TORCHQ_INLINE I nearest_int(F value) { return I(_mm512_cvtps_epi32(value)); }

TORCHQ_INLINE F bound(F value, F low, F high) {
  return _mm512_min_ps(high, _mm512_max_ps(low, value));
}

TORCHQ_INLINE F square_root(F value) { return _mm512_sqrt_ps(value); }

TORCHQ_INLINE F look_up(const float* sixteen, I index) {
  return _mm512_permutexvar_ps(__m512i(index), _mm512_loadu_ps(sixteen));
}

TORCHQ_INLINE I evens(I a, I b) {
  const I order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return I(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
}

TORCHQ_INLINE I odds(I a, I b) {
  const I order = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return I(_mm512_permutex2var_epi32(__m512i(a), __m512i(order), __m512i(b)));
}

#define TORCHQ_X86
TORCHQ_INLINE F fused_multiply_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

TORCHQ_INLINE I truncated_int(F value) { return I(_mm512_cvttps_epi32(value)); }

TORCHQ_INLINE Words saturated_words(I a, I b) {
  return Words(_mm512_packs_epi32(__m512i(a), __m512i(b)));
}

TORCHQ_INLINE Bytes saturated_bytes(Words a, Words b) {
  const __m512i bytes = _mm512_packus_epi16(__m512i(a), __m512i(b));
  const I order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bytes(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

TORCHQ_INLINE Words add_saturated(Words a, Words b) {
  return Words(_mm512_adds_epi16(__m512i(a), __m512i(b)));
}

TORCHQ_INLINE bool any(Words condition) { return _mm512_movepi8_mask(__m512i(condition)) != 0; }

}  // namespace torchq::cpu::avx512
