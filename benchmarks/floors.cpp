// Loops that run at a core's limits. Each returns how much it did.
#include <cstdint>

#define TWELVE(step)                                                                         \
  step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(16) step(17) step(18) \
      step(19)
#define TWELVE_LOW(step) \
  step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)

// The calling convention lets a function overwrite the registers used here.
#define PEAK(name, products, instructions)                           \
  extern "C" double name(int64_t rounds) {                           \
    for (int64_t i = 0; i < rounds; ++i) asm volatile(instructions); \
    asm volatile(FINISH);                                            \
    return 12.0 * products * rounds;                                 \
  }

#ifdef __x86_64__
#define FINISH "vzeroall"
#define WORDS(r) "vpmaddwd %ymm14, %ymm15, %ymm" #r "\n"
#define BYTES(r) "vpmaddubsw %ymm14, %ymm15, %ymm" #r "\n"
#define FLOATS(r) "vfmadd231ps %ymm14, %ymm15, %ymm" #r "\n"
#define VNNI(r) "vpdpbusd %zmm14, %zmm15, %zmm" #r "\n"
#define WIDE_FLOATS(r) "vfmadd231ps %zmm14, %zmm15, %zmm" #r "\n"
// Exact sums of full bytes take 16-bit products on AVX2.
PEAK(avx2_int8, 16, TWELVE_LOW(WORDS))
PEAK(avx2_int4, 32, TWELVE_LOW(BYTES))
PEAK(avx2_float, 8, TWELVE_LOW(FLOATS))
PEAK(avx512_int8, 64, TWELVE_LOW(VNNI))
PEAK(avx512_int4, 64, TWELVE_LOW(VNNI))
PEAK(avx512_float, 16, TWELVE_LOW(WIDE_FLOATS))
#else
#define FINISH ""
#define DOT(r) "sdot v" #r ".4s, v30.16b, v31.16b\n"
#define FLOATS(r) "fmla v" #r ".4s, v30.4s, v31.4s\n"
PEAK(neon_int8, 16, TWELVE(DOT))
PEAK(neon_int4, 16, TWELVE(DOT))
PEAK(neon_float, 4, TWELVE(FLOATS))
#endif

// Touches each cache line, in several streams so that the prefetchers keep memory busy.
extern "C" double read_bytes(const volatile uint64_t* data, int64_t bytes) {
  constexpr int kStreams = 4, kWordsInLine = 8;
  const int64_t words = bytes / sizeof(*data) / kStreams;
  for (int64_t i = 0; i < words; i += kWordsInLine) {
    for (int stream = 0; stream < kStreams; ++stream) data[stream * words + i];
  }
  return bytes;
}
