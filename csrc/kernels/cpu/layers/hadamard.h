// Hadamard transforms, and the rotation of core/rotated.h.
#pragma once

#include "core/rotated.h"
#include "kernels/cpu/elementwise/parameters.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <int distance = 1>
TORCHQ_INLINE F hadamard_of_lanes(F x, int size) {
  if (distance >= size) return x;
  const F partner = F(shuffled<partner_lane<distance>>(I(x), I(x)));
  x = partner + F(U(x) ^ (U((lane_indices() & distance) != 0) & 0x80000000u));
  if constexpr (2 * distance < kWidth) return hadamard_of_lanes<2 * distance>(x, size);
  return x;
}

// Does the rounds that pair floats from `distance` apart up to `radix` times that.
template <int radix>
TORCHQ_INLINE void butterflies(float* x, int64_t count, int64_t distance) {
  for (float* block = x; block < x + count; block += radix * distance) {
    for (float* first = block; first < block + distance; first += kWidth) {
      F v[radix];
#pragma GCC unroll 8
      for (int i = 0; i < radix; ++i) v[i] = load(first + i * distance);
#pragma GCC unroll 3
      for (int step = 1; step < radix; step *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < radix; ++i) {
          if (i & step) continue;
          const F a = v[i], b = v[i + step];
          v[i] = a + b, v[i + step] = a - b;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < radix; ++i) store(first + i * distance, v[i]);
    }
  }
}

// Transforms each `size` of `count` floats, keeping their norm. That is its own inverse. `from` may
// be `to`.
TORCHQ_NOINLINE void hadamard(const float* from, int64_t count, int64_t size, float* to) {
  const float norm = 1 / __builtin_sqrtf(size);
  const int in_vector = lesser<int64_t>(size, kWidth);
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(to + i, hadamard_of_lanes(load(from + i, lanes) * norm, in_vector), lanes);
  });
  int64_t distance = kWidth;
  for (; 8 * distance <= size; distance *= 8) butterflies<8>(to, count, distance);
  if (4 * distance == size) butterflies<4>(to, count, distance);
  if (2 * distance == size) butterflies<2>(to, count, distance);
}

TORCHQ_NOINLINE void flip_signs(float* x, int64_t count) {
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(x + i, F(U(load(x + i, lanes)) ^ flips_sign(U(lane_indices() + i))), lanes);
  });
}

// Turns each pair into its sum and its difference, keeping their norm. That is its own inverse.
TORCHQ_NOINLINE void mix_pairs(float* first, float* second, int64_t count) {
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    const F a = load(first + i, lanes) * kRootOfHalf, b = load(second + i, lanes) * kRootOfHalf;
    store(first + i, a + b, lanes);
    store(second + i, a - b, lanes);
  });
}

TORCHQ_NOINLINE void scale_columns(const float* from, int64_t columns, const Parameter& scales,
                                   float* to) {
  constexpr int kAtOnce = 512;
  float factors[kAtOnce];
  for (int64_t first = 0; first < columns; first += kAtOnce) {
    const int count = lesser<int64_t>(columns - first, kAtOnce);
    read_or_share(scales, first, count, factors);
    for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(to + first + i, load(from + first + i, lanes) * load(factors + i, lanes), lanes);
    });
  }
}

[[maybe_unused]] void rotate(const float* from, int64_t columns, const Parameter& scales,
                             float* to) {
  const int64_t size = transform_size(columns);
  scale_columns(from, columns, scales, to);
  hadamard(to, size, size, to);
  if (size == columns) return;
  float* const last = to + (columns - size);
  flip_signs(last, size);
  hadamard(last, size, size, last);
  mix_pairs(to, to + size, columns - size);
}

TORCHQ_INLINE void unrotate(float* x, int64_t columns) {
  const int64_t size = transform_size(columns);
  if (float* const last = x + (columns - size); last != x) {
    mix_pairs(x, x + size, columns - size);
    hadamard(last, size, size, last);
    flip_signs(last, size);
  }
  hadamard(x, size, size, x);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
