#ifdef __x86_64__

#include "kernels/cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")

#include "kernels/cpu/simd/avx512.h"

#include "kernels/cpu/matmul/plan.h"

#include "kernels/cpu/layers/all.h"

const torchq::cpu::ProductKernels torchq::cpu::kAvx512Products = avx512::kProducts;
const torchq::cpu::LayerKernels torchq::cpu::kAvx512Layers = avx512::kLayers;

TORCHQ_END_TARGET

#endif
