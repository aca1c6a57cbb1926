#include <initializer_list>
#include <type_traits>
#include <utility>

#include "kernels/cpu/simd/portable.h"

#include "kernels/cpu/matmul/plan.h"

#include "kernels/cpu/layers/all.h"

const torchq::cpu::ProductKernels torchq::cpu::kPortableProducts = portable::kProducts;
const torchq::cpu::LayerKernels torchq::cpu::kPortableLayers = portable::kLayers;
