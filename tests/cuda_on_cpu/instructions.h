// The host's version of csrc/kernels/cuda/tensor_cores/instructions.cuh, which includes it.
#pragma once

namespace torchq::cuda {

template <class T>
float half_of(uint32_t pair, int half) {
  return value_of<float>(T{static_cast<uint16_t>(pair >> 16 * half)});
}

template <class T>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  for (int half = 0; half < 2; ++half) {
    const double exact = double{half_of<T>(a, half)} * half_of<T>(b, half) + half_of<T>(c, half);
    const uint32_t rounded = kIsBFloat16<T> ? __bfloat16_as_ushort(__double2bfloat16(exact))
                                            : __half_as_ushort(__double2half(exact));
    result |= rounded << 16 * half;
  }
  return result;
}

inline float rough_reciprocal(float value) { return 1 / value; }

inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  return (bits & mask) ^ flips;
}

inline uint32_t widen_signed_bytes(uint32_t word, int half) {
  const auto widened = [&](int byte) -> uint16_t { return static_cast<int8_t>(word >> 8 * byte); };
  return widened(2 * half) | uint32_t{widened(2 * half + 1)} << 16;
}

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  // Two sets take turns, since one lane may offer its next operands before another has read these.
  static thread_local float left[2][16][16], right[2][8][16];
  static thread_local int turns[kWarp];
  const int lane = threadIdx.x % kWarp, g = lane / 4, t = lane % 4, turn = turns[lane] ^= 1;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < 4; ++i) {
      left[turn][g + i % 2 * 8][2 * t + i / 2 * 8 + half] = half_of<T>(a[i], half);
    }
    right[turn][g][2 * t + half] = half_of<T>(b0, half);
    right[turn][g][2 * t + 8 + half] = half_of<T>(b1, half);
  }
  exchange_in_warp(0, 0);
  for (int k = 0; k < 16; ++k) {
    for (int i = 0; i < 4; ++i) {
      sums[i] += left[turn][g + i / 2 * 8][k] * right[turn][2 * t + i % 2][k];
    }
  }
}

inline uint8_t* dynamic_shared_memory() { return emulated::shared_memory(); }

template <int kBytes>
void start_copy(void* to, const void* from, bool exists) {
  emulated::start_copy(to, from, kBytes, exists);
}

inline void close_batch() { emulated::close_batch(); }

template <int kLatest>
void wait_for_batches() {
  emulated::wait_for_batches(kLatest);
}

template <class Element>
uint32_t load_with_neighbours(const Element* from) {
  const Element element = *from;
  uint32_t bits = 0;
  memcpy(&bits, &element, sizeof(Element));
  return bits;
}

}  // namespace torchq::cuda
