// The instructions of compute capability 8.0 that C++ has no words for. A *pair* is a register that
// holds two 16-bit floats of the type T.
#pragma once

#include "kernels/cuda/elements.cuh"

namespace torchq::cuda {

template <class T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

template <class T>
TORCHQ_DEVICE uint32_t pair_of(float low, float high) {
  if constexpr (kIsBFloat16<T>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
}

}  // namespace torchq::cuda

#ifdef TORCHQ_EMULATED_INSTRUCTIONS
#include TORCHQ_EMULATED_INSTRUCTIONS
#else

namespace torchq::cuda {

// Returns a * b + c for each half, with one rounding.
template <class T>
TORCHQ_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsBFloat16<T>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

TORCHQ_DEVICE float rough_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Returns (bits & mask) ^ flips. The compiler would take two instructions for two constants.
TORCHQ_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) ^ 0xaa;"
      : "=r"(result)
      : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

// Extends the signs of the bytes 2 * half and 2 * half + 1 to 16 bits each.
TORCHQ_DEVICE uint32_t widen_signed_bytes(uint32_t word, int half) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(half ? 0xb3a2 : 0x9180));
  return result;
}

// One tensor-core product: sums[16 x 8] += a[16 x 16] * b[16 x 8]. Each pair holds neighbours along
// k. With g = lane / 4 and t = lane % 4:
//
//   a[0]  row g, k = 2t      a[2]  row g, k = 2t + 8        b0  column g, k = 2t
//   a[1]  row g + 8, k = 2t  a[3]  row g + 8, k = 2t + 8    b1  column g, k = 2t + 8
//   sums  (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
template <class T>
TORCHQ_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define TORCHQ_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBFloat16<T>) {
    TORCHQ_MMA("bf16");
  } else {
    TORCHQ_MMA("f16");
  }
#undef TORCHQ_MMA
}

// The memory whose size the launch gave.
TORCHQ_DEVICE uint8_t* dynamic_shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<uint8_t*>(dynamic_shared);
}

// Starts to copy 8 or 16 bytes to shared memory. If they don't `exist`, it writes zeros instead.
// The rest of their cache line is fetched too, since a later copy will want it.
template <int kBytes>
TORCHQ_DEVICE void start_copy(void* to, const void* from, bool exists) {
  const uint32_t shared = __cvta_generic_to_shared(to), size = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(from),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(shared), "l"(from),
                 "r"(size)
                 : "memory");
  }
}

// Makes one batch of the copies that this thread has started since the last call.
TORCHQ_DEVICE void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches but the latest few.
template <int kLatest>
TORCHQ_DEVICE void wait_for_batches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

// Reads an element of 1, 2 or 4 bytes, and has the 256 bytes around it brought to the L2 cache.
template <class Element>
TORCHQ_DEVICE uint32_t load_with_neighbours(const Element* from) {
  uint32_t bits;
  if constexpr (sizeof(Element) == 1) {
    asm volatile("ld.global.nc.L2::256B.u8 %0, [%1];" : "=r"(bits) : "l"(from));
  } else if constexpr (sizeof(Element) == 2) {
    asm volatile("ld.global.nc.L2::256B.u16 %0, [%1];" : "=r"(bits) : "l"(from));
  } else {
    asm volatile("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(bits) : "l"(from));
  }
  return bits;
}

}  // namespace torchq::cuda

#endif
