#include <initializer_list>
#include <type_traits>
#include <utility>

#include "cpu/simd/portable.h"

#include "cpu/linear/plan.h"

#include "cpu/layers/all.h"

const torchq::cpu::ProductKernels torchq::cpu::kPortableProducts = portable::kProducts;
const torchq::cpu::LayerKernels torchq::cpu::kPortableLayers = portable::kLayers;
