#ifdef __x86_64__

#include "cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")

#include "cpu/simd/avx512.h"

#include "cpu/kernels/all.h"

const torchq::cpu::Kernels torchq::cpu::kAvx512Kernels = avx512::kKernels;

TORCHQ_END_TARGET

#endif
