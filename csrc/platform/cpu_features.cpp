#include "platform/cpu_features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace torchq::cpu {

CpuFeatures cpu_features() {
  CpuFeatures has;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the registers. Older clangs' lacks two features.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  __builtin_cpu_init();
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
  has.avx_vnni = has.avx2 && avx_vnni;
  has.avx512_vnni = __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = __builtin_cpu_supports("avx512bf16");
#elif defined(__APPLE__)
  const auto is_set = [](const char* name) {
    int value = 0;
    size_t bytes = sizeof(value);
    return sysctlbyname(name, &value, &bytes, nullptr, 0) == 0 && value != 0;
  };
  has.neon_dotprod = is_set("hw.optional.arm.FEAT_DotProd");
  has.neon_i8mm = has.neon_dotprod && is_set("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__)
  has.neon_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has.neon_i8mm = has.neon_dotprod && (getauxval(AT_HWCAP2) & HWCAP2_I8MM);
#endif
  return has;
}

}  // namespace torchq::cpu
