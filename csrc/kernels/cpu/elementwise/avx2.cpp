#ifdef __x86_64__

#include "kernels/cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx2,fma,f16c")

#include "kernels/cpu/simd/avx2.h"

#include "kernels/cpu/elementwise/all.h"

const torchq::cpu::Kernels torchq::cpu::kAvx2Kernels = avx2::kKernels;

TORCHQ_END_TARGET

#endif
