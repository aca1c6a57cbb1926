// Turns stored codes into pairs of 16-bit floats, with no conversion instruction.
//
// A thread decodes a *piece* of a row at a time, which lies in one block. A codec has:
//
//   kCodes, Piece           how many codes a piece has, and its words
//   kUnit                   what the results are multiplied by
//   kTableBytes, set_up     the shared memory that it needs, and how that is filled
//   begin(piece, zero)      what all of a piece's codes have in common, given their zero point
//   levels(piece, p, that)  (level - zero point) * kUnit for the codes 2p and 2p + 1
//
// float16 has a narrow range. A unit that brings the levels near 1 makes the scale, which is
// divided by it, about as large as the weights, so that it keeps its precision wherever they do.
#pragma once

#include "kernels/cuda/level_formulas.cuh"
#include "kernels/cuda/tensor_cores/instructions.cuh"

namespace torchq::cuda {

template <class T>
TORCHQ_DEVICE uint32_t twice(float value) {
  return pair_of<T>(value, value);
}

// Adding -0 changes nothing, not even the sign of a zero.
template <class T>
TORCHQ_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, b, 0x80008000);
}

struct WithoutTable {
  static constexpr int kTableBytes = 0;

  TORCHQ_DEVICE void set_up(uint8_t*) {}
};

// A code that is set into the mantissa of a power of two, where the last place is 1, adds itself to
// that power. Flipping a signed code's top bit makes it count up from the least one.
template <class T, int bits>
struct Integers : WithoutTable {
  static constexpr int kCodes = bits == 8 ? 16 : 32;
  static constexpr float kUnit = kIsBFloat16<T> ? 1.f : 1.f / (1 << (bits - 1));
  using Piece = Words<kCodes * bits / 32>;

  explicit Integers(const QType& qtype) : qmin(qtype.qmin()) {
    const uint32_t sign = qtype.is_signed << (bits - 1);
    flips = 0x10001 * (kPowerBits | (kIsSplit ? sign ^ 0x80 : sign));
  }

  TORCHQ_DEVICE uint32_t begin(const Piece&, float zero_point) const {
    return twice<T>((qmin - (kIsSplit ? -128 : kPower) - zero_point) * kUnit);
  }

  TORCHQ_DEVICE uint32_t levels(const Piece& piece, int p, uint32_t less_zero) const {
    const int first_bit = 2 * bits * p, half = first_bit / 16 % 2;
    const uint32_t word = piece.at[first_bit / 32];
    if constexpr (bits == 8) {
      return bytes(widen_signed_bytes(word, half), less_zero);
    } else {
      // The upper half starts one code later than the lower.
      const uint32_t codes =
          __byte_perm(word, word >> bits, half ? 0x7632 : 0x5410) >> first_bit % 16;
      const uint32_t raised = mask_and_flip(codes, 0x10001 * ((1 << bits) - 1), flips);
      return fma_pairs<T>(raised, twice<T>(kUnit), less_zero);
    }
  }

 private:
  static constexpr uint32_t kPowerBits = kIsBFloat16<T> ? 0x4300 : 0x6400;
  static constexpr float kPower = kIsBFloat16<T> ? 128 : 1024;
  // bfloat16's mantissa has only seven bits. The eighth goes into the exponent of another power,
  // which it doubles, and the difference of the two is the code as a signed byte.
  static constexpr bool kIsSplit = bits == 8 && kIsBFloat16<T>;

  TORCHQ_DEVICE uint32_t bytes(uint32_t codes, uint32_t less_zero) const {
    if constexpr (kIsSplit) {
      const uint32_t low = mask_and_flip(codes, 0x007f007f, 0x10001 * kPowerBits);
      const uint32_t top = mask_and_flip(codes, 0x00800080, flips);
      return fma_pairs<T>(fma_pairs<T>(top, twice<T>(-1), low), twice<T>(1), less_zero);
    } else {
      return fma_pairs<T>(mask_and_flip(codes, 0x00ff00ff, flips), twice<T>(kUnit), less_zero);
    }
  }

  float qmin;
  uint32_t flips;
};

// An E4M3 code's bits, moved to the top of a wider float, are its value times a power of two.
template <class T>
struct E4M3 : WithoutTable {
  static constexpr int kCodes = 16;
  static constexpr float kUnit = kIsBFloat16<T> ? 1.f : 0x1p-8f;
  using Piece = Words<4>;

  explicit E4M3(const QType&) {}

  // That doesn't hold for NaN. One NaN spoils its whole output, so it may spoil its whole piece.
  template <int kWords>
  static TORCHQ_DEVICE uint32_t begin(const Words<kWords>& piece, float) {
    uint32_t carries = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) carries |= (piece.at[i] & 0x7f7f7f7f) + 0x01010101;
    return carries & 0x80808080 ? 0x7fff7fff : twice<T>(kIsBFloat16<T> ? 0x1p120f : 1);
  }

  template <int kWords>
  static TORCHQ_DEVICE uint32_t levels(const Words<kWords>& piece, int p, uint32_t factor) {
    const uint32_t codes = widen_signed_bytes(piece.at[p / 2], p % 2);
    const uint32_t moved = kIsBFloat16<T> ? codes << 4 & 0x87f087f0 : codes << 7 & 0xbf80bf80;
    return multiply_pairs<T>(moved, factor);
  }
};

// NF4 and E2M1. A table in shared memory has the pair of levels for each byte. Each lane has a copy
// in its own bank, so that no look-up waits for another.
template <class T>
struct FourBitLevels {
  static constexpr int kCodes = 32, kEntryBytes = 4 * kWarp, kTableBytes = 256 * kEntryBytes;
  static constexpr float kUnit = 1;
  using Piece = Words<4>;

  explicit FourBitLevels(const QType& qtype) : index(qtype.table) {}

  TORCHQ_DEVICE void set_up(uint8_t* memory) {
    static_assert(kThreads == 256, "each thread fills the entry of one byte");
    const float* level = Memory::tables().at[index].level;
    const uint32_t pair = pair_of<T>(level[threadIdx.x % 16], level[threadIdx.x / 16]);
    auto* entry = reinterpret_cast<Words<4>*>(memory + threadIdx.x * kEntryBytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) entry[(threadIdx.x + i) % 8] = {{pair, pair, pair, pair}};
    table = memory;
  }

  TORCHQ_DEVICE uint32_t begin(const Piece&, float) const { return threadIdx.x % kWarp * 4; }

  TORCHQ_DEVICE uint32_t levels(const Piece& piece, int p, uint32_t own_copy) const {
    const uint32_t word = piece.at[p / 4];
    const uint32_t moved = p % 4 ? word >> (p % 4 * 8 - 7) : word << 7;
    return *reinterpret_cast<const uint32_t*>(table +
                                              mask_and_flip(moved, 0xff * kEntryBytes, own_copy));
  }

  TableIndex index;
  const uint8_t* table = nullptr;
};

}  // namespace torchq::cuda
