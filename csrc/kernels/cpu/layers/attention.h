// Attention in float32, for one head. Both of its products broadcast an element of a row against a
// line of a matrix, so the keys are transposed first:
//
//   scratch   | keys [width][keys] | values [keys][width] | scores [queries][keys] | results |
#pragma once

#include "kernels/cpu/layers/activations.h"
#include "kernels/cpu/layers/float_matmul.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

struct AttentionScratch {
  TORCHQ_INLINE AttentionScratch(const AttentionJob& job, float* scratch)
      // An odd number of vectors, so that the rows don't evict one another.
      : key_stride(ceil_div(job.keys, kWidth) | 1),
        value_stride(ceil_div(job.width, kWidth)),
        keys(reinterpret_cast<F*>(scratch)),
        values(keys + value_stride * kWidth * key_stride),
        scores(values + key_stride * kWidth * value_stride),
        results(scores + kQueriesInTask * key_stride) {}

  const int64_t key_stride, value_stride;  // in vectors
  F *const keys, *const values, *const scores, *const results;
};

void prepare_attention(const AttentionJob& job, float* scratch) {
  const AttentionScratch s(job, scratch);
  const int64_t padded = round_up(job.keys, kWidth);
  // The keys pass through the values' place, where they can be padded.
  for (int pass = 0; pass < 2; ++pass) {
    const float* from = pass == 0 ? job.key : job.value;
    for (int64_t row = 0; row < job.keys; ++row) {
      for_each_vector(0, job.width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        s.values[row * s.value_stride + i / kWidth] = load(from + row * job.stride + i, lanes);
      });
    }
    if (pass == 1) return;
    memset(s.values + job.keys * s.value_stride, 0,
           (padded - job.keys) * s.value_stride * sizeof(F));
    for (int64_t row = 0; row < padded; row += kWidth) {
      for (int64_t i = 0; i < job.width; i += 4) {
        F columns[4];
        load_transposed(reinterpret_cast<float*>(s.values + row * s.value_stride) + i,
                        s.value_stride * sizeof(F), columns);
        for (int c = 0; c < 4; ++c)
          s.keys[(i + c) * s.key_stride + row / kWidth] = columns[c] * job.scale;
      }
    }
  }
}

// Turns a row's first `visible` scores into exponentials, and returns what normalizes them. As in
// torch, a query that can see no key gives zeros.
TORCHQ_INLINE F soften(F* scores, const float* mask, int64_t visible, int64_t vectors) {
  const F lowest = splat(-__builtin_inff());
  F greatest = lowest, sum{};
  for_each_vector(0, visible, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    F& score = scores[i / kWidth];
    if (mask) score += load(mask + i, lanes);
    if constexpr (!std::is_same_v<decltype(lanes), Whole>)
      score = lane_indices() < lanes ? score : lowest;
    greatest = Greater{}(greatest, score);
  });
  greatest = across_lanes(greatest, Greater{});
  greatest = greatest == lowest ? F{} : greatest;
  int64_t v = 0;
  for (; v * kWidth < visible; ++v) {
    sum += scores[v] = softmax_weight(scores[v] - greatest);
  }
  for (; v < vectors; ++v) scores[v] = F{};
  sum = across_lanes(sum, Add{});
  return sum == 0 ? F{} : 1 / sum;
}

void attend(const AttentionJob& job, int64_t first_query, int queries, float* scratch) {
  const AttentionScratch s(job, scratch);
  const auto visible_to = [&](int r) TORCHQ_INLINE_LAMBDA {
    return job.is_causal ? lesser(first_query + r + 1, job.keys) : job.keys;
  };
  const int64_t keys = visible_to(queries - 1), vectors = ceil_div(keys, kWidth);
  multiply_floats(FloatProduct<float>{job.query + first_query * job.stride, job.stride, job.width,
                                      reinterpret_cast<float*>(s.keys), s.key_stride * kWidth,
                                      s.scores, s.key_stride},
                  0, queries, vectors);
  float factors[kQueriesInTask];
  for (int r = 0; r < queries; ++r) {
    const float* mask = job.mask ? job.mask + (first_query + r) * job.mask_stride : nullptr;
    factors[r] = soften(s.scores + r * s.key_stride, mask, visible_to(r), vectors)[0];
  }
  multiply_floats(FloatProduct<float>{reinterpret_cast<float*>(s.scores), s.key_stride * kWidth,
                                      keys, reinterpret_cast<float*>(s.values),
                                      s.value_stride * kWidth, s.results, s.value_stride},
                  0, queries, s.value_stride);
  for (int r = 0; r < queries; ++r) {
    for_each_vector(0, job.width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(job.output + (first_query + r) * job.stride + i,
            s.results[r * s.value_stride + i / kWidth] * factors[r], lanes);
    });
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
