// Finds each block's range.
//
// It compares the floats' bits as integers, where NaN is the largest magnitude and so can't be
// lost. The signed maximum is the most positive value; the unsigned maximum is the most negative.
#pragma once

#include "kernels/cpu/elementwise/fold.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

struct Greater {
  template <class V>
  TORCHQ_INLINE V operator()(V a, V b) const {
    return greater(a, b);
  }
};

// For a magnitude, `high` is the largest and `low` is not computed.
enum class Sought { Range, Magnitude, FiniteMagnitude };

template <Sought sought>
class RangeScan {
  static constexpr bool symmetric = sought != Sought::Range;

  // Whether short blocks have loops of their own.
  template <class T>
  static constexpr bool kUnrolls =
      kUnrollsRareCases || (kIsCommonFloat<T> && sought != Sought::FiniteMagnitude);

 public:
  RangeScan(const Strip& strip, Dtype input)
      : strip_(strip), width_(folds_in_registers(strip, input) ? 1 : kWidth) {
    high_.clear(strip, width_);
    if (!symmetric) low_.clear(strip, width_);
  }

  // Fetches the first half of what lies `lead` elements on, so that memory is busy meanwhile.
  template <class T>
  TORCHQ_NOINLINE void scan_row(const T* row, int columns, int64_t lead) {
    if (strip_.spread) {
      return for_each_vector(0, columns, [&](int i, auto count) TORCHQ_INLINE_LAMBDA {
        keep(i, Extremes(load(row + i, count)));
      });
    }
    if constexpr (kUnrolls<T>) {
      if (width_ == 1) {
        if (strip_.block == 16) return scan_short_blocks<16>(row, lead);
        return strip_.block == 32 ? scan_short_blocks<32>(row, lead)
                                  : scan_short_blocks<64>(row, lead);
      }
    }
    const int size = lesser<int64_t>(strip_.block, columns);
    int block = 0;
    if (size == 2 * kWidth) {
      for (; (block + 1) * size <= columns; ++block)
        keep(block * kWidth, of_pair(row + block * size));
    }
    for (int i = block * size; i < columns; ++block) {
      const int end = lesser(i + size, columns);
      Extremes extremes(F{});
      for (; i + 4 * kWidth <= end; i += 4 * kWidth) {
        prefetch<2 * kWidth * sizeof(T)>(row + (i >> 1), lead * sizeof(T));
        extremes = extremes | (of_pair(row + i) | of_pair(row + i + 2 * kWidth));
      }
      for_each_vector(i, end, [&](int at, auto count) TORCHQ_INLINE_LAMBDA {
        extremes = extremes | Extremes(load(row + at, count));
      });
      keep(block * kWidth, extremes);
      i = end;
    }
  }

  void finish(float* __restrict low, float* __restrict high) {
    const int blocks = strip_.blocks;
    high_.template fold<I>(strip_, width_, Greater{});
    memcpy(high, high_.lanes, blocks * sizeof(float));
    if (symmetric) return fill(low, blocks, 0.0f);
    low_.template fold<U>(strip_, width_, Greater{});
    for (int b = 0; b < blocks; ++b) low[b] = bit_cast<float>(greater(low_.lanes[b], 0x80000000u));
  }

 private:
  struct Extremes {
    I high;
    U low;

    TORCHQ_INLINE explicit Extremes(F x) : high(symmetric ? I(x) & 0x7fffffff : I(x)), low(U(x)) {
      if (sought == Sought::FiniteMagnitude) high = high < Ieee<F>::kExponent ? high : I{};
    }

    TORCHQ_INLINE Extremes(I high, U low) : high(high), low(low) {}

    TORCHQ_INLINE Extremes operator|(Extremes other) const {
      other.high = greater(high, other.high);
      other.low = greater(low, other.low);
      return other;
    }
  };

  template <class T>
  static TORCHQ_INLINE Extremes of_pair(const T* from) {
    return Extremes(load(from)) | Extremes(load(from + kWidth));
  }

  static bool folds_in_registers(const Strip& strip, Dtype input) {
    if (!(input == Dtype::F16 ? kUnrolls<Float16> : kUnrolls<float>)) return false;
    const bool common = strip.block == 16 || strip.block == 32 || strip.block == 64;
    return common && strip.columns % (strip.block * kWidth) == 0;
  }

  // The extremes of `blocks` blocks, each in kWidth / blocks neighbouring lanes.
  template <int size, int blocks, class T>
  static TORCHQ_INLINE Extremes of_blocks(const T* from) {
    if constexpr (blocks > 1) {
      const Extremes a = of_blocks<size, blocks / 2>(from),
                     b = of_blocks<size, blocks / 2>(from + size * blocks / 2);
      return Extremes(evens(a.high, b.high), U(evens(I(a.low), I(b.low)))) |
             Extremes(odds(a.high, b.high), U(odds(I(a.low), I(b.low))));
    } else if constexpr (size > kWidth) {
      return of_blocks<size / 2, 1>(from) | of_blocks<size / 2, 1>(from + size / 2);
    } else {
      return Extremes(load(from));
    }
  }

  template <int size, class T>
  TORCHQ_INLINE void scan_short_blocks(const T* row, int64_t lead) {
    for (int block = 0; block < strip_.blocks; block += kWidth) {
      if (lead) prefetch<size * kWidth / 2 * sizeof(T)>(row + block * size / 2, lead * sizeof(T));
      keep(block, of_blocks<size, kWidth>(row + block * size));
    }
  }

  TORCHQ_INLINE void keep(int lane, Extremes extremes) {
    high_.add(lane, extremes.high, Greater{});
    if (!symmetric) low_.add(lane, extremes.low, Greater{});
  }

  const Strip strip_;
  const int width_;  // lanes that each block accumulates in
  Accumulator<int32_t> high_;
  Accumulator<uint32_t> low_;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
