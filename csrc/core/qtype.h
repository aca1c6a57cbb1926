// The element types that values are quantized to.
#pragma once

#include "core/dtype.h"

namespace torchq {

struct QType {
  const char* name;
  int bits;
  bool is_signed;
  bool narrow = false;  // leaves out the lowest code

  TORCHQ_INLINE int64_t qmin() const { return is_signed ? narrow - half_levels() : 0; }
  TORCHQ_INLINE int64_t qmax() const { return (is_signed ? 1 : 2) * half_levels() - 1; }
  TORCHQ_INLINE int64_t half_levels() const { return int64_t{1} << (bits - 1); }

  // The smallest dtype that holds one code.
  TORCHQ_INLINE Dtype storage() const {
    if (bits <= 8) return is_signed ? Dtype::I8 : Dtype::U8;
    if (bits <= 16) return is_signed ? Dtype::I16 : Dtype::U16;
    return Dtype::I32;
  }
};

// Commonest first: names are looked up in this order.
inline constexpr QType kQTypes[] = {
    {"int8", 8, true},   {"uint8", 8, false}, {"int4", 4, true},     {"uint4", 4, false},
    {"int32", 32, true}, {"int16", 16, true}, {"uint16", 16, false}, {"int2", 2, true},
    {"uint2", 2, false}, {"int3", 3, true},   {"uint3", 3, false},   {"int5", 5, true},
    {"uint5", 5, false}, {"int6", 6, true},   {"uint6", 6, false},   {"int7", 7, true},
    {"uint7", 7, false},
};

// The range ops' signed type. Only their gradients name it.
inline constexpr QType kNarrowInt8{"_narrow_int8", 8, true, true};

}  // namespace torchq
