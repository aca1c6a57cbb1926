// Finds the keys that a row of an attention mask hides.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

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

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
