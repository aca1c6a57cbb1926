#ifdef __x86_64__

#include "kernels/cpu/simd/target.h"

// The one instruction that AVX-VNNI adds is written in assembly.
TORCHQ_BEGIN_TARGET("avx2,fma,f16c")

#define TORCHQ_AVXVNNI
#include "kernels/cpu/simd/avx2.h"

#include "kernels/cpu/matmul/plan.h"

const torchq::cpu::ProductKernels torchq::cpu::kAvxVnniProducts = avx2::kProducts;

TORCHQ_END_TARGET

#endif
