// Everything in core/ is compiled for the host, for each instruction set and for the device.
#pragma once

#include <cstdint>
#include <cstring>

// Forced inlining leaves no out-of-line copy, so the linker can never hand code that was compiled
// for a newer CPU to an older one.
#ifdef __CUDACC__
#define TORCHQ_INLINE __host__ __device__ __forceinline__
#else
#define TORCHQ_INLINE inline __attribute__((always_inline))
#endif

// Unrolling a loop that seldom runs twice costs a kernel registers.
#ifdef __CUDA_ARCH__
#define TORCHQ_KEEP_LOOP _Pragma("unroll 1")
#else
#define TORCHQ_KEEP_LOOP
#endif

// For a loop of up to 16 turns. nvcc unrolls those by itself, and knows no GCC pragma.
#ifdef __CUDACC__
#define TORCHQ_UNROLL
#else
#define TORCHQ_UNROLL _Pragma("GCC unroll 16")
#endif

#define TORCHQ_INLINE_LAMBDA __attribute__((always_inline))

// Gives a hot loop the registers to itself, or spares the build many copies of a large function.
#define TORCHQ_NOINLINE __attribute__((noinline))

// For what one of our shared libraries calls in another.
#define TORCHQ_EXPORT __attribute__((visibility("default")))

namespace torchq {

template <class To, class From>
TORCHQ_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
TORCHQ_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TORCHQ_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

// For a >= 0 and b > 0. A 64-bit division costs up to 90 cycles, which shows in a small call.
TORCHQ_INLINE int64_t floor_div(int64_t a, int64_t b) {
  if (a < b) return 0;
  if (b == 1) return a;
  return (a >> 32) == 0 ? int64_t{static_cast<uint32_t>(a) / static_cast<uint32_t>(b)} : a / b;
}

TORCHQ_INLINE int64_t ceil_div(int64_t a, int64_t b) {
  return a == 0 ? 0 : floor_div(a - 1, b) + 1;
}

TORCHQ_INLINE int64_t round_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

}  // namespace torchq
