// How elements are held in memory.
#pragma once

#include "core/portability.h"

namespace torchq {

enum class Dtype : uint8_t { F32, F64, F16, BF16, I8, U8, I16, U16, I32, I64 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

TORCHQ_INLINE bool is_floating(Dtype dtype) { return dtype <= Dtype::BF16; }

TORCHQ_INLINE int element_size(Dtype dtype) {
  switch (dtype) {
    case Dtype::I8:
    case Dtype::U8:
      return 1;
    case Dtype::F32:
    case Dtype::I32:
      return 4;
    case Dtype::F64:
    case Dtype::I64:
      return 8;
    default:
      return 2;
  }
}

// Elements whose type is known at run time. `data` is null for an absent argument.
struct Array {
  void* data = nullptr;
  Dtype dtype = Dtype::F32;

  TORCHQ_INLINE Array operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * element_size(dtype), dtype};
  }
};

}  // namespace torchq
