// The types that values are quantized to.
#pragma once

#include "core/dtype.h"
#include "core/levels.h"

namespace torchq {

enum class Codec : uint8_t { Integer, Minifloat, Table, Trellis };

// How a type's scales are stored. core/scales.h has the rules that choose them.
enum class Scaling : uint8_t {
  Real,
  PowerOfTwo,  // an E8M0 byte
  Float8,      // an E4M3 byte, times a real scale for the whole tensor
  OfTensor,    // that real scale
  Steps,       // this and the next are in core/k_quants.h
  StepsAndDrops,
};

// torch's dtype for the codes of an 8-bit float.
enum class Float8Dtype : uint8_t { None, E4M3Fn, E5M2 };

struct QType {
  const char* name;
  int bits;
  bool is_signed;
  bool narrow = false;  // leaves out the lowest code
  Codec codec = Codec::Integer;
  Minifloat minifloat{};
  TableIndex table{};
  float largest = 0;  // the largest finite level
  Float8Dtype float8 = Float8Dtype::None;
  Scaling scaling = Scaling::Real;
  int block = 0;  // elements that share a one-byte scale
  bool is_k_quant = false;
  bool has_integer_levels = codec == Codec::Integer;

  TORCHQ_INLINE bool is_integer() const { return codec == Codec::Integer; }
  TORCHQ_INLINE bool is_rotated() const { return codec == Codec::Trellis; }
  // Whether only the ops on a stored matrix take it.
  TORCHQ_INLINE bool is_for_matrices() const { return is_rotated() || is_k_quant; }
  TORCHQ_INLINE bool has_super_blocks() const { return scaling >= Scaling::Steps; }
  TORCHQ_INLINE bool is_block_format() const { return block != 0; }

  // How many codes a stored row has. core/rotated.h says why that may be more than its columns.
  TORCHQ_INLINE int64_t stored_codes(int64_t columns) const {
    const int64_t mask = !is_rotated() ? 0 : bits % 2 ? 7 : bits % 4 ? 3 : 1;
    return (columns + mask) & ~mask;
  }

  TORCHQ_INLINE int64_t qmin() const { return is_signed ? narrow - half_levels() : 0; }
  TORCHQ_INLINE int64_t qmax() const { return (is_signed ? 1 : 2) * half_levels() - 1; }
  TORCHQ_INLINE int64_t half_levels() const { return int64_t{1} << (bits - 1); }

  // The smallest dtype that holds one code. Kernels see float8 as its bits.
  TORCHQ_INLINE Dtype storage() const {
    if (bits <= 8) return is_signed ? Dtype::I8 : Dtype::U8;
    if (bits <= 16) return is_signed ? Dtype::I16 : Dtype::U16;
    return Dtype::I32;
  }

  // The greatest magnitude of x / scale that has a gradient, for a type that isn't an integer.
  template <class T>
  TORCHQ_INLINE T reach() const {
    return codec == Codec::Table ? largest : minifloat.reach<T>();
  }
};

constexpr QType floating(const char* name, Minifloat format, TableIndex table = {}) {
  return {name, format.bits, false, false, Codec::Minifloat, format, table, format.largest};
}

constexpr QType float8(const char* name, Minifloat format, Float8Dtype dtype) {
  QType qtype = floating(name, format);
  qtype.float8 = dtype;
  return qtype;
}

constexpr QType tabulated(const char* name, TableIndex table) {
  return {name, 4, false, false, Codec::Table, {}, table, kLevelTables.at[table].level[15]};
}

constexpr QType scaled(QType element, Scaling scaling, int block) {
  element.scaling = scaling;
  element.block = block;
  return element;
}

// The traits of every type, which Python reads too. Names are looked up in this order, so the
// commonest come first.
inline constexpr QType kQTypes[] = {
    // clang-format off
    {"int8", 8, true}, {"uint8", 8, false}, {"int4", 4, true}, {"uint4", 4, false},
    {"int32", 32, true}, {"int16", 16, true}, {"uint16", 16, false},
    float8("float8_e4m3fn", kE4M3, Float8Dtype::E4M3Fn),
    float8("float8_e5m2", kE5M2, Float8Dtype::E5M2),
    floating("float4_e2m1", kE2M1, kE2M1Table),
    tabulated("nf4", kNf4Table),
    scaled(float8("mxfp8", kE4M3, Float8Dtype::E4M3Fn), Scaling::PowerOfTwo, 32),
    scaled(floating("mxfp4", kE2M1, kE2M1Table), Scaling::PowerOfTwo, 32),
    scaled(floating("nvfp4", kE2M1, kE2M1Table), Scaling::Float8, 16),
    {"int2", 2, true}, {"uint2", 2, false}, {"int3", 3, true}, {"uint3", 3, false},
    {"int5", 5, true}, {"uint5", 5, false}, {"int6", 6, true}, {"uint6", 6, false},
    {"int7", 7, true}, {"uint7", 7, false},
    // clang-format on
};

// The range ops' signed type. Only their gradients name it.
inline constexpr QType kNarrowInt8{"_narrow_int8", 8, true, true};

// Given this private type, choose_qparams returns nvfp4's tensor scale.
inline constexpr QType kTensorScale =
    scaled(floating("_nvfp4_tensor", kE2M1), Scaling::OfTensor, 0);

// Acts as either codec of core/levels.h, choosing between them at run time.
template <class Memory, class T = float>
struct AnyLevels {
  TORCHQ_INLINE explicit AnyLevels(const QType& qtype)
      : minifloat(qtype.minifloat),
        table{qtype.table},
        tabulated(qtype.codec == Codec::Table),
        reach(qtype.is_integer() ? 0 : qtype.reach<T>()) {}

  template <class V>
  TORCHQ_INLINE V level(V ratio) const {
    return tabulated ? table.level(ratio) : minifloat.level(ratio);
  }

  template <class V>
  TORCHQ_INLINE V random_level(V ratio, V noise) const {
    return tabulated ? table.random_level(ratio, noise) : minifloat.random_level(ratio, noise);
  }

  template <class V>
  TORCHQ_INLINE BitsOf<V> code(V ratio) const {
    return tabulated ? table.code(ratio) : minifloat.code(ratio);
  }

  template <class V>
  TORCHQ_INLINE V value(BitsOf<V> code) const {
    return minifloat.bits == 8 ? minifloat.value<V>(code) : table.template value<V>(code);
  }

  template <class V>
  TORCHQ_INLINE auto inside(V ratio) const {
    return magnitude_of(ratio) <= reach;
  }

  Minifloat minifloat;
  Tabulated<Memory> table;
  bool tabulated;
  T reach;
};

}  // namespace torchq
