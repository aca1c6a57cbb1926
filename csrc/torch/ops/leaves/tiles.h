// Products with any quantized matrix: it is dequantized a tile of rows at a time, for ATen's
// kernels.
#pragma once

#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include "torch/ops/linear.h"

namespace torchq::leaves {

// Calls visit(first_row, values) for each tile. The matrix must not be empty.
template <class Backend, class Visit>
void for_each_tile(const Call& weights, const Blocks& blocks, int64_t columns, ScalarType dtype,
                   Visit visit) {
  const int64_t rows = weights.input.size(0);
  const int64_t band =
      blocks.extents()[0] == Blocks::kWhole ? 1 : lesser(blocks.extents()[0], rows);
  // Narrower tiles would have ATen spend more on each product's set-up than on its sums.
  constexpr int64_t kLeastRows = 64;
  const int64_t wanted = Backend::kDecodedTileElements / columns / kLeastRows * kLeastRows;
  const int64_t step = ceil_div(greater(wanted, kLeastRows), band) * band;
  if (step >= rows) return visit(0, decoded_matrix(weights, columns, dtype));
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = lesser(step, rows - first);
    const auto share = [&](const Tensor& parameter) {
      if (!varies_by_row(parameter, blocks)) return parameter;
      return parameter.narrow(0, first / band, ceil_div(count, band));
    };
    const OwnedCall tile = weights.transformed(weights.input.narrow(0, first, count), share);
    visit(first, decoded_matrix(tile, columns, dtype));
  }
}

// In both, x is a matrix, and has the dtype of the arithmetic and of the result.
template <class Backend>
Tensor linear_by_tiles(const Call& weights, const Blocks& blocks, const Tensor& x,
                       const Tensor& bias) {
  const int64_t outputs = weights.input.size(0);
  Tensor result;
  for_each_tile<Backend>(
      weights, blocks, x.size(1), x.scalar_type(), [&](int64_t first, const Tensor& tile) {
        const int64_t count = tile.size(0);
        Tensor part = at::linear(x, tile, bias.defined() ? bias.narrow(0, first, count) : bias);
        if (count == outputs) return void(result = std::move(part));
        if (first == 0) result = x.new_empty({x.size(0), outputs});
        result.narrow(1, first, count).copy_(part);
      });
  return result;
}

template <class Backend>
Tensor matmul_by_tiles(const Call& weights, const Blocks& blocks, const Tensor& x,
                       int64_t columns) {
  Tensor result;
  for_each_tile<Backend>(weights, blocks, columns, x.scalar_type(),
                         [&](int64_t first, const Tensor& tile) {
                           const Tensor part = x.narrow(1, first, tile.size(0));
                           result = first == 0 ? at::mm(part, tile) : result.addmm_(part, tile);
                         });
  return result;
}

}  // namespace torchq::leaves
