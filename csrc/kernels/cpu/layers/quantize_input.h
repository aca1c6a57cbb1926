// Quantizes the inputs of products. The codes are those that `quantize` would give.
#pragma once

#include "core/division.h"
#include "kernels/cpu/layers/epilogue.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Divides by one scale, for quotients that will be rounded to codes of 8 bits.
class Divisor {
 public:
  TORCHQ_INLINE explicit Divisor(float scale) : scale_(scale) {
#ifdef TORCHQ_X86
    is_ordinary_ = scale >= kLeastOrdinaryScale && scale <= kGreatestOrdinaryScale;
    reciprocal_ = 1 / scale;
    residual_ = __builtin_fmaf(-reciprocal_, scale, 1) / scale;
#endif
  }

  // For a finite x, or NaN.
  TORCHQ_INLINE F quotient(F x) const {
    if (!is_ordinary_) return x / scale_;
    const auto fma = [&](F a, F b, F c) TORCHQ_INLINE_LAMBDA { return multiply_add(a, b, c); };
    return divide_for_bytes(x, splat(reciprocal_), splat(residual_), fma);
  }

  // For an x that the scale was chosen from. Only a subnormal scale can put it beyond the codes.
  TORCHQ_INLINE F bounded_quotient(F x) const {
    return is_ordinary_ ? quotient(x) : bound(quotient(x), splat(-128.0f), splat(127.0f));
  }

 private:
  float scale_, reciprocal_ = 0, residual_ = 0;
  bool is_ordinary_ = false;
};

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

// Calls visit(first, lanes) for each vector of a block. The usual size is unrolled.
template <class Visit>
TORCHQ_INLINE void for_each_in_block(int size, Visit visit) {
  if (size != 64) return for_each_vector(0, size, visit);
#pragma GCC unroll 8
  for (int i = 0; i < 64; i += kWidth) visit(i, Whole{});
}

// Takes kWidth blocks at a time, so that one tree of shuffles finds all their magnitudes.
void round_blocks(const BlockJob& given, int64_t first_row, int64_t end_row) {
  const BlockJob job = given;
  const int64_t blocks = ceil_div(job.columns, job.block), end = end_row * blocks;
  int64_t next = first_row * job.columns, column = 0, row = first_row;
  F row_sum{};
  for (int64_t first = first_row * blocks; first < end; first += kWidth) {
    const int count = lesser<int64_t>(end - first, kWidth);
    int64_t edges[kWidth + 1];
    I magnitudes[kWidth];
    edges[0] = next;
    for (int b = 0; b < kWidth; ++b) {
      const int size = b < count ? lesser(job.block, job.columns - column) : 0;
      I greatest{};
      for_each_in_block(size, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        greatest = Greater{}(greatest, load_raw(job.input + next + i, lanes) & 0x7fffffff);
      });
      magnitudes[b] = greatest, edges[b + 1] = next += size;
      column = column + size == job.columns ? 0 : column + size;
    }
    float scales[kWidth];
    store_vector(scales, across_each(magnitudes, Greater{}));
#pragma GCC unroll 1
    for (float& scale : scales) scale = symmetric_scale(scale, 127.0f);
    memcpy(job.scales + first, scales, count * sizeof(float));

    for (int b = 0; b < count; ++b) {
      const Divisor divisor(scales[b]);
      const float* const input = job.input + edges[b];
      int8_t* const codes = job.codes + edges[b];
      // The codes of a block that held NaN are arbitrary, so their sum may wrap.
      U sum{};
      for_each_in_block(edges[b + 1] - edges[b], [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        const I rounded = nearest_int(divisor.bounded_quotient(load(input + i, lanes)));
        store_raw(codes + i, rounded, lanes);
        sum += U(rounded);
      });
      row_sum = multiply_add(__builtin_convertvector(I(sum), F), splat(scales[b]), row_sum);
      if (edges[b + 1] == (row + 1) * job.columns) {
        job.row_sums[row++] = across_lanes(row_sum, Add{})[0];
        row_sum = F{};
      }
    }
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
