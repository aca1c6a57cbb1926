// Gets stored codes out of their lanes, ready to multiply.
//
// A 32-bit lane's codes come out as *fields*, by shifts and masks alone. That takes them out of
// order, so the input is arranged to match:
//
//   a lane of int4      c0 c1 c2 c3 c4 c5 c6 c7
//   as bytes            field 0: c0 c2 c4 c6    field 1: c1 c3 c5 c7
//   as floats           field 0: c0    field 1: c1    ...    field 7: c7
//
// Codes of 3, 5 and 6 bits straddle bytes and lanes, so they are spread out as they are loaded. A
// *piece* is as many codes as fit a byte, and each quad of lanes takes 16 pieces:
//
//   stored int6      |aaaaaabb|bbbbcccc|ccdddddd|               lowest bits first
//   for bytes        |aaaaaa00|bbbbbb00|cccccc00|dddddd00|
//   for floats       |aaaaaabb|bbbbcccc|ccdddddd|........|
//
// A field's element stands for the level (element + bias) * kUnit.
#pragma once

#include "core/packing.h"
#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Of 16 pieces in each quad, the stored byte that puts each `size` of them in `size` bytes.
template <int piece_bits, int size>
constexpr int byte_of_pieces(int byte) {
  return byte / 16 * 16 + byte % 16 / size * size * piece_bits / 8 + byte % size;
}

// Loads codes into lanes. With `by_bytes`, each piece starts a byte. Otherwise a lane's codes are
// adjacent, and the bits above them mean nothing.
template <int bits, bool by_bytes>
struct Lanes {
  static constexpr int kBits = bits, kPieceBits = 8 / bits * bits;
  static constexpr int kCodesInLane = 8 / bits * 4, kCodesInVector = kCodesInLane * kWidth;
  static constexpr bool kSpreads = kPieceBits < 8;
  // The stored bytes that a quad and a vector hold, and how many more are read after them.
  static constexpr int kQuadBytes = 2 * kPieceBits, kStoredBytes = kQuadBytes * kWidth / 4;
  static constexpr int kBytesBeyond = 16 - kQuadBytes;

  static TORCHQ_INLINE I load(const uint8_t* codes) {
    if constexpr (kSpreads) {
      I vector[1];
      spread<1>(codes, vector);
      return vector[0];
    } else {
      return load_vector<I>(codes);
    }
  }

  // In each `group` of vectors, the codes fill the first quads of them all, then the second quads,
  // and so on. Each stage is done for every vector before the next begins, because a processor
  // can't look far enough ahead to overlap such long chains by itself.
  template <int group, int count>
  static TORCHQ_INLINE void spread(const uint8_t* codes, I (&vectors)[count]) {
    const auto stage = [&](auto change) TORCHQ_INLINE_LAMBDA {
#pragma GCC unroll 8
      for (int v = 0; v < count; ++v) vectors[v] = in_order(I(change(v)));
    };
    const auto first_quad = [&](int v) TORCHQ_INLINE_LAMBDA {
      return codes + v / group * group * kStoredBytes + v % group * kQuadBytes;
    };
#ifdef TORCHQ_PORTABLE
    stage([&](int v) TORCHQ_INLINE_LAMBDA { return spread_by_shifts(first_quad(v)); });
#else
    stage([&](int v)
              TORCHQ_INLINE_LAMBDA { return load_quads(first_quad(v), group * kQuadBytes); });
    stage([&](int v) TORCHQ_INLINE_LAMBDA {
      const Bytes quads = Bytes(vectors[v]);
      return shuffled<byte_of_pieces<kPieceBits, by_bytes ? 2 : 4> >(quads, quads);
    });
    if constexpr (by_bytes) {
      stage([&](int v) TORCHQ_INLINE_LAMBDA { return raise_pairs(UnsignedWords(vectors[v])); });
      stage([&](int v) TORCHQ_INLINE_LAMBDA { return part_pairs(UnsignedWords(vectors[v])); });
    } else if constexpr (kPieceBits == 5) {
      // Every other lane starts in the middle of a byte.
      const U shifts = U(Groups{} + (uint64_t{4} << 32));
      stage([&](int v) TORCHQ_INLINE_LAMBDA { return U(vectors[v]) >> shifts; });
    }
#endif
  }

  // The top bit of each code in a lane.
  static constexpr uint32_t top_bits() {
    uint32_t found = 0;
    for (int c = 0; c < kCodesInLane; ++c) {
      const int first = by_bytes ? c / (8 / bits) * 8 + c % (8 / bits) * bits : c * bits;
      found |= 1u << (first + bits - 1);
    }
    return found;
  }

 private:
  static constexpr int kSpareBits = 16 - 2 * kPieceBits;

