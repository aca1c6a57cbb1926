#include "kernels/registry.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/matmul.h"
#include "platform/cpu_features.h"

namespace torchq::cpu {
namespace {

// The kernels that serve one kind of CPU.
struct Isa {
  const char* name;
  const Kernels* elementwise;
  const ProductKernels* products;
  const LayerKernels* layers;
};

// Products need VNNI or NEON's dot product. A CPU that lacks it gets the next best ones.
std::vector<Isa> find_supported() {
  std::vector<Isa> sets;
  [[maybe_unused]] const CpuFeatures has = cpu_features();
#ifdef __x86_64__
  if (has.avx512) {
    sets.push_back({"avx512", &kAvx512Kernels, has.avx512_vnni ? &kAvx512Products : &kAvx2Products,
                    has.avx512_vnni ? &kAvx512Layers : &kAvx2Layers});
  }
  if (has.avx_vnni) sets.push_back({"avxvnni", &kAvx2Kernels, &kAvxVnniProducts, &kAvx2Layers});
  if (has.avx2) sets.push_back({"avx2", &kAvx2Kernels, &kAvx2Products, &kAvx2Layers});
#endif
#ifdef __aarch64__
  if (has.neon_i8mm) sets.push_back({"i8mm", &kNeonKernels, &kI8mmProducts, &kNeonLayers});
  sets.push_back({"neon", &kNeonKernels, has.neon_dotprod ? &kDotprodProducts : &kPortableProducts,
                  has.neon_dotprod ? &kNeonLayers : &kPortableLayers});
#endif
  sets.push_back({"portable", &kPortableKernels, &kPortableProducts, &kPortableLayers});
  return sets;
}

// Never destroyed, because other threads may still run kernels while the process exits.
const std::vector<Isa>& supported = *new std::vector<Isa>(find_supported());
std::atomic<const Isa*> chosen{nullptr};

const Isa* named(const std::string& name) {
  std::string choices;
  for (const Isa& set : supported) {
    if (name == set.name) return &set;
    choices += (choices.empty() ? "" : ", ") + std::string(set.name);
  }
  throw std::runtime_error("torchq: TORCHQ_ISA must be an instruction set that this CPU runs (" +
                           choices + "), but got '" + name + "'");
}

const Isa& current() {
  if (!chosen) {
    const char* forced = std::getenv("TORCHQ_ISA");
    chosen = forced && *forced ? named(forced) : &supported.front();
  }
  return *chosen;
}

}  // namespace

const Kernels& kernels() { return *current().elementwise; }
const ProductKernels& product_kernels() { return *current().products; }
const LayerKernels& layer_kernels() { return *current().layers; }

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& set : supported) names.emplace_back(set.name);
  return names;
}

std::string current_isa() { return current().name; }

void use_isa(const std::string& name) { chosen = named(name); }

}  // namespace torchq::cpu
