// Layer norms and RMS norms.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class Term>
TORCHQ_INLINE F mean_of(int count, Term term) {
  F sums[2] = {};
  int i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) {
    sums[0] += term(i, Whole{}), sums[1] += term(i + kWidth, Whole{});
  }
  for_each_vector(i, count, [&](int j, auto lanes) TORCHQ_INLINE_LAMBDA {
    sums[0] += first_lanes(term(j, lanes), lanes);
  });
  return across_lanes(sums[0] + sums[1], Add{}) / static_cast<float>(count);
}

// The variance comes from a second pass, which keeps it exact for any mean.
void layer_norm(const NormJob& given, int64_t first_row, int64_t end_row) {
  const NormJob job = given;
  for (int64_t row = first_row; row < end_row; ++row) {
    const float* input = job.input + row * job.columns;
    const F mean = mean_of(job.columns, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      return load(input + i, lanes);
    });
    const F variance = mean_of(job.columns, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      const F deviation = load(input + i, lanes) - mean;
      return deviation * deviation;
    });
    const float factor = 1 / __builtin_sqrtf(variance[0] + job.epsilon);
    for_each_vector(0, job.columns, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      F value = (load(input + i, lanes) - mean) * factor;
      if (job.weight) value *= load(job.weight + i, lanes);
      if (job.bias) value += load(job.bias + i, lanes);
      store(job.output + row * job.columns + i, value, lanes);
    });
  }
}

TORCHQ_NOINLINE void rms_norm(const RmsNorm& norm, const float* input, int64_t count,
                              float* output) {
  const F mean_square = mean_of(count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    return load(input + i, lanes) * load(input + i, lanes);
  });
  const float factor = 1 / __builtin_sqrtf(mean_square[0] + norm.epsilon), shift = norm.shift;
  as_values(norm.weight, [&](const auto* weight) {
    for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(output + i, load(input + i, lanes) * factor * (load(weight + i, lanes) + shift), lanes);
    });
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
