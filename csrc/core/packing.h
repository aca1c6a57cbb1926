// Packed storage, for types below 8 bits.
//
// Each row (the last dimension) is a little-endian stream of two's-complement codes, padded with
// zeros to a whole byte. Eight codes, a *group*, fill exactly `bits` bytes.
//
//   int4 [1, -2, 3]  ->  0xE1 0x03        uint3 [1, 2, 7]  ->  0xD1 0x01
#pragma once

#include "core/portability.h"

namespace torchq {

constexpr int kGroup = 8;

TORCHQ_INLINE int64_t packed_bytes(int64_t codes, int bits) {
  return codes / kGroup * bits + (codes % kGroup * bits + 7) / 8;
}

TORCHQ_INLINE uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }

constexpr uint64_t kEveryByte = 0x0101010101010101, kEveryPair = 0x0001000100010001,
                   kEveryQuad = 0x0000000100000001;

// From one code a byte to a group in the low `bits` bytes, by closing the gaps in three rounds.
// U is uint64_t or a vector of them.
template <class U>
TORCHQ_INLINE U pack_group(U bytes, int bits) {
  const uint64_t code = low_bits(bits) * kEveryPair, pair = low_bits(2 * bits) * kEveryQuad;
  const U pairs = (bytes & code) | ((bytes >> 8) & code) << bits;
  const U quads = (pairs & pair) | ((pairs >> 16) & pair) << (2 * bits);
  return (quads & low_bits(4 * bits)) | (quads >> 32) << (4 * bits);
}

// The inverse. Bits above the group are ignored, and codes are not sign-extended.
template <class U>
TORCHQ_INLINE U unpack_group(U group, int bits) {
  const uint64_t code = low_bits(bits) * kEveryPair, pair = low_bits(2 * bits) * kEveryQuad;
  const uint64_t quad = low_bits(4 * bits);
  const U quads = (group & quad) | ((group >> (4 * bits)) & quad) << 32;
  const U pairs = (quads & pair) | ((quads >> (2 * bits)) & pair) << 16;
  return (pairs & code) | ((pairs >> bits) & code) << 8;
}

// Sign-extends each byte's code. The top bit of a byte absorbs the borrow of its subtraction.
template <class U>
TORCHQ_INLINE U extend_signs(U bytes, int bits) {
  const uint64_t sign = kEveryByte << (bits - 1), top = kEveryByte << 7;
  return ((bytes ^ (sign | top)) - sign) ^ top;
}

}  // namespace torchq