  // For a vector of one quad, on a processor that may have no shuffle of bytes.
  static TORCHQ_INLINE Groups spread_by_shifts(const uint8_t* codes) {
    const Groups halves{load_vector<uint64_t>(codes), load_vector<uint64_t>(codes + kPieceBits)};
    if (by_bytes) return unpack_group(halves, kPieceBits);
    return (halves & 0xffffffff) | (halves >> (4 * kPieceBits) << 32);
  }

  // Each word holds two pieces, which start at a bit that repeats every four words. Few instruction
  // sets can shift words by different counts, so a product raises each pair to the top of its word.
  static TORCHQ_INLINE UnsignedWords raise_pairs(UnsignedWords words) {
    constexpr auto factor = [](int word) {
      return uint64_t{1} << (16 * word + kSpareBits - word * 2 * kPieceBits % 8);
    };
    constexpr uint64_t kFactors = factor(0) | factor(1) | factor(2) | factor(3);
    return words * UnsignedWords(Groups{} + kFactors);
  }

  static TORCHQ_INLINE UnsignedWords part_pairs(UnsignedWords raised) {
    constexpr uint16_t kLow = (1 << kPieceBits) - 1, kHigh = kLow << 8;
    return ((raised >> kSpareBits) & kLow) | ((raised >> (kSpareBits / 2)) & kHigh);
  }
};

// Flipping a code's top bit turns signed codes into unsigned ones, and back.
template <class Lanes, bool signed_elements>
struct Recentring {
  TORCHQ_INLINE explicit Recentring(const QType& qtype) {
    if (qtype.is_signed == signed_elements) return;
    constexpr uint32_t kTopBits = Lanes::top_bits();
    flips = I(U{} + kTopBits);
    bias = (signed_elements ? 1 : -1) * (1 << (Lanes::kBits - 1));
  }

  I flips{};
  float bias = 0;
};

// For an integer input. Fields are Bytes, or Words where the input has 16 bits or the products of
// full bytes could saturate.
template <int bits, int run = kRun, bool widens = bits == 8 && !kFullBytes>
struct IntegerFields : Lanes<bits, true>,
                       Recentring<Lanes<bits, true>, widens || (bits == 8 && kSignedBytes)> {
  static constexpr bool kWidens = widens, kHasNan = false;
  using Element = std::conditional_t<kWidens, int16_t, int8_t>;
  using Field = std::conditional_t<kWidens, Words, Bytes>;
  using Sum = I;
  static constexpr int kFields = 8 / bits * sizeof(Element), kCodesInRun = run;
  // Whether a run's sums could outgrow the 16-bit halves that hold them until they are finished.
  static constexpr bool kOverflows = !kFullBytes && !kWidens && (run / 2 * 128 << bits) > 1 << 15;
  static constexpr float kUnit = 1;

  TORCHQ_INLINE explicit IntegerFields(const QType& qtype) : IntegerFields::Recentring(qtype) {}

  TORCHQ_INLINE void split(I codes, Field (&fields)[kFields]) const {
    codes ^= this->flips;
    if constexpr (kWidens) {
      fields[0] = Words(UnsignedWords(codes) << 8) >> 8;
      fields[1] = Words(codes) >> 8;
    } else if constexpr (kFields == 1) {
      fields[0] = Bytes(codes);
    } else {
#pragma GCC unroll 4
      for (int f = 0; f < kFields; ++f) fields[f] = Bytes(U(codes) >> (f * bits)) & kMask;
    }
  }

  static TORCHQ_INLINE Field ones() { return Field{} + 1; }

 private:
  static constexpr uint8_t kMask = (1 << bits) - 1;
};

// The table's first 16 bytes repeat in each quad. An index is below 16.
[[maybe_unused]] TORCHQ_INLINE_RARE_CASE Bytes look_up_bytes(Bytes table, Bytes indices) {
#if defined(TORCHQ_X86) && TORCHQ_VECTOR_BYTES == 64
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(TORCHQ_X86)
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(TORCHQ_DOTPROD)
  return vqtbl1q_u8(table, indices);
#else
  const auto at = [&](int i) TORCHQ_INLINE_LAMBDA { return table[indices[i]]; };
  return Bytes{at(0), at(1), at(2),  at(3),  at(4),  at(5),  at(6),  at(7),
               at(8), at(9), at(10), at(11), at(12), at(13), at(14), at(15)};
#endif
}

