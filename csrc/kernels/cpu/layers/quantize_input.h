// Quantizes the inputs of products. The codes are those that `quantize` would give.
#pragma once

#include "kernels/cpu/layers/epilogue.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Rounds to uint8, and remembers any NaN.
class Rounder {
 public:
  TORCHQ_INLINE explicit Rounder(Affine affine)
      : divisor_(affine.scale),
        zero_point_(affine.zero_point),
        low_(-affine.zero_point * affine.scale),
        high_((255 - affine.zero_point) * affine.scale) {}

  TORCHQ_INLINE I codes(F x) {
    const F steps = divisor_.quotient(bound(x, splat(low_), splat(high_)));
    check_ += steps;
    return (nearest_int(steps) + zero_point_) & 0xff;
  }

  TORCHQ_INLINE bool met_nan() const { return has_nan(check_); }

 private:
  const Divisor divisor_;
  const int32_t zero_point_;
  const float low_, high_;
  F check_{};
};

Extremes extremes(const float* values, int64_t count) {
  ExtremeLanes seen[2];
  int64_t i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) {
    seen[0].add(load(values + i));
    seen[1].add(load(values + i + kWidth));
  }
  for_each_vector(0, count - i, [&](int j, auto lanes) TORCHQ_INLINE_LAMBDA {
    seen[0].add(load(values + i + j, lanes));
  });
  seen[0].add(F(seen[1].greatest));
  seen[0].add(F(seen[1].least));
  return seen[0].total();
}

bool round(const float* values, int64_t count, Affine affine, uint8_t* codes) {
  Rounder rounder(affine);
  int64_t i = 0;
  for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
    const auto at = [&](int v) TORCHQ_INLINE_LAMBDA {
      return rounder.codes(load(values + i + v * kWidth));
    };
    store_vector(codes + i, low_bytes(at(0), at(1), at(2), at(3)));
  }
  for_each_vector(0, count - i, [&](int j, auto lanes) TORCHQ_INLINE_LAMBDA {
    store_raw(codes + i + j, rounder.codes(load(values + i + j, lanes)), lanes);
  });
  return rounder.met_nan();
}

// Four channels of a pixel share a lane, and then the lanes are transposed.
bool round_planes(const float* values, int64_t plane_stride, int64_t channels, int64_t pixels,
                  Affine affine, uint8_t* codes) {
  Rounder rounder(affine);
  for (int64_t channel = 0; channel < channels; channel += 4 * kWidth) {
    const int used = lesser<int64_t>(channels - channel, 4 * kWidth);
    U lanes[kWidth] = {};
    for (int64_t pixel = 0; pixel < pixels; pixel += kWidth) {
      const int count = lesser<int64_t>(pixels - pixel, kWidth);
      const float* from = values + channel * plane_stride + pixel;
      for (int first = 0; first < used; first += 4) {
        U joined{};
#pragma GCC unroll 4
        for (int c = 0; c < 4; ++c) {
          const float* plane = from + lesser(first + c, used - 1) * plane_stride;
          prefetch<64>(plane, 128);
          joined |= U(rounder.codes(count == kWidth ? load(plane) : load(plane, count))) << 8 * c;
        }
        lanes[first / 4] = joined;
      }
      uint8_t* to = codes + pixel * channels + channel;
      if (channels <= 4) {
        // Each store spills into the next pixels, which may be another thread's at the very end.
        const int spilling = lesser<int64_t>(count, greater<int64_t>(pixels - pixel - 3, 0));
        const auto* joined = reinterpret_cast<const uint8_t*>(lanes);
        for (int p = 0; p < spilling; ++p) memcpy(to + p * channels, joined + 4 * p, 4);
        for (int p = spilling; p < count; ++p) memcpy(to + p * channels, joined + 4 * p, channels);
        continue;
      }
      for (int p = 0; p < count; p += 4) {
        I rows[4];
        load_transposed(reinterpret_cast<const int32_t*>(lanes) + p, sizeof(U), rows);
        for (int i = 0; i < lesser(count - p, 4); ++i, to += channels) {
          used == sizeof(I) ? store_vector(to, rows[i]) : void(memcpy(to, rows + i, used));
        }
      }
    }
  }
  return rounder.met_nan();
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
