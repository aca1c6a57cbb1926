#ifdef __aarch64__

#include "kernels/cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm")

#define TORCHQ_DOTPROD
#define TORCHQ_I8MM
#include "kernels/cpu/simd/neon.h"

#include "kernels/cpu/matmul/plan.h"

const torchq::cpu::ProductKernels torchq::cpu::kI8mmProducts = neon::kProducts;

TORCHQ_END_TARGET

#endif
