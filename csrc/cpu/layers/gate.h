// The middle of a gated MLP.
#pragma once

#include "cpu/layers/functions.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

void gate(Activation activation, const float* gates, const float* values, int64_t count,
          float* output) {
  const auto with = [&]<Activation chosen>() TORCHQ_INLINE_LAMBDA {
    if (activation != chosen) return;
    for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(output + i, activate<chosen>(load(gates + i, lanes)) * load(values + i, lanes), lanes);
    });
  };
  with.operator()<Activation::Silu>();
  with.operator()<Activation::GeluTanh>();
  with.operator()<Activation::Gelu>();
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
