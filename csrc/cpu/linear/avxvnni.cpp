#ifdef __x86_64__

#include "cpu/simd/target.h"

// The one instruction that AVX-VNNI adds is written in assembly.
TORCHQ_BEGIN_TARGET("avx2,fma,f16c")

#define TORCHQ_AVXVNNI
#include "cpu/simd/avx2.h"

#include "cpu/linear/plan.h"

const torchq::cpu::ProductKernels torchq::cpu::kAvxVnniProducts = avx2::kProducts;

TORCHQ_END_TARGET

#endif
