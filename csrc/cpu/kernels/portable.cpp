#include <type_traits>

#include "cpu/simd/portable.h"

#include "cpu/kernels/all.h"

const torchq::cpu::Kernels torchq::cpu::kPortableKernels = portable::kKernels;
