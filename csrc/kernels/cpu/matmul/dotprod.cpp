#ifdef __aarch64__

#include "kernels/cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("arch=armv8.2-a+dotprod")

#define TORCHQ_DOTPROD
#include "kernels/cpu/simd/neon.h"

#include "kernels/cpu/matmul/plan.h"

#include "kernels/cpu/layers/all.h"

const torchq::cpu::ProductKernels torchq::cpu::kDotprodProducts = neon::kProducts;
const torchq::cpu::LayerKernels torchq::cpu::kNeonLayers = neon::kLayers;

TORCHQ_END_TARGET

#endif
