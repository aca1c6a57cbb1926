#ifdef __x86_64__

#include "kernels/cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx2,fma,f16c")

#include "kernels/cpu/simd/avx2.h"

#include "kernels/cpu/matmul/plan.h"

#include "kernels/cpu/layers/all.h"

const torchq::cpu::ProductKernels torchq::cpu::kAvx2Products = avx2::kProducts;
const torchq::cpu::LayerKernels torchq::cpu::kAvx2Layers = avx2::kLayers;

TORCHQ_END_TARGET

#endif
