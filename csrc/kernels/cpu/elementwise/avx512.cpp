#ifdef __x86_64__

#include "kernels/cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")

#include "kernels/cpu/simd/avx512.h"

#include "kernels/cpu/elementwise/all.h"

const torchq::cpu::Kernels torchq::cpu::kAvx512Kernels = avx512::kKernels;

TORCHQ_END_TARGET

#endif
