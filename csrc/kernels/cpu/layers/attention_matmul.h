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

// result = result * kept + (rows x matrix) * factors, or without `kept` just the second term.
struct PageProduct {
  const float* rows;
  int64_t row_stride;
  int first_lane, end_lane;
  const void* matrix;
  int64_t columns;
  F* result;
  int64_t result_stride;  // in vectors
  const float *factors, *kept;
  const uint8_t* next;  // what the product after this one will read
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
TORCHQ_NOINLINE void multiply_panels(const PageProduct& p, int first, int end, int first_vector) {
  using Line = decltype(load_line<Element>(nullptr, 0, 0, 0));
  constexpr int kStepBytes = kInLane<Element> * vectors * kWidth * sizeof(Element);
  const int64_t row_stride = p.row_stride, columns = p.columns, end_lane = p.end_lane;
  const void* const matrix = p.matrix;
  for (; first < end; first += height) {
    std::conditional_t<kInLane<Element> == 2, I, F> sums[height][vectors] = {};
    const float* const rows = p.rows + first * row_stride;
#pragma GCC unroll 1
    for (int64_t i = p.first_lane; i < end_lane; ++i) {
      // Few rows wait for memory, and many for arithmetic.
      if constexpr (kIsCode<Element> && height < kPanelRows) {
        prefetch<kStepBytes, Cache::Second>(
            p.next, (i * columns + first_vector * kWidth) * kInLane<Element> * sizeof(Element));
      }
      Line line[vectors];
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v)
        line[v] = load_line<Element>(matrix, columns, i, (first_vector + v) * kWidth);
#pragma GCC unroll 8
      for (int r = 0; r < height; ++r) {
        const Line lanes = Line(splat(load_vector<int32_t>(rows + r * row_stride + i)));
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) sums[r][v] = add_products(sums[r][v], lanes, line[v]);
      }
    }
    const int64_t stride = p.result_stride;
    F* const result = p.result + first * stride + first_vector;
    const float *const factors = p.factors + first, *const kept = p.kept;
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) {
      const F factor = splat(factors[r]), keep = splat(kept ? kept[first + r] : 0.0f);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) {
        const F term = __builtin_convertvector(sums[r][v], F) * factor;
        F& total = result[r * stride + v];
        total = kept ? multiply_add(total, keep, term) : term;
      }
    }
  }
}

template <class Element, int height>
TORCHQ_INLINE void multiply_rows(const PageProduct& p, int first, int end, int v, int end_vector) {
  if constexpr (kPanelVectors == 4) {
    for (; v + 4 <= end_vector; v += 4) multiply_panels<Element, height, 4>(p, first, end, v);
  }
  for (; v + 2 <= end_vector; v += 2) multiply_panels<Element, height, 2>(p, first, end, v);
  if (v < end_vector) multiply_panels<Element, height, 1>(p, first, end, v);
}

// Computes the rows from `first` to `end`, in a range of the result's vectors.
template <class Element>
TORCHQ_NOINLINE void multiply_page(const PageProduct& p, int first, int end, int v,
                                   int end_vector) {
  if constexpr (kUnrollsRareCases || !kIsCode<Element>) {
    if (const int whole = first + (end - first) / kPanelRows * kPanelRows; first < whole)
      multiply_rows<Element, kPanelRows>(p, first, whole, v, end_vector), first = whole;
  }
  if constexpr (kUnrollsRareCases) {
    if (end - first == 3 || end - first == 5)
      multiply_rows<Element, 3>(p, first, first + 3, v, end_vector), first += 3;
    if (end - first >= 2) return multiply_rows<Element, 2>(p, first, end, v, end_vector);
  }
  if (first < end) multiply_rows<Element, 1>(p, first, end, v, end_vector);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
