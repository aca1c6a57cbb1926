// The products of attention: each element of a row is broadcast against a line of a matrix.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// result = rows x matrix. With `kept`, each row of the earlier result is scaled by it and added.
template <class Element>
struct FloatProduct {
  const float* rows;
  int64_t row_stride, depth;
  const Element* matrix;
  int64_t line_stride;
  F* result;
  int64_t result_stride;  // in vectors
  const float* kept = nullptr;
};

// Takes `height` rows at a time. The last row stands in for any that are missing, so the result and
// `kept` need room for those.
template <int height, int vectors, class Element>
TORCHQ_NOINLINE void multiply_columns(const FloatProduct<Element> p, int first, int end,
                                      int64_t first_vector) {
  for (; first < end; first += height) {
    const float* rows[height];
    F sums[height][vectors];
    F* const result = p.result + first * p.result_stride + first_vector;
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) {
      rows[r] = p.rows + lesser(first + r, end - 1) * p.row_stride;
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v)
        sums[r][v] = p.kept ? result[r * p.result_stride + v] * p.kept[first + r] : F{};
    }
    const Element* line = p.matrix + first_vector * kWidth;
#pragma GCC unroll 1
    for (int64_t i = 0; i < p.depth; ++i, line += p.line_stride) {
      // Codes come straight from memory, where the next ones follow them.
      if constexpr (std::is_integral_v<Element>)
        prefetch<vectors * kWidth * sizeof(Element), Cache::Second>(line, 8192);
      if constexpr (height > vectors) {
        F elements[vectors];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) elements[v] = load(line + v * kWidth);
#pragma GCC unroll 8
        for (int r = 0; r < height; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < vectors; ++v)
            sums[r][v] = multiply_add(elements[v], splat(rows[r][i]), sums[r][v]);
        }
      } else {
        // This order holds fewer operands in registers.
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) {
          const F elements = load(line + v * kWidth);
#pragma GCC unroll 4
          for (int r = 0; r < height; ++r)
            sums[r][v] = multiply_add(elements, splat(rows[r][i]), sums[r][v]);
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) result[r * p.result_stride + v] = sums[r][v];
    }
  }
}

// A matrix of codes must be an even number of vectors wide.
template <int height = kPanelRows, class Element>
TORCHQ_INLINE void multiply_floats(const FloatProduct<Element>& product, int first, int end,
                                   int64_t vectors) {
  constexpr int kMostVectors = 4 * height <= kPanelRows * kPanelVectors ? 4 : 2;
  int64_t v = 0;
  for (; v + kMostVectors <= vectors; v += kMostVectors)
    multiply_columns<height, kMostVectors>(product, first, end, v);
  for (; v + 2 <= vectors; v += 2) multiply_columns<height, 2>(product, first, end, v);
  if constexpr (std::is_same_v<Element, float>) {
    if (v < vectors) multiply_columns<height, 1>(product, first, end, v);
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
