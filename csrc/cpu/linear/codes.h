// Gets stored codes out of their lanes, ready to multiply.
//
// A 32-bit lane's codes come out as *fields*, by shifts and masks alone. That takes them out of
// order, so the input is arranged to match:
//
//   a lane of int4      c0 c1 c2 c3 c4 c5 c6 c7
//   as bytes            field 0: c0 c2 c4 c6    field 1: c1 c3 c5 c7
//   as floats           field 0: c0    field 1: c1    ...    field 7: c7
//
// A field's element stands for the level (element + bias) * kUnit.
#pragma once

#include "cpu/kernels/memory.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Flipping a code's top bit turns signed codes into unsigned ones, and back.
template <int bits, bool signed_elements>
struct Recentring {
  TORCHQ_INLINE explicit Recentring(const QType& qtype) {
    if (qtype.is_signed == signed_elements) return;
    flips = I(U{} + 0xffffffffu / ((1u << bits) - 1) * (1u << (bits - 1)));
    bias = signed_elements ? 1 << (bits - 1) : -(1 << (bits - 1));
  }

  I flips{};
  float bias = 0;
};

// For an int8 input. Fields are Bytes, or Words where the products of full bytes could saturate.
template <int bits>
struct IntegerFields : Recentring<bits, bits == 8 && (kSignedBytes || !kFullBytes)> {
  static constexpr bool kWidens = bits == 8 && !kFullBytes, kHasNan = false;
  using Element = std::conditional_t<kWidens, int16_t, int8_t>;
  using Field = std::conditional_t<kWidens, Words, Bytes>;
  using Sum = I;
  static constexpr int kBits = bits, kFields = 8 * sizeof(Element) / bits, kCodesInRun = kRun;
  static constexpr float kUnit = 1;

  TORCHQ_INLINE explicit IntegerFields(const QType& qtype) : IntegerFields::Recentring(qtype) {}

  TORCHQ_INLINE void split(I codes, Field (&fields)[kFields]) const {
    codes ^= this->flips;
    if constexpr (kWidens) {
      fields[0] = Words(UnsignedWords(codes) << 8) >> 8;
      fields[1] = Words(codes) >> 8;
    } else {
#pragma GCC unroll 4
      for (int f = 0; f < kFields; ++f) fields[f] = Bytes(U(codes) >> (f * bits)) & kMask;
    }
  }

  static TORCHQ_INLINE Field ones() { return Field{} + 1; }

 private:
  static constexpr uint8_t kMask = (1 << bits) - 1;
};

// The rest are for a floating input.
template <int bits, int run = kRun>
struct FloatFields {
  static constexpr bool kHasNan = false;
  using Element = float;
  using Field = F;
  using Sum = F;
  static constexpr int kBits = bits, kFields = 32 / bits, kCodesInRun = run;
  static constexpr float kUnit = 1;

  static TORCHQ_INLINE Field ones() { return F{} + 1; }
};

template <int bits>
struct StepFields : FloatFields<bits>, Recentring<bits, true> {
  TORCHQ_INLINE explicit StepFields(const QType& qtype) : Recentring<bits, true>(qtype) {}

  TORCHQ_INLINE void split(I codes, F (&fields)[32 / bits]) const {
    codes ^= this->flips;
#pragma GCC unroll 16
    for (int f = 0; f < 32 / bits; ++f) {
      fields[f] = __builtin_convertvector(I(U(codes) << (32 - (f + 1) * bits)) >> (32 - bits), F);
    }
  }
};

struct TableFields : FloatFields<4, kRunOfLevels> {
  TORCHQ_INLINE explicit TableFields(const QType& qtype)
      : levels(kLevelTables.at[qtype.table].level) {}

  TORCHQ_INLINE void split(I codes, F (&fields)[8]) const {
#pragma GCC unroll 8
    for (int f = 0; f < 8; ++f) fields[f] = look_up(levels, (codes >> (4 * f)) & 15);
  }

  const float* levels;
  static constexpr float bias = 0;
};

constexpr int evens_then_odds(int lane) { return lane % kWidth * 2 + lane / kWidth; }

// E5M2 is the high byte of a float16. E4M3 is too, once shifted, apart from NaN and its bias.
template <int exponent_bits>
struct Float8Fields : FloatFields<8> {
  static constexpr bool kHasNan = true;
  static constexpr float kUnit = exponent_bits == 4 ? 256 : 1, bias = 0;

  TORCHQ_INLINE explicit Float8Fields(const QType&) {}

  TORCHQ_INLINE void split(I codes, F (&fields)[4]) const {
#pragma GCC unroll 2
    for (int f = 0; f < 2; ++f) {
      UnsignedWords halves = f == 0 ? UnsignedWords(codes) << 8 : UnsignedWords(codes) & 0xff00;
      if constexpr (exponent_bits == 4) {
        // The shift copies the sign into bit 14, which must be set for NaN alone. Only NaN carries.
        halves = UnsignedWords(Words(halves) >> 1);
        halves ^= (halves + 0x80) & 0x4000;
      }
      uint16_t apart[2 * kWidth];
      const Words ordered = shuffled<evens_then_odds>(Words(halves), Words(halves));
      memcpy(apart, &ordered, sizeof(apart));
      fields[f] = load_float16(apart, Whole{});
      fields[f + 2] = load_float16(apart + kWidth, Whole{});
    }
  }
};

template <class Field, class Sum>
TORCHQ_INLINE Sum finished(Sum sums) {
  if constexpr (std::is_same_v<Field, Bytes>) return finish_sums(sums);
  return sums;
}

// Gives one lane for each `count` lanes, which hold a run. Its sums fit even before they are
// finished.
template <class Field, int count, class Sum>
TORCHQ_INLINE Sum finish_runs(const Sum* sums) {
  if constexpr (std::is_same_v<Field, Bytes> && !kFullBytes) {
    Words halves[count];
#pragma GCC unroll 8
    for (int v = 0; v < count; ++v) halves[v] = Words(sums[v]);
    return finish_sums(I(sum_neighbours<count>(halves)));
  } else {
    return sum_neighbours<count>(sums);
  }
}

TORCHQ_INLINE F to_floats(I sums) { return __builtin_convertvector(sums, F); }
TORCHQ_INLINE F to_floats(F sums) { return sums; }

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
