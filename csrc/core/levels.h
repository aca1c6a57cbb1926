// The codecs of the types whose grid is uneven. A point of such a grid is a *level*.
//
// Given `ratio`, which is x / scale as a float, a double or a vector of floats, a codec has:
//
//   level(ratio)                 the nearest level; NaN stays NaN
//   random_level(ratio, noise)   one of the two levels around it
//   code(ratio)                  the nearest level's code
//   value<V>(code)               a code's level
#pragma once

#include "core/ieee.h"
#include "core/noise.h"

namespace torchq {

// A sign, an exponent and a mantissa, with subnormals. It saturates, and rounds ties to even.
struct Minifloat {
  int bits, mantissa_bits;
  int least_exponent;  // of a normal number
  float largest;
  bool has_infinity = false;

  template <class V>
  TORCHQ_INLINE V level(V ratio) const {
    const V nearest = round(saturated(ratio));
    return ratio == ratio ? with_sign_of(ratio, nearest) : ratio;
  }

  template <class V>
  TORCHQ_INLINE V random_level(V ratio, V noise) const {
    const V magnitude = saturated(ratio);
    const V chosen = either_neighbour(magnitude, round(magnitude), spacing(magnitude), noise);
    return ratio == ratio ? with_sign_of(ratio, chosen) : ratio;
  }

  template <class V>
  TORCHQ_INLINE BitsOf<V> code(V ratio) const {
    return code_in_low_byte(ratio) & 0xff;
  }

  // The other bytes are arbitrary. A type of fewer than 8 bits gives NaN the code of zero.
  template <class V>
  TORCHQ_INLINE BitsOf<V> code_in_low_byte(V ratio) const {
    using E = Ieee<V>;
    const int places = E::kMantissa - mantissa_bits;
    const V magnitude = saturated(ratio);
    // As in `round`, but the shifter's last bits start at the count of codes in lower binades.
    const auto adjustment =
        (typename E::Int{places} << E::kMantissa) - ((least_exponent + E::kBias) << mantissa_bits);
    const auto counter = (binade(magnitude) >> places) + (binade(magnitude) + adjustment);
    const auto sign = (bits_of(ratio) >> (E::kSize - bits)) & (1 << (bits - 1));
    const auto number = bits_of(magnitude + bit_cast<V>(counter)) | sign;
    return ratio == ratio ? number : BitsOf<V>{} + (bits == 8 ? 0x7f : 0);
  }

  template <class V>
  TORCHQ_INLINE V value(BitsOf<V> code) const {
    using E = Ieee<V>;
    using T = typename E::Scalar;
    const int sign = 1 << (bits - 1);
    const auto least = (least_exponent + E::kBias) << E::kMantissa;
    const V normal = bit_cast<V>(((code & (sign - 1)) << (E::kMantissa - mantissa_bits)) +
                                 (least - (typename E::Int{1} << E::kMantissa)));
    // A subnormal has been read with a leading one, and in too low a binade.
    const V finite = lesser(normal, normal + normal - bit_cast<T>(least));
    const auto infinity = BitsOf<V>{} + E::kExponent;
    const T overflow = has_infinity ? largest + spacing(largest) : 0;
    const V special = bit_cast<V>(finite == overflow ? infinity : infinity | E::kMagnitude);
    return with_sign_of(bit_cast<V>((code & sign) << (E::kSize - bits)),
                        finite > largest ? special : finite);
  }

  // The greatest ratio that would round to a level even without saturation.
  template <class T>
  TORCHQ_INLINE T reach() const {
    const T tie = largest + spacing(largest) / 2;
    return bit_cast<T>(bits_of(tie) - (code(largest) & 1));
  }

 private:
  // NaN becomes the largest.
  template <class V>
  TORCHQ_INLINE V saturated(V ratio) const {
    const typename Ieee<V>::Scalar top = largest;
    return bit_cast<V>(lesser(bits_of(magnitude_of(ratio)), BitsOf<V>{} + bits_of(top)));
  }

