#ifdef __aarch64__

#include "cpu/simd/target.h"

#include "cpu/simd/neon.h"

#include "cpu/kernels/all.h"

const torchq::cpu::Kernels torchq::cpu::kNeonKernels = neon::kKernels;

#endif
