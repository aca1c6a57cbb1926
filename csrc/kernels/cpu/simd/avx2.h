// AVX2, with FMA and F16C.
#pragma once

#define TORCHQ_ISA avx2
#define TORCHQ_VECTOR_BYTES 32
#include "kernels/cpu/simd/types.h"

namespace torchq::cpu::avx2 {

template <class T>
TORCHQ_INLINE I load_raw(const T* from, Whole) {
  const auto* address = reinterpret_cast<const __m128i*>(from);
  if constexpr (sizeof(T) == 1) {
    const __m128i bytes = _mm_loadl_epi64(address);
    return I(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else if constexpr (sizeof(T) == 2) {
    const __m128i words = _mm_loadu_si128(address);
    return I(std::is_signed_v<T> ? _mm256_cvtepi16_epi32(words) : _mm256_cvtepu16_epi32(words));
  } else {
    return I(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
}

TORCHQ_INLINE __m128i low_words(I value) {
  const __m256i pick = _mm256_set1_epi64x(0x0d0c090805040100);
  return _mm256_castsi256_si128(
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(value), pick), 0x08));
}

template <class T>
TORCHQ_INLINE void store_raw(T* to, I value, Whole) {
  if constexpr (sizeof(T) == 1) {
    const __m256i bytes = _mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400));
    const __m256i joined = _mm256_permutevar8x32_epi32(bytes, __m256i(I{0, 4}));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(joined));
  } else if constexpr (sizeof(T) == 2) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), low_words(value));
  } else {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
  }
}

}  // namespace torchq::cpu::avx2

#include "kernels/cpu/simd/emulated_tails.h"

namespace torchq::cpu::avx2 {

TORCHQ_INLINE I low_bytes(I a, I b, I c, I d) {
  const __m256i firsts = _mm256_set1_epi32(0x0c080400);
  const auto pick = [&](I value) { return _mm256_shuffle_epi8(__m256i(value), firsts); };
  const __m256i front = _mm256_blend_epi32(pick(a), pick(b), 0x22);
  const __m256i back = _mm256_blend_epi32(pick(c), pick(d), 0x88);
  const I order = {0, 4, 1, 5, 2, 6, 3, 7};
  return I(_mm256_permutevar8x32_epi32(_mm256_blend_epi32(front, back, 0xcc), __m256i(order)));
}

TORCHQ_INLINE I join_bytes(I a, I b) {
  return I(_mm256_permute4x64_epi64(_mm256_packus_epi16(__m256i(a), __m256i(b)), 0xd8));
}

TORCHQ_INLINE F load_float16(const uint16_t* from, Whole) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

TORCHQ_INLINE F load_float16(const uint16_t* from, int count) {
  return _mm256_cvtph_ps(low_words(load_raw(from, count)));
}

template <class Count>
TORCHQ_INLINE void store_float16(uint16_t* to, F value, Count count) {
  const __m128i halves = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
  if constexpr (std::is_same_v<Count, Whole>) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
  } else {
    copy_short<uint16_t>(to, &halves, count);
  }
}

TORCHQ_INLINE I nearest_int(F value) { return I(_mm256_cvtps_epi32(value)); }

TORCHQ_INLINE F bound(F value, F low, F high) {
  return _mm256_min_ps(high, _mm256_max_ps(low, value));
}

TORCHQ_INLINE F square_root(F value) { return _mm256_sqrt_ps(value); }

TORCHQ_INLINE F look_up(const float* sixteen, I index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(sixteen), __m256i(index)),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(sixteen + 8), __m256i(index)),
                          F(U(index) << 28));
}

TORCHQ_INLINE I evens(I a, I b) {
  return I(_mm256_permute4x64_pd(__m256d(_mm256_shuffle_ps(F(a), F(b), 0x88)), 0xd8));
}

TORCHQ_INLINE I odds(I a, I b) {
  return I(_mm256_permute4x64_pd(__m256d(_mm256_shuffle_ps(F(a), F(b), 0xdd)), 0xd8));
}

#define TORCHQ_X86
TORCHQ_INLINE F fused_multiply_add(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

TORCHQ_INLINE I truncated_int(F value) { return I(_mm256_cvttps_epi32(value)); }

TORCHQ_INLINE Words saturated_words(I a, I b) {
  return Words(_mm256_packs_epi32(__m256i(a), __m256i(b)));
}

TORCHQ_INLINE Bytes saturated_bytes(Words a, Words b) {
  const __m256i bytes = _mm256_packus_epi16(__m256i(a), __m256i(b));
  const I order = {0, 4, 1, 5, 2, 6, 3, 7};
  return Bytes(_mm256_permutevar8x32_epi32(bytes, __m256i(order)));
}

TORCHQ_INLINE Words add_saturated(Words a, Words b) {
  return Words(_mm256_adds_epi16(__m256i(a), __m256i(b)));
}

TORCHQ_INLINE bool any(Words condition) { return _mm256_movemask_epi8(__m256i(condition)) != 0; }

}  // namespace torchq::cpu::avx2
