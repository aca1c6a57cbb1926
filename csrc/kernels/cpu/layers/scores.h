// The passes over a whole row of logits that choosing a token needs.
#pragma once

#include "kernels/cpu/layers/activations.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

void round_scores(float* scores, int64_t count, Dtype dtype) {
  if (dtype == Dtype::F32) return;
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(scores + i, rounded_to(load(scores + i, lanes), dtype), lanes);
  });
}

void rescale_scores(float* scores, int64_t count, float shift, float divisor) {
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(scores + i, (load(scores + i, lanes) - shift) / divisor, lanes);
  });
}

template <class Term, class Combine>
TORCHQ_INLINE void reduce_blocks(const float* scores, int count, float neutral, Term term,
                                 Combine combine, float* results) {
  for (int first = 0; first < count; first += kScoresInBlock) {
    F total = splat(neutral);
    const int end = lesser(first + kScoresInBlock, count);
    for_each_vector(first, end, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      F terms = term(load(scores + i, lanes));
      if constexpr (!std::is_same_v<decltype(lanes), Whole>)
        terms = lane_indices() < lanes ? terms : splat(neutral);
      total = combine(total, terms);
    });
    *results++ = across_lanes(total, combine)[0];
  }
}

void find_peaks(const float* scores, int64_t count, float* peaks) {
  const auto ranked = [&](F x)
                          TORCHQ_INLINE_LAMBDA { return x == x ? x : splat(__builtin_inff()); };
  reduce_blocks(scores, count, -__builtin_inff(), ranked, Greater{}, peaks);
}

void find_masses(const float* scores, int64_t count, float greatest, float* masses) {
  // Subnormal results would be slow.
  const auto mass = [=](F x) TORCHQ_INLINE_LAMBDA {
    return exponential(x - greatest < -80 ? splat(-88.0f) : x - greatest);
  };
  reduce_blocks(scores, count, 0, mass, Add{}, masses);
}

constexpr ScoreKernels kScores = {round_scores, rescale_scores, find_peaks, find_masses};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
