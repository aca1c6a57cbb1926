// The CPU kernels of each instruction set, and which of them run.
#pragma once

#include <string>
#include <vector>

#include "core/portability.h"

namespace torchq::cpu {

struct Kernels;
struct ProductKernels;
struct LayerKernels;

// The best that the CPU supports, unless TORCHQ_ISA names one. Throws if that one can't run.
TORCHQ_EXPORT const Kernels& kernels();
TORCHQ_EXPORT const ProductKernels& product_kernels();
const LayerKernels& layer_kernels();

// Best first.
TORCHQ_EXPORT std::vector<std::string> supported_isas();
TORCHQ_EXPORT std::string current_isa();
TORCHQ_EXPORT void use_isa(const std::string& name);

}  // namespace torchq::cpu
