// Linear layers with floating weights, such as routers and adapters: dot products along their rows.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// The last row and the last output stand in for those beyond them.
template <int height, class Weight>
TORCHQ_NOINLINE void multiply_float_tile(const FloatLinearJob& job, const Weight* weights,
                                         int64_t row, int64_t output) {
  constexpr int kOutputs = 4;
  const float* inputs[height];
  const Weight* lines[kOutputs];
  for (int r = 0; r < height; ++r)
    inputs[r] = job.input + lesser(row + r, job.rows - 1) * job.columns;
  for (int o = 0; o < kOutputs; ++o)
    lines[o] = weights + lesser(output + o, job.outputs - 1) * job.columns;
  F sums[16] = {};
  for_each_vector(0, job.columns, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int o = 0; o < kOutputs; ++o) {
      const F weight = load(lines[o] + i, lanes);
#pragma GCC unroll 4
      for (int r = 0; r < height; ++r) {
        F& sum = sums[r * kOutputs + o];
        sum = multiply_add(load(inputs[r] + i, lanes), weight, sum);
      }
    }
  });
  float totals[16] = {}, bias[16] = {};
#pragma GCC unroll 4
  for (int i = 0; i < height * kOutputs; i += kWidth)
    store(totals + i, across_each(sums + i, Add{}));
  const int outputs = lesser<int64_t>(job.outputs - output, kOutputs);
  if (job.bias.data) read(job.bias + output, outputs, bias);
  for (int r = 0; r < lesser<int64_t>(job.rows - row, height); ++r) {
    for (int o = 0; o < outputs; ++o)
      job.output[(row + r) * job.output_stride + output + o] = totals[r * kOutputs + o] + bias[o];
  }
}

void float_linear(const FloatLinearJob& job) {
  constexpr int kHeight = kWidth == 16 ? 4 : 2;
  as_values(job.weights, [&](const auto* weights) {
    for (int64_t row = 0; row < job.rows; row += kHeight) {
      for (int64_t output = 0; output < job.outputs; output += 4) {
        row + 1 == job.rows ? multiply_float_tile<1>(job, weights, row, output)
                            : multiply_float_tile<kHeight>(job, weights, row, output);
      }
    }
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
