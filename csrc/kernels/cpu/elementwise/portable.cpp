#include <type_traits>

#include "kernels/cpu/simd/portable.h"

#include "kernels/cpu/elementwise/all.h"

const torchq::cpu::Kernels torchq::cpu::kPortableKernels = portable::kKernels;
