#include <type_traits>
#include <utility>

#include "cpu/simd/portable.h"

#include "cpu/linear/plan.h"

torchq::cpu::LinearPlan torchq::cpu::plan_linear_portable(const LinearArgs& args) {
  return portable::plan_linear(args);
}
