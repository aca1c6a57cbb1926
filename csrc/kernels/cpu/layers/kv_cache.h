// Writes keys and values to the pages of kernels/cpu/kv_cache.h, and reads them back.
#pragma once

#include "kernels/cpu/layers/norm.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Normalizes one query or key, and turns each pair of its elements by its token's angle.
TORCHQ_NOINLINE void position(const Positioning& p, int64_t token, const float* from, int width,
                              float* to) {
  if (p.norm.weight.data) {
    rms_norm(p.norm, from, width, to);
  } else {
    memcpy(to, from, width * sizeof(float));
  }
  const int half = p.rotary_width / 2;
  const float *cos = p.cos + token * p.rotary_width, *sin = p.sin + token * p.rotary_width;
  for_each_vector(0, half, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    const int j = half + i;
    const F first = load(to + i, lanes), second = load(to + j, lanes);
    store(to + i, first * load(cos + i, lanes) - second * load(sin + i, lanes), lanes);
    store(to + j, second * load(cos + j, lanes) + first * load(sin + j, lanes), lanes);
  });
}

template <int distance = 1>
TORCHQ_INLINE F hadamard_of_lanes(F x, int size) {
  if (distance >= size) return x;
  const F partner = F(shuffled<partner_lane<distance>>(I(x), I(x)));
  x = (lane_indices() & distance) == 0 ? partner + x : partner - x;
  if constexpr (2 * distance < kWidth) return hadamard_of_lanes<2 * distance>(x, size);
  return x;
}

// A few channels of a key can be a hundred times the others, which would leave those few codes of
// 8 bits. So keys and queries both go through a Hadamard transform, which spreads each channel over
// many and keeps their products. The transform is its own inverse. `x` is padded to whole vectors.
TORCHQ_NOINLINE void spread_outliers(const PageLayout& layout, F* x) {
  if (layout.code_bytes != 1) return;
  const int size = layout.width & -layout.width, vectors = ceil_div(layout.width, kWidth);
  const float norm = 1 / __builtin_sqrtf(size);
  for (int v = 0; v < vectors; ++v) x[v] = hadamard_of_lanes(x[v] * norm, size);
  for (int distance = 1; distance * kWidth < size; distance *= 2) {
    for (int v = 0; v < vectors; ++v) {
      if (v & distance) continue;
      const F a = x[v], b = x[v + distance];
      x[v] = a + b, x[v + distance] = a - b;
    }
  }
}

// Writes the codes of a padded line, and returns their scale. That is NaN if x is not finite.
template <class Code>
TORCHQ_INLINE float encode_line(const F* x, int vectors, Code* codes) {
  constexpr float kGreatestCode = sizeof(Code) == 1 ? 127 : 32767;
  I greatest{};
  for (int v = 0; v < vectors; ++v) greatest = Greater{}(greatest, I(x[v]) & 0x7fffffff);
  const float size = F(across_lanes(greatest, Greater{}))[0];
  const float scale = greater(size, 1e-30f) / kGreatestCode + (size - size), inverse = 1 / scale;
  for (int v = 0; v < vectors; ++v)
    store_raw(codes + v * kWidth, nearest_int(x[v] * inverse), Whole{});
  return scale;
}

template <class Code>
struct Page {
  TORCHQ_INLINE Page(const Pages& pages, int64_t index)
      : keys(reinterpret_cast<Code*>(pages[index])),
        values(reinterpret_cast<Code*>(pages[index] + pages.layout.values_at())),
        key_scales(reinterpret_cast<float*>(pages[index] + pages.layout.scales_at())),
        value_scales(key_scales + kPageTokens) {}

  Code *const keys, *const values;
  float *const key_scales, *const value_scales;
};

// Calls visit with a zero of the codes' type.
template <class Visit>
TORCHQ_INLINE void with_code_type(const PageLayout& layout, Visit visit) {
  layout.code_bytes == 1 ? visit(int8_t{}) : visit(int16_t{});
}

void write_cache(const Pages& pages, const Entries& entries, const Positioning& positioning,
                 int64_t first_token, int64_t end_token, float* scratch) {
  const int width = pages.layout.width, padded = pages.layout.padded_width();
  F* const line = reinterpret_cast<F*>(scratch);
  memset(scratch, 0, padded * sizeof(float));
  with_code_type(pages.layout, [&](auto code) {
    using Code = decltype(code);
    Code* const key = reinterpret_cast<Code*>(scratch + padded);
    for (int64_t token = first_token; token < end_token; ++token) {
      const Page<Code> page(pages, (entries.past + token) / kPageTokens);
      const int slot = (entries.past + token) % kPageTokens;
      position(positioning, token, entries.keys + token * entries.stride, width, scratch);
      spread_outliers(pages.layout, line);
      page.key_scales[slot] = encode_line(line, padded / kWidth, key);
      for (int i = 0; i < width; ++i) page.keys[i * kPageTokens + slot] = key[i];
      memcpy(scratch, entries.values + token * entries.stride, width * sizeof(float));
      page.value_scales[slot] = encode_line(line, padded / kWidth, page.values + slot * padded);
    }
  });
}

void read_cache(const Pages& pages, const Entries& entries, int64_t tokens, float* scratch) {
  const int width = pages.layout.width, padded = pages.layout.padded_width();
  memset(scratch, 0, padded * sizeof(float));
  with_code_type(pages.layout, [&](auto code) {
    using Code = decltype(code);
    for (int64_t token = 0; token < tokens; ++token) {
      const Page<Code> page(pages, (entries.past + token) / kPageTokens);
      const int slot = (entries.past + token) % kPageTokens;
#pragma GCC unroll 1
      for (int i = 0; i < width; ++i) {
        scratch[i] = page.keys[i * kPageTokens + slot] * page.key_scales[slot];
        entries.values[token * entries.stride + i] =
            page.values[slot * padded + i] * page.value_scales[slot];
      }
      spread_outliers(pages.layout, reinterpret_cast<F*>(scratch));
      memcpy(entries.keys + token * entries.stride, scratch, width * sizeof(float));
    }
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
