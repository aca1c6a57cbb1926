// One tensor-core product, mma.m16n8k16: sums[16 x 8] += a[16 x 16] * b[16 x 8].
//
// A register holds two 16-bit values that are neighbours along k. With g = lane / 4, t = lane % 4:
//
//   a[0]  row g, k = 2t      a[2]  row g, k = 2t + 8        b[0]  column g, k = 2t
//   a[1]  row g + 8, k = 2t  a[3]  row g + 8, k = 2t + 8    b[1]  column g, k = 2t + 8
//   sums  (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
#pragma once

#include "cuda/elements.cuh"

namespace torchq::cuda {

template <class T>
TORCHQ_DEVICE uint32_t pair_of(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

#define TORCHQ_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#if __CUDA_ARCH__ >= 800

template <class T>
TORCHQ_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    TORCHQ_MMA("bf16");
  } else {
    TORCHQ_MMA("f16");
  }
}

#else

// Older GPUs take another kernel, but newer ones may be running code that was compiled for those.
template <class T>
__device__ __attribute__((noinline)) void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                              uint32_t b1) {
  const auto from = [](int lane, uint32_t low, uint32_t high) {
    return __shfl_sync(~0u, static_cast<unsigned long long>(high) << 32 | low, lane);
  };
  const int lane = threadIdx.x % kWarp;
  TORCHQ_KEEP_LOOP
  for (int t = 0; t < 4; ++t) {
    const uint64_t rows[] = {from(lane / 4 * 4 + t, a[0], a[2]),
                             from(lane / 4 * 4 + t, a[1], a[3])};
    const uint64_t columns[] = {from(lane % 4 * 8 + t, b0, b1), from(lane % 4 * 8 + 4 + t, b0, b1)};
    for (int i = 0; i < 4; ++i) {
      for (int shift = 0; shift < 64; shift += 16) {
        sums[i] += value_of<float>(T{static_cast<uint16_t>(rows[i / 2] >> shift)}) *
                   value_of<float>(T{static_cast<uint16_t>(columns[i % 2] >> shift)});
      }
    }
  }
}

#endif

}  // namespace torchq::cuda
