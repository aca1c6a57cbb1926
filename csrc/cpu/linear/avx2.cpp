#ifdef __x86_64__

#include "cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/simd/avx2.h"

#include "cpu/linear/plan.h"

torchq::cpu::LinearPlan torchq::cpu::plan_linear_avx2(const LinearArgs& args) {
  return avx2::plan_linear(args);
}

TORCHQ_END_TARGET

#endif
