// Chooses a linear kernel, for the instruction set whose simd/ header was included before this one.
#pragma once

#include "kernels/cpu/matmul.h"
#include "kernels/cpu/simd/dot_products.h"
#include "kernels/cpu/simd/reductions.h"
#include "kernels/cpu/tiling.h"

#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/matmul/gemm_packed.h"
#include "kernels/cpu/matmul/gemv_single.h"
#include "kernels/cpu/matmul/rotated.h"
#include "kernels/cpu/matmul/transpose.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class Fields>
LinearPlan plan_for(const LinearArgs& args) {
#ifdef TORCHQ_I8MM
  // With few rows, pairing the lines would cost what the wider products save.
  return args.rows <= 4 ? kDotprodProducts.plan_linear(args) : ManyRows<Fields>::plan(args);
#else
  if constexpr (Segments<Fields>::kInteger && kUnrollsRareCases) {
    if (SingleRow<Fields>::serves(args)) return SingleRow<Fields>::plan(args);
  }
  return args.rows <= FewRows<Fields>::kMostRows ? FewRows<Fields>::plan(args)
                                                 : ManyRows<Fields>::plan(args);
#endif
}

template <int bits, bool integer_input>
LinearPlan plan_for_width(const LinearArgs& args) {
  if constexpr (integer_input) {
    using Short = IntegerFields<bits, kShortRun>;
    // If even a short run's sums must be centred, a long run's don't fit.
    using Long = std::conditional_t<Short::kOverflows, Short, IntegerFields<bits, kRun>>;
    return args.weights.has_groups_of_multiple(kRun) ? plan_for<Long>(args) : plan_for<Short>(args);
  } else {
    return plan_for<StepFields<bits>>(args);
  }
}

template <bool integer_input>
LinearPlan plan_for_integers(const LinearArgs& args) {
  const int bits = args.weights.parameters.qtype.bits;
  return bits == 8   ? plan_for_width<8, integer_input>(args)
         : bits == 6 ? plan_for_width<6, integer_input>(args)
         : bits == 5 ? plan_for_width<5, integer_input>(args)
         : bits == 4 ? plan_for_width<4, integer_input>(args)
         : bits == 3 ? plan_for_width<3, integer_input>(args)
                     : plan_for_width<2, integer_input>(args);
}

LinearPlan plan_linear(const LinearArgs& args) {
  if (const QType& type = args.weights.parameters.qtype; type.is_rotated())
    return with_trellis_bits(type.bits,
                             [&](auto bits) { return RotatedProduct<bits>::plan(args); });
  if (args.has_integer_input()) {
    return args.weights.parameters.qtype.is_integer() ? plan_for_integers<true>(args)
                                                      : plan_for<UnevenFields>(args);
  }
#ifdef TORCHQ_AVXVNNI
  return kAvx2Products.plan_linear(args);
#elif defined(TORCHQ_I8MM)
  return kDotprodProducts.plan_linear(args);
#else
  const QType& qtype = args.weights.parameters.qtype;
#ifdef TORCHQ_X86
  if (args.may_round_input && args.input.dtype == Dtype::F32 && qtype.is_integer() &&
      qtype.bits == 8 && args.weights.has_groups_of_multiple(kRun)) {
    return plan_for<IntegerFields<8, kRun, true>>(args);
  }
#endif
  if (qtype.is_integer()) return plan_for_integers<false>(args);
  if (qtype.bits == 4) return plan_for<TableFields>(args);
  return qtype.float8 == Float8Dtype::E5M2 ? plan_for<Float8Fields<5>>(args)
                                           : plan_for<Float8Fields<4>>(args);
#endif
}

constexpr ProductKernels kProducts = {plan_linear, kWidth,         kPanelOutputs,   kPanelRows,
                                      adapt,       pack,           unpack_panel,    multiply_panel,
                                      rotate,      decode_rotated, transpose_floats};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
