#ifdef __x86_64__

#include "cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")

#include "cpu/simd/avx512.h"

#include "cpu/linear/plan.h"

torchq::cpu::LinearPlan torchq::cpu::plan_linear_vnni(const LinearArgs& args) {
  return avx512::plan_linear(args);
}

TORCHQ_END_TARGET

#endif
