// The middle of a gated MLP.
#pragma once

#include "kernels/cpu/layers/activations.h"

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

void clamp_and_gate(float limit, float sharpness, const float* pairs, int64_t count,
                    float* output) {
  for (int64_t i = 0; i < count; i += kWidth) {
    const int lanes = lesser<int64_t>(count - i, kWidth);
    F gates{}, values{};
    const auto take = [&](int lane) TORCHQ_INLINE_LAMBDA {
      gates[lane] = pairs[2 * (i + lane)], values[lane] = pairs[2 * (i + lane) + 1];
    };
    if (lanes == kWidth) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kWidth; ++lane) take(lane);
    } else {
      for (int lane = 0; lane < lanes; ++lane) take(lane);
    }
    gates = gates > limit ? splat(limit) : gates;
    values = bound(values, splat(-limit), splat(limit));
    const F result = gates * sigmoid(gates * sharpness) * (values + 1);
    lanes == kWidth ? store(output + i, result, Whole{}) : store(output + i, result, lanes);
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
