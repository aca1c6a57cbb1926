// Finds the keys that a row of an attention mask hides, and applies it to scores.
#pragma once

#include "kernels/cpu/layers/softmax.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

TORCHQ_INLINE I is_hidden_by(F bias, float greatest) { return greatest - bias >= kHidingBias; }

template <class T>
TORCHQ_INLINE MaskRow scan_row(const T* row, int keys, float greatest) {
  // The first index is negated, so that both ends are maxima.
  I first = splat(-keys), last = splat(-1), plain{};
  for_each_vector(0, keys, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    const I index = lane_indices() + i;
    I is_seen, is_plain;
    if constexpr (std::is_same_v<T, float>) {
      const F bias = load(row + i, lanes);
      is_seen = ~is_hidden_by(bias, greatest) & (index < keys), is_plain = is_seen & (bias == 0);
    } else {
      is_seen = is_plain = load_raw(row + i, lanes) != 0;
    }
    first = Greater{}(first, is_seen ? -index : splat(-keys));
    last = Greater{}(last, index | ~is_seen), plain -= is_plain;
  });
  const int end = across_lanes(last, Greater{})[0] + 1;
  const int begin = lesser(-across_lanes(first, Greater{})[0], end);
  return {begin, end, greatest, across_lanes(plain, Add{})[0] == end - begin};
}

MaskRow scan_mask(Array row, int keys) {
  if (row.dtype == Dtype::U8) return scan_row(static_cast<const uint8_t*>(row.data), keys, 0);
  const float* const biases = static_cast<const float*>(row.data);
  F greatest = splat(-__FLT_MAX__);
  for_each_vector(0, keys, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    greatest = Greater{}(greatest, lane_indices() < keys - i ? load(biases + i, lanes) : greatest);
  });
  return scan_row(biases, keys, across_lanes(greatest, Greater{})[0]);
}

// Sets each score from `begin` to `end` to change(score, slot), and hides the others. Returns their
// maxima by lane.
template <int vectors, class Change>
TORCHQ_INLINE F keep_scores(F* scores, int begin, int end, Change change) {
  const U places = U(lane_indices() - begin), count = U(splat(end - begin));
  F peak = splat(kHidden);
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) {
    const F score = change(scores[v], v * kWidth);
    peak = Greater{}(peak, scores[v] = places + v * kWidth < count ? score : splat(kHidden));
  }
  return peak;
}

// The same with a query's range and its mask of T, for scores that start at `token`.
template <int vectors, class T>
TORCHQ_INLINE F mask_scores(F* scores, const Query& query, int64_t token) {
  constexpr int kSlots = vectors * kWidth;
  const int begin = lesser<int64_t>(greater<int64_t>(query.begin - token, 0), kSlots);
  const int end = greater<int64_t>(lesser<int64_t>(query.end - token, kSlots), begin);
  if (!query.mask || begin == end)
    return keep_scores<vectors>(scores, begin, end, [&](F score, int) { return score; });
  // A mask can't be read before its first key, or after the last one that is seen.
  const T* mask = static_cast<const T*>(query.mask);
  T copy[kSlots];
  if (token < query.first_key) {
    memset(copy, 0, sizeof(copy));
    memcpy(copy + begin, mask + (token + begin - query.first_key), (end - begin) * sizeof(T));
  }
  mask = token < query.first_key ? copy : mask + (token - query.first_key);
  const float greatest = query.greatest_bias;
  return keep_scores<vectors>(scores, begin, end, [&](F score, int i) TORCHQ_INLINE_LAMBDA {
    if (i >= end) return score;
    const I bits = i + kWidth <= end ? load_raw(mask + i, Whole{}) : load_raw(mask + i, end - i);
    if constexpr (sizeof(T) == 1) return bits != 0 ? score : splat(kHidden);
    // The least float would overflow. This still swallows the score, as that does in torch.
    score = multiply_add(Greater{}(F(bits), splat(-2e38f)), splat(kLog2E), score);
    return is_hidden_by(F(bits), greatest) ? splat(kHidden) : score;
  });
}

template <int vectors, class T>
TORCHQ_NOINLINE void mask_rows(F* scores, const Query* queries, int count, int64_t token,
                               F* peaks) {
  for (int r = 0; r < count; ++r)
    peaks[r] = mask_scores<vectors, T>(scores + r * (kPageTokens / kWidth), queries[r], token);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
