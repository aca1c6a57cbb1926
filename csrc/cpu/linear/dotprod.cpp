#ifdef __aarch64__

#include "cpu/simd/target.h"

TORCHQ_BEGIN_TARGET("arch=armv8.2-a+dotprod")

#define TORCHQ_DOTPROD
#include "cpu/simd/neon.h"

#include "cpu/linear/plan.h"

torchq::cpu::LinearPlan torchq::cpu::plan_linear_dotprod(const LinearArgs& args) {
  return neon::plan_linear(args);
}

TORCHQ_END_TARGET

#endif
