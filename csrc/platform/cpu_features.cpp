#include "platform/cpu_features.h"

#ifdef __x86_64__
#include <cpuinfo.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace torchq::cpu {

CpuFeatures cpu_features() {
  CpuFeatures has;
#ifdef __x86_64__
  // The library cpuinfo comes with torch. clang's own __builtin_cpu_supports lacks AVX-VNNI.
  cpuinfo_initialize();
  has.avx2 = cpuinfo_has_x86_avx2() && cpuinfo_has_x86_fma3() && cpuinfo_has_x86_f16c();
  has.avx512 = has.avx2 && cpuinfo_has_x86_avx512f() && cpuinfo_has_x86_avx512bw() &&
               cpuinfo_has_x86_avx512dq() && cpuinfo_has_x86_avx512vl();
  has.avx_vnni = has.avx2 && cpuinfo_has_x86_avxvnni();
  has.avx512_vnni = cpuinfo_has_x86_avx512vnni();
  has.avx512_bf16 = cpuinfo_has_x86_avx512bf16();
#elif defined(__aarch64__)
  has.neon_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has.neon_i8mm = has.neon_dotprod && (getauxval(AT_HWCAP2) & HWCAP2_I8MM);
#endif
  return has;
}

}  // namespace torchq::cpu
