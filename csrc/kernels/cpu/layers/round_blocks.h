// Quantizes rows to int8, with a scale for each block. The codes are those that `quantize` gives.
#pragma once

#include "core/division.h"
#include "core/scales.h"
#include "kernels/cpu/elementwise/load_store.h"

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
        prefetch<sizeof(F)>(job.input + next + i, 4096);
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
