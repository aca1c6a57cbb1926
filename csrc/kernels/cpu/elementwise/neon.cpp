#ifdef __aarch64__

#include "kernels/cpu/simd/target.h"

#include "kernels/cpu/simd/neon.h"

#include "kernels/cpu/elementwise/all.h"

const torchq::cpu::Kernels torchq::cpu::kNeonKernels = neon::kKernels;

#endif
