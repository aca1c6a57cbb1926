// Transposes a floating matrix, so that its columns can be a product's rows.
#pragma once

#include "kernels/cpu/matmul/operands.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

[[maybe_unused]] void transpose_floats(Array matrix, int64_t rows, int64_t stride, int64_t columns,
                                       float* to) {
  // Both sides then move several whole cache lines of a row before they leave it.
  constexpr int kSquare = 64;
  as_values(matrix, [&](const auto* from) {
    for (int64_t left = 0; left < columns; left += kSquare) {
      const int width = lesser<int64_t>(columns - left, kSquare);
      for (int64_t top = 0; top < rows; top += kWidth) {
        const int height = lesser<int64_t>(rows - top, kWidth);
        for_each_vector(0, width, [&](int column, auto lanes) TORCHQ_INLINE_LAMBDA {
          F tile[kWidth];
#pragma GCC unroll 16
          for (int r = 0; r < kWidth; ++r) {
            const auto* const line = from + (top + lesser(r, height - 1)) * stride + left + column;
            prefetch<1, Cache::Second>(line, 2 * kWidth * stride * sizeof(*line));
            tile[r] = load(line, lanes);
          }
          transpose(tile);
          for (int c = 0; c < lesser(width - column, kWidth); ++c) {
            float* const place = to + (left + column + c) * rows + top;
            height == kWidth ? store(place, tile[c]) : store(place, tile[c], height);
          }
        });
      }
    }
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
