// The rotated types, rot2 to rot6. Files hold their codes, so nothing here may ever change.
//
// A matrix has a scale for each row and a signed one for each column. One of its rows is
//
//   weights = unrotate(levels) * the row's scale * the columns' scales
//
// So a product scales and rotates its input, and multiplies that by the levels.
//
// The rotation is orthogonal. For n columns, let p be the greatest power of two up to n. It takes
// the Hadamard transform of the first p. Unless n is p, it then flips the signs that `flips_sign`
// names among the last p, and transforms those. Last, it takes the transform of each pair i and
// p + i, since the other two hardly overlap where n is nearly 2p. The results are all but normal.
//
// There are twice as many levels as codes, and earlier codes choose which half a code means: a
// trellis code of 16 states (Ungerboeck, 1982). A row is cut into equal *chains*, with codes of 0
// to fill them. With u(k) for the lowest bit of the code k places earlier in its chain, or else 0,
//
//   level = level_at(code ^ u(1) ^ u(4)), negated if u(2)
//
// A stored row is some *planes*, each with a byte for each place in a chain, so that a vector needs
// only shifts and masks. The first plane has every chain's `low_bits`, from the lowest bits up. The
// chains' other bits are dealt out to the other planes in turn, and fill their bytes likewise.
#pragma once

#include "core/noise.h"
#include "core/qtype.h"

namespace torchq {

constexpr int kTrellisStates = 16;

// The positive levels are odd, so that an unsigned byte holds (level + top) / 2.
struct Trellis {
  int bits, top;
  float deviation;  // of the normal distribution that the levels suit best
  uint8_t magnitudes[64];

  constexpr int count() const { return 1 << bits; }
  constexpr int low_bits() const { return bits & -bits; }
  constexpr int high_bits() const { return bits - low_bits(); }
  constexpr int chains() const { return 8 / low_bits(); }
  constexpr int high_planes() const { return chains() * high_bits() / 8; }

  // Every other level, from the lowest up.
  constexpr int level_at(int index) const {
    const int place = 2 * index - count();
    return place < 0 ? -magnitudes[-1 - place] : magnitudes[place];
  }
};

// Narrow levels let AVX2 add their products in 16 bits, and cost at most 2% in squared error.
inline constexpr Trellis kTrellises[] = {
    // clang-format off
    {2, 63, 29.7f, {5, 17, 31, 55}},
    {3, 63, 25.4f, {3, 7, 13, 19, 25, 33, 45, 63}},
    {4, 63, 17.9f, {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 23, 27, 31, 37, 43, 53}},
    {5, 127, 34.4f, {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                     33, 35, 37, 39, 43, 47, 51, 55, 59, 63, 69, 75, 83, 91, 103, 121}},
    {6, 255, 66.1f, {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                     33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63,
                     65, 67, 69, 71, 73, 75, 77, 79, 81, 85, 89, 93, 97, 101, 105, 109,
                     113, 117, 121, 127, 133, 139, 145, 151, 159, 167, 175, 185, 197, 209, 229, 255}},
    // clang-format on
};

constexpr const Trellis& trellis_of(int bits) { return kTrellises[bits - 2]; }

constexpr QType rotated(const char* name, int bits) {
  return {name, bits, false, false, Codec::Trellis};
}

// They are not among kQTypes, since only the ops on a stored matrix take them.
inline constexpr QType kRotatedTypes[] = {rotated("rot2", 2), rotated("rot3", 3),
                                          rotated("rot4", 4), rotated("rot5", 5),
                                          rotated("rot6", 6)};

// `place` counts from the first of the last p columns. The result's top bit is the answer. U is
// uint32_t or a vector of them.
template <class U>
TORCHQ_INLINE U flips_sign(U place) {
  return scramble(place + 1) & 0x80000000u;
}

// The norm of a transform of two, rounded as that of any other size is.
constexpr float kRootOfHalf = 1 / 1.41421356f;

// For at least one column.
TORCHQ_INLINE int64_t transform_size(int64_t columns) {
  return int64_t{1} << (63 - __builtin_clzll(columns));
}

}  // namespace torchq