// For 4-bit codes whose table of levels is of int8.
struct UnevenFields : Lanes<4, true> {
  static constexpr bool kWidens = !kFullBytes, kHasNan = false, kOverflows = false;
  using Element = std::conditional_t<kWidens, int16_t, int8_t>;
  using Field = std::conditional_t<kWidens, Words, Bytes>;
  using Sum = I;
  static constexpr int kFields = 2 * sizeof(Element), kCodesInRun = kRun;
  static constexpr float kUnit = 1, bias = kWidens || kSignedBytes ? 0 : -128;

  TORCHQ_INLINE explicit UnevenFields(const QType&) {}

  TORCHQ_INLINE void split(I codes, Field (&fields)[kFields]) const {
#pragma GCC unroll 2
    for (int f = 0; f < 2; ++f) {
      const Bytes found =
          look_up_bytes(load_vector<Bytes>(kElements.at), Bytes(U(codes) >> (4 * f)) & 15);
      if constexpr (kWidens) {
        fields[f] = Field(Words(UnsignedWords(found) << 8) >> 8);
        fields[kFields - 2 + f] = Field(Words(found) >> 8);
      } else {
        fields[f] = Field(found);
      }
    }
  }

  static TORCHQ_INLINE Field ones() { return Field{} + 1; }

 private:
  static constexpr auto kElements = [] {
    struct {
      uint8_t at[sizeof(Bytes)];
    } bytes{};
    for (size_t i = 0; i < sizeof(Bytes); ++i)
      bytes.at[i] = static_cast<int>(kLevelTables.at[kIq4Table].level[i % 16] - bias);
    return bytes;
  }();
};

// The rest are for a floating input.
template <int bits>
struct FloatFields : Lanes<bits, false> {
  static constexpr bool kHasNan = false, kOverflows = false;
  using Element = float;
  using Field = F;
  using Sum = F;
  static constexpr int kFields = FloatFields::kCodesInLane, kCodesInRun = kShortRun;
  static constexpr float kUnit = 1;
};

// The signed code in the low bits of each index. AVX-512 looks one up in a single instruction.
template <int bits>
constexpr auto kLevelsOfNibbles = [] {
  struct {
    float at[16];
  } levels{};
  for (int i = 0; i < 16; ++i) levels.at[i] = static_cast<int8_t>(i << (8 - bits)) >> (8 - bits);
  return levels;
}();

template <int bits>
struct StepFields : FloatFields<bits>, Recentring<Lanes<bits, false>, true> {
  TORCHQ_INLINE explicit StepFields(const QType& qtype) : StepFields::Recentring(qtype) {}

  TORCHQ_INLINE void split(I codes, F* fields) const {
    codes ^= this->flips;
#pragma GCC unroll 16
    for (int f = 0; f < StepFields::kFields; ++f) {
      if constexpr (bits <= 4 && kWidth == 16) {
        fields[f] = look_up(kLevelsOfNibbles<bits>.at, codes >> (f * bits));
        continue;
      }
      // A product picks a byte out in one instruction.
      const I level = bits == 8 && kFullBytes && f < 3
                          ? add_products(I{}, Bytes(splat(1 << (8 * f % 32))), Bytes(codes))
                          : I(U(codes) << (32 - (f + 1) * bits)) >> (32 - bits);
      fields[f] = __builtin_convertvector(level, F);
    }
  }
};

// x86 ignores the higher bits of an index.
TORCHQ_INLINE I low_nibbles(I lanes) {
#ifdef TORCHQ_X86
  return lanes;
#else
  return lanes & 15;
#endif
}

struct TableFields : FloatFields<4> {
  TORCHQ_INLINE explicit TableFields(const QType& qtype)
      : levels(kLevelTables.at[qtype.table].level) {}

  TORCHQ_INLINE void split(I codes, F (&fields)[8]) const {
#pragma GCC unroll 8
    for (int f = 0; f < 8; ++f) fields[f] = look_up(levels, low_nibbles(codes >> (4 * f)));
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

// What adds up unfinished sums.
template <class Field, class Sum>
using Addends = std::conditional_t<std::is_same_v<Field, Bytes> && !kFullBytes, Words, Sum>;

// Gives one lane for each `count` lanes, which hold a run. The sums stay unfinished.
template <class Field, int count, bool in_quads = false, class Sum>
TORCHQ_INLINE Sum join_runs(const Sum* sums) {
  Addends<Field, Sum> addends[count];
#pragma GCC unroll 8
  for (int v = 0; v < count; ++v) addends[v] = Addends<Field, Sum>(sums[v]);
  if constexpr (in_quads) {
    return Sum(sum_in_quads<count>(addends));
  } else {
    return Sum(sum_neighbours<count>(addends));
  }
}

TORCHQ_INLINE F to_floats(I sums) { return __builtin_convertvector(sums, F); }
TORCHQ_INLINE F to_floats(F sums) { return sums; }

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
