// The floating arithmetic around a mixture of experts: its router's scores, and its weighted sum.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Four rows at once share the loads of the input. The last row stands in for those beyond it.
void multiply_floats(Array weights, int64_t rows, const float* input, int64_t columns,
                     float* output) {
  as_values(weights, [&](const auto* first) {
    for (int64_t row = 0; row < rows; row += 4) {
      F sums[4] = {};
      for_each_vector(0, columns, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        const F x = load(input + i, lanes);
#pragma GCC unroll 4
        for (int r = 0; r < 4; ++r) {
          const F weight = load(first + lesser(row + r, rows - 1) * columns + i, lanes);
          sums[r] += first_lanes(weight * x, lanes);
        }
      });
      for (int r = 0; r < lesser<int64_t>(rows - row, 4); ++r)
        output[row + r] = across_lanes(sums[r], Add{})[0];
    }
  });
}

void add_scaled(Array values, float factor, int64_t count, float* totals) {
  as_values(values, [&](const auto* first) {
    for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(totals + i,
            multiply_add(load(first + i, lanes), splat(factor), load(totals + i, lanes)), lanes);
    });
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
