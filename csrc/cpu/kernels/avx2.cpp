#ifdef __x86_64__

#include "cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/simd/avx2.h"

#include "cpu/kernels/all.h"

const torchq::cpu::Kernels torchq::cpu::kAvx2Kernels = avx2::kKernels;

TORCHQ_END_TARGET

#endif
