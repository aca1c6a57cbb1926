// Chooses a linear kernel, for the instruction set whose simd/ header was included before this one.
#pragma once

#include "cpu/linear.h"
#include "cpu/simd/products.h"
#include "cpu/simd/reductions.h"
#include "cpu/tiling.h"

#include "cpu/linear/few_rows.h"
#include "cpu/linear/many_rows.h"
#include "cpu/linear/packed.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class Fields>
LinearPlan plan_for(const LinearArgs& args) {
  return args.rows <= kFewRows ? FewRows<Fields>::plan(args) : ManyRows<Fields>::plan(args);
}

template <template <int> class Fields>
LinearPlan plan_for_integers(const LinearArgs& args) {
  const int bits = args.weights.parameters.qtype.bits;
  return bits == 8   ? plan_for<Fields<8>>(args)
         : bits == 4 ? plan_for<Fields<4>>(args)
                     : plan_for<Fields<2>>(args);
}

LinearPlan plan_linear(const LinearArgs& args) {
  if (args.has_integer_input()) return plan_for_integers<IntegerFields>(args);
#ifdef TORCHQ_AVXVNNI
  return kAvx2Products.plan_linear(args);
#else
  const QType& qtype = args.weights.parameters.qtype;
  if (qtype.is_integer()) return plan_for_integers<StepFields>(args);
  if (qtype.bits == 4) return plan_for<TableFields>(args);
  return qtype.float8 == Float8Dtype::E5M2 ? plan_for<Float8Fields<5>>(args)
                                           : plan_for<Float8Fields<4>>(args);
#endif
}

constexpr ProductKernels kProducts = {plan_linear, kWidth, kPanelOutputs, kPanelRows,
                                      adapt,       pack,   multiply_panel};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
