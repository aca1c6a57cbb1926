// What this CPU can run.
#pragma once

#include "core/portability.h"

namespace torchq::cpu {

struct CpuFeatures {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // F, BW, DQ and VL
  bool avx_vnni = false, avx512_vnni = false, avx512_bf16 = false;
  bool neon_dotprod = false, neon_i8mm = false;
};

TORCHQ_EXPORT CpuFeatures cpu_features();

}  // namespace torchq::cpu
