// Pooling bags of a quantized table's rows: its arguments and checks.
#pragma once

#include <vector>

#include "torch/ops/linear.h"

namespace torchq {

// The operands of embedding_bag, all borrowed. Each of `offsets` is where a bag starts among the
// `indices`. Without offsets, each row of the indices is a bag.
struct BagCall {
  const Call& table;
  const Tensor& indices;
  const OptionalTensor &offsets, &per_sample_weights;
  int64_t columns;
  ScalarType dtype;
  std::string_view mode;
  bool include_last_offset;
  std::optional<int64_t> padding_idx;

  c10::SymInt bags() const;
  // The row that bags leave out, counted from the first. It is -1 if there is none.
  c10::SymInt padding_row() const;
};

template <class Result, Result (*function)(const BagCall&)>
struct Flat<function> {
  static Result call(const Tensor& indices, const OptionalTensor& offsets, const Tensor& codes,
                     const Tensor& scale, const OptionalTensor& zero_point, std::string_view qtype,
                     Axis axis, BlockSize block_size, const OptionalTensor& offset,
                     const OptionalTensor& tensor_scale, int64_t columns, ScalarType dtype,
                     std::string_view mode, const OptionalTensor& per_sample_weights,
                     bool include_last_offset, std::optional<int64_t> padding_idx) {
    return function({{codes, scale, {qtype, axis, block_size}, zero_point, offset, tensor_scale},
                     indices,
                     offsets,
                     per_sample_weights,
                     columns,
                     dtype,
                     mode,
                     include_last_offset,
                     padding_idx});
  }
};

Checked check_bags(const BagCall& call);

// Returns where each bag starts and where the last one ends, having checked the offsets' values.
// The offsets must be on the CPU.
std::vector<int64_t> bag_edges(const BagCall& call);

// This is made of other ops, so it has every gradient and runs on every device.
Tensor composed_embedding_bag(const BagCall& call);

namespace leaf {

Tensor embedding_bag(const BagCall& call);

}  // namespace leaf
}  // namespace torchq
