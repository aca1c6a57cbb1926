#include "cpu/isa.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include "cpu/kernels.h"
#include "cpu/linear.h"

namespace torchq::cpu {
namespace {

// The kernels that serve one kind of CPU.
struct Isa {
  const char* name;
  const Kernels* elementwise;
  const ProductKernels* products;
  const LayerKernels* layers;
};

#ifdef __x86_64__
// Older compilers' __builtin_cpu_supports doesn't know this one.
bool has_avx_vnni() {
  unsigned eax = 0, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}
#endif

// Products need VNNI or NEON's dot product. A CPU that lacks it gets the next best ones.
std::vector<Isa> find_supported() {
  std::vector<Isa> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every CPU that has AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    const bool vnni = __builtin_cpu_supports("avx512vnni");
    sets.push_back({"avx512", &kAvx512Kernels, vnni ? &kAvx512Products : &kAvx2Products,
                    vnni ? &kAvx512Layers : &kAvx2Layers});
  }
  if (avx2 && has_avx_vnni()) {
    sets.push_back({"avxvnni", &kAvx2Kernels, &kAvxVnniProducts, &kAvx2Layers});
  }
  if (avx2) sets.push_back({"avx2", &kAvx2Kernels, &kAvx2Products, &kAvx2Layers});
#endif
#ifdef __aarch64__
  const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  sets.push_back({"neon", &kNeonKernels, dotprod ? &kDotprodProducts : &kPortableProducts,
                  dotprod ? &kNeonLayers : &kPortableLayers});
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
