// What the linear kernels need of an instruction set. Its section here defines:
//
//   kTileRows, kTileVectors   the shape of a block of sums that fits the registers
//   kPanelRows, kPanelVectors the same for packed weights, whose panels suit channels in 64s
//   load_quads                each quad from an address of its own, a stride apart
//   multiply_add              a * b + c, fused or not
//   add_products              adds the products of each lane's elements to a sum, for Bytes (codes,
//                             then int8 inputs) and, on AVX-512 or without kFullBytes, for Words
//   load_widened              int8 codes as Words, where those have products
//   finish_sums               turns sums of Bytes into int32
//   kFullBytes                whether Bytes may use all 8 bits. If not, codes are at most 128, and
//                             until it is finished a sum is two 16-bit halves, which wrap around.
//                             Each half takes the products of the two bytes in its place
//   kSignedBytes              whether those codes are signed
//
// On x86 the products are volatile assembly: left to itself, GCC regroups them and spills the sums.
#pragma once

namespace torchq::cpu::TORCHQ_ISA {

#if defined(TORCHQ_X86) && TORCHQ_VECTOR_BYTES == 64

constexpr int kTileRows = 8, kTileVectors = 3, kPanelRows = 6, kPanelVectors = 4;
constexpr bool kFullBytes = true, kSignedBytes = false;

TORCHQ_INLINE I load_quads(const uint8_t* from, int64_t stride) {
  const auto quad = [&](int i) TORCHQ_INLINE_LAMBDA {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i * stride));
  };
  const __m512i two = _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(quad(0)), 0xf0, quad(1));
  const __m512i three = _mm512_mask_broadcast_i32x4(two, 0xf00, quad(2));
  return I(_mm512_mask_broadcast_i32x4(three, 0xf000, quad(3)));
}

TORCHQ_INLINE F multiply_add(F a, F b, F c) { return fused_multiply_add(a, b, c); }

TORCHQ_INLINE I add_products(I sums, Bytes codes, Bytes inputs) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "vm"(inputs));
  return sums;
}

TORCHQ_INLINE Words load_widened(const uint8_t* from) {
  return Words(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}

TORCHQ_INLINE I add_products(I sums, Words codes, Words inputs) {
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  return sums;
}

TORCHQ_INLINE I finish_sums(I sums) { return sums; }

#elif defined(TORCHQ_X86)

constexpr int kTileRows = 6, kTileVectors = 2, kPanelRows = 6, kPanelVectors = 2;

TORCHQ_INLINE I load_quads(const uint8_t* from, int64_t stride) {
  return I(_mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from + stride),
                               reinterpret_cast<const __m128i*>(from)));
}

TORCHQ_INLINE F multiply_add(F a, F b, F c) { return fused_multiply_add(a, b, c); }

#ifdef TORCHQ_AVXVNNI

constexpr bool kFullBytes = true, kSignedBytes = false;

TORCHQ_INLINE I add_products(I sums, Bytes codes, Bytes inputs) {
  // Without the prefix, the assembler chooses AVX-512's encoding.
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "xm"(inputs));
  return sums;
}

TORCHQ_INLINE I finish_sums(I sums) { return sums; }

#else

// vpmaddubsw saturates at 16 bits, so 8-bit codes are widened to stay exact.
constexpr bool kFullBytes = false, kSignedBytes = false;

TORCHQ_INLINE Words load_widened(const uint8_t* from) {
  return Words(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

TORCHQ_INLINE I add_products(I sums, Bytes codes, Bytes inputs) {
  I products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=x"(products) : "x"(codes), "xm"(inputs));
  if (__builtin_constant_p(sums[0])) return I(UnsignedWords(sums) + UnsignedWords(products));
  asm volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

TORCHQ_INLINE I add_products(I sums, Words codes, Words inputs) {
  I products;
  asm volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(codes), "xm"(inputs));
  if (__builtin_constant_p(sums[0])) return sums + products;
  asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

TORCHQ_INLINE I finish_sums(I sums) {
  return I(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}

#endif
#else

TORCHQ_INLINE I load_quads(const uint8_t* from, int64_t) {
  return load_raw(reinterpret_cast<const int32_t*>(from), Whole{});
}

#ifdef TORCHQ_DOTPROD

constexpr int kTileRows = 6, kTileVectors = 4, kPanelRows = 6, kPanelVectors = 4;
constexpr bool kFullBytes = true, kSignedBytes = true;

TORCHQ_INLINE F multiply_add(F a, F b, F c) { return vfmaq_f32(c, a, b); }

TORCHQ_INLINE I add_products(I sums, Bytes codes, Bytes inputs) {
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(inputs));
}

TORCHQ_INLINE I finish_sums(I sums) { return sums; }

#else

constexpr int kTileRows = 4, kTileVectors = 2, kPanelRows = 4, kPanelVectors = 2;
constexpr bool kFullBytes = false, kSignedBytes = false;

TORCHQ_INLINE F multiply_add(F a, F b, F c) { return a * b + c; }

TORCHQ_INLINE I add_products(I sums, Bytes codes, Bytes inputs) {
  const Words even_inputs = Words(UnsignedWords(inputs) << 8) >> 8, odd_inputs = Words(inputs) >> 8;
  const Words products =
      (Words(codes) & 0xff) * even_inputs + Words(UnsignedWords(codes) >> 8) * odd_inputs;
  return I(UnsignedWords(sums) + UnsignedWords(products));
}

TORCHQ_INLINE I finish_sums(I sums) { return (I(U(sums) << 16) >> 16) + (sums >> 16); }

TORCHQ_INLINE Words load_widened(const uint8_t* from) {
  uint64_t raw;
  memcpy(&raw, from, sizeof(raw));
  const Bytes codes = Bytes(Groups{raw});
  return Words(
             TORCHQ_SHUFFLE(Bytes, codes, codes, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7)) >>
         8;
}

// A product of two 8-bit values fits 16 bits.
TORCHQ_INLINE I add_products(I sums, Words codes, Words inputs) {
  return sums + finish_sums(I(codes * inputs));
}

#endif
#endif

// With fewer registers, the sums of a single vector of outputs can't keep the products busy.
constexpr int kMostRowsInGemv = kWidth == 16 ? 32 : 8;

// Makes the compiler compute a value here, in order with the products, and not where it is used.
TORCHQ_INLINE I in_order(I value) {
#ifdef TORCHQ_X86
  asm volatile("" : "+v"(value));
#endif
  return value;
}

TORCHQ_INLINE void prefetch_in_order(const uint8_t* address) {
  // clang can't print such an operand.
#if defined(TORCHQ_X86) && !defined(__clang__)
  asm volatile("prefetcht0 %a0" : : "p"(address));
#else
  __builtin_prefetch(address);
#endif
}

TORCHQ_INLINE F add_products(F sums, F levels, F inputs) {
  return multiply_add(levels, inputs, sums);
}

}  // namespace torchq::cpu::TORCHQ_ISA
