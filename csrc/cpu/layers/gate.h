// The middle of a gated MLP.
#pragma once

#include "cpu/layers/functions.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <Activation activation>
void gate_with(const float* gates, const float* values, int64_t count, float* output) {
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(output + i, activate<activation>(load(gates + i, lanes)) * load(values + i, lanes),
          lanes);
  });
}

void gate(Activation activation, const float* gates, const float* values, int64_t count,
          float* output) {
  const auto chosen = activation == Activation::Silu   ? gate_with<Activation::Silu>
                      : activation == Activation::Gelu ? gate_with<Activation::Gelu>
                                                       : gate_with<Activation::GeluTanh>;
  chosen(gates, values, count, output);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
