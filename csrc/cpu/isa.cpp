#include "cpu/isa.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include "cpu/kernels.h"
#include "cpu/linear.h"

namespace torchq::cpu {
namespace {

std::atomic<const Kernels*> chosen{nullptr};

#ifdef __aarch64__
const bool kHasDotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> sets;
#ifdef __x86_64__
  // Every CPU that has AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&kAvx512Kernels);
  }
  if (avx2) sets.push_back(&kAvx2Kernels);
#endif
#ifdef __aarch64__
  sets.push_back(&kNeonKernels);
#endif
  sets.push_back(&kPortableKernels);
  return sets;
}

const Kernels* named(const std::string& name) {
  std::string choices;
  for (const Kernels* set : supported()) {
    if (name == set->name) return set;
    choices += (choices.empty() ? "" : ", ") + std::string(set->name);
  }
  throw std::runtime_error("torchq: TORCHQ_ISA must be an instruction set that this CPU runs (" +
                           choices + "), but got '" + name + "'");
}

}  // namespace

const Kernels& kernels() {
  if (!chosen) {
    const char* forced = std::getenv("TORCHQ_ISA");
    chosen = forced && *forced ? named(forced) : supported().front();
  }
  return *chosen;
}

// The linear kernels also need VNNI or NEON's dot product. A CPU that lacks it gets those of the
// next best instruction set.
LinearPlan plan_linear(const LinearArgs& args) {
  [[maybe_unused]] const Kernels* set = &kernels();
#ifdef __x86_64__
  if (set == &kAvx512Kernels && __builtin_cpu_supports("avx512vnni")) return plan_linear_vnni(args);
  if (set != &kPortableKernels) return plan_linear_avx2(args);
#endif
#ifdef __aarch64__
  if (set == &kNeonKernels && kHasDotprod) return plan_linear_dotprod(args);
#endif
  return plan_linear_portable(args);
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Kernels* set : supported()) names.emplace_back(set->name);
  return names;
}

std::string current_isa() { return kernels().name; }

void use_isa(const std::string& name) { chosen = named(name); }

}  // namespace torchq::cpu
