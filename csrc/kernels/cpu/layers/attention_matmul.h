// The products of attention: each lane of a row is broadcast against a line of a page.
//
// On x86 a lane is a pair of int16 codes, which are multiplied at twice the rate of floats. Other
// processors have no such instruction, and turn the page's codes into floats.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

#ifdef TORCHQ_X86
constexpr bool kMultipliesCodes = true;
#else
constexpr bool kMultipliesCodes = false;
#endif

template <class Element>
constexpr bool kIsCode = std::is_integral_v<Element>;

// How many elements a lane of the rows has, when the page is of this type.
template <class Element>
constexpr int kInLane = kIsCode<Element> && kMultipliesCodes ? 2 : 1;

template <class Code>
using CodePair = std::conditional_t<sizeof(Code) == 1, int16_t, int32_t>;

// With keys, result = (rows x matrix) * factors * column_scales.
// With values, result = (rows x matrix) * factors + result * kept.
struct PageProduct {
  const float* const* rows;
  int first_lane, end_lane;
  const void* matrix;
  int64_t columns;
  F* result;
  int64_t result_stride;  // in vectors
  const float *factors, *column_scales, *kept;
  const uint8_t* next;  // a matrix to prefetch, or null
};

// The vector at `column` of the line that a row's `lane` multiplies.
template <class Element>
TORCHQ_INLINE auto load_line(const void* matrix, int64_t columns, int64_t lane, int64_t column) {
  if constexpr (!kIsCode<Element>) {
    return load(static_cast<const float*>(matrix) + lane * columns + column);
  } else if constexpr (kMultipliesCodes) {
    const auto* pairs = static_cast<const CodePair<Element>*>(matrix) + lane * columns + column;
    if constexpr (sizeof(Element) == 2) return load_vector<Words>(pairs);
#ifdef TORCHQ_X86
    if constexpr (sizeof(Element) == 1)
      return load_widened(reinterpret_cast<const uint8_t*>(pairs));
#endif
  } else {
    constexpr int kBits = 8 * sizeof(Element);
    const auto* pairs = static_cast<const CodePair<Element>*>(matrix) + lane / 2 * columns + column;
    const U at_top = U(load_raw(pairs, Whole{})) << static_cast<int>(32 - kBits - lane % 2 * kBits);
    return __builtin_convertvector(I(at_top) >> (32 - kBits), F);
  }
}

template <class Element, int height, int vectors>
TORCHQ_NOINLINE void multiply_panel(const PageProduct& p, int first, int64_t first_vector,
                                    const uint8_t* next) {
  using Line = decltype(load_line<Element>(nullptr, 0, 0, 0));
  constexpr int kLaneBytes = kInLane<Element> * sizeof(Element);
  std::conditional_t<kInLane<Element> == 2, I, F> sums[height][vectors] = {};
  const float* rows[height];
#pragma GCC unroll 8
  for (int r = 0; r < height; ++r) rows[r] = p.rows[first + r];
  const int64_t columns = p.columns, end_lane = p.end_lane;
  const void* const matrix = p.matrix;
  if (p.first_lane >= end_lane) __builtin_unreachable();
#pragma GCC unroll 1
  for (int64_t i = p.first_lane; i < end_lane; ++i) {
    if (kIsCode<Element> && next) {
      prefetch<vectors * kWidth * kLaneBytes, Cache::Second>(
          next, (first_vector * end_lane + i * vectors) * kWidth * kLaneBytes);
    }
    Line line[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v)
      line[v] = load_line<Element>(matrix, columns, i, (first_vector + v) * kWidth);
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) {
      const Line lanes = kInLane<Element> == 2 ? Line(splat(load_vector<int32_t>(rows[r] + i)))
                                               : Line(splat(rows[r][i]));
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[r][v] = add_products(sums[r][v], lanes, line[v]);
    }
  }
  const int64_t stride = p.result_stride;
  F* const result = p.result + first * stride + first_vector;
  const float* const factors = p.factors + first;
  const auto finish = [&](auto combine) TORCHQ_INLINE_LAMBDA {
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) {
      const float factor = factors[r];
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v)
        result[r * stride + v] = combine(__builtin_convertvector(sums[r][v], F) * factor, r, v);
    }
  };
  if (p.kept) {
    float kept[height];
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) kept[r] = p.kept[first + r];
    finish([&](F x, int r, int v) TORCHQ_INLINE_LAMBDA {
      return multiply_add(result[r * stride + v], splat(kept[r]), x);
    });
  } else {
    F scales[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v)
      scales[v] = load(p.column_scales + (first_vector + v) * kWidth);
    finish([&](F x, int, int v) TORCHQ_INLINE_LAMBDA { return x * scales[v]; });
  }
}

// Takes `height` rows at a time, and leaves the rest to lower panels.
template <class Element, int vectors, int height>
TORCHQ_INLINE void multiply_columns(const PageProduct& p, int first, int end, int first_vector,
                                    const uint8_t* next) {
  for (; first + height <= end; first += height, next = nullptr)
    multiply_panel<Element, height, vectors>(p, first, first_vector, next);
  constexpr int kLower = height > kPanelRows ? 4 : kUnrollsRareCases ? height - 1 : 1;
  if constexpr (height > 1) {
    if (first < end) multiply_columns<Element, vectors, kLower>(p, first, end, first_vector, next);
  }
}

// Computes the rows from `first` to `end`, in a range of the result's vectors.
template <class Element>
TORCHQ_NOINLINE void multiply_page(const PageProduct& p, int first, int end, int v,
                                   int end_vector) {
  constexpr int kHeight = kUnrollsRareCases || !kIsCode<Element> ? kPanelRows : 1;
  // Where registers are few, only the lowest panels can be four vectors wide.
  constexpr int kWideHeight = kPanelVectors == 4 || kHeight == 1 ? kHeight : 2;
  for (; (kPanelVectors == 4 || end - first <= kWideHeight) && v + 4 <= end_vector; v += 4)
    multiply_columns<Element, 4, kWideHeight>(p, first, end, v, p.next);
  for (; v + 2 <= end_vector; v += 2)
    multiply_columns<Element, 2, kHeight>(p, first, end, v, p.next);
  // It takes eight sums to hide the latency of the products.
  if (v < end_vector) multiply_columns<Element, 1, kHeight == 1 ? 1 : 8>(p, first, end, v, p.next);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