  // The bits of the power of two below. Subnormals share the lowest binade's spacing.
  template <class V>
  TORCHQ_INLINE BitsOf<V> binade(V magnitude) const {
    using E = Ieee<V>;
    return greater(bits_of(magnitude) & E::kExponent,
                   BitsOf<V>{} + ((least_exponent + E::kBias) << E::kMantissa));
  }

  template <class V>
  TORCHQ_INLINE V spacing(V magnitude) const {
    using E = Ieee<V>;
    return bit_cast<V>(binade(magnitude) - (typename E::Int{mantissa_bits} << E::kMantissa));
  }

  // Its last place is the spacing, so adding it rounds.
  template <class V>
  TORCHQ_INLINE V shifter(V magnitude) const {
    using E = Ieee<V>;
    const typename E::Int places = E::kMantissa - mantissa_bits;
    return bit_cast<V>(binade(magnitude) + (places << E::kMantissa));
  }

  template <class V>
  TORCHQ_INLINE V round(V magnitude) const {
    return (magnitude + shifter(magnitude)) - shifter(magnitude);
  }
};

constexpr Minifloat kE4M3{8, 3, -6, 448}, kE5M2{8, 2, -14, 57344, true}, kE2M1{4, 1, 0, 6};

struct LevelTable {
  alignas(64) float level[16];
  float boundary[16];  // halfway up from the level before
};

constexpr LevelTable table_of(const float (&levels)[16]) {
  LevelTable table{};
  for (int i = 0; i < 16; ++i) table.level[i] = levels[i];
  for (int i = 1; i < 16; ++i) table.boundary[i] = (levels[i - 1] + levels[i]) / 2;
  return table;
}

// Every 4-bit type decodes by its table.
enum TableIndex : uint8_t { kE2M1Table, kNf4Table, kIq4Table, kTableCount };

struct LevelTables {
  LevelTable at[kTableCount];
};

inline constexpr LevelTables kLevelTables{{
    table_of({0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6}),
    table_of({-1, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f,
              0, 0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f,
              0.72295684f, 1}),
    table_of({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}),
}};

// To encode, the levels must ascend. Ties go down, and NaN gets the code of zero.
//
// Memory::tables() is kLevelTables where the device can read it, and Memory::look_up(sixteen,
// index) takes an index of any type that BitsOf gives.
template <class Memory>
struct Tabulated {
  TableIndex index;

  template <class V>
  TORCHQ_INLINE V level(V ratio) const {
    const V nearest = value<V>(code(ratio));
    return ratio == ratio ? nearest : ratio;
  }

  template <class V>
  TORCHQ_INLINE V random_level(V ratio, V noise) const {
    const auto nearest = code(ratio), one = BitsOf<V>{} + 1;
    const V near = value<V>(nearest);
    const V far = value<V>(ratio > near ? lesser(nearest + one, 15 * one)
                                        : greater(nearest - one, BitsOf<V>{}));
    const V chosen = magnitude_of(ratio - near) > noise * magnitude_of(far - near) ? far : near;
    return ratio == ratio ? chosen : ratio;
  }

  template <class V>
  TORCHQ_INLINE BitsOf<V> code(V ratio) const {
    const V number = ratio == ratio ? ratio : V{};
    const float* boundary = Memory::tables().at[index].boundary;
    const BitsOf<V> half = number > boundary[8] ? BitsOf<V>{} + 8 : BitsOf<V>{};
    const BitsOf<V> quarter = number > Memory::look_up(boundary, half + 4) ? half + 4 : half;
    const BitsOf<V> pair = number > Memory::look_up(boundary, quarter + 2) ? quarter + 2 : quarter;
    return number > Memory::look_up(boundary, pair + 1) ? pair + 1 : pair;
  }

  template <class V>
  TORCHQ_INLINE V value(BitsOf<V> code) const {
    return Memory::look_up(Memory::tables().at[index].level, code & 15);
  }
};

}  // namespace torchq
