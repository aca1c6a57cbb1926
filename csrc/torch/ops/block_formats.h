// The leaf that chooses a block format's one-byte scales, and its checks.
#pragma once

#include "torch/ops/checks.h"

namespace torchq {

struct BlockFormatCall {
  const Tensor& x;
  const OptionalTensor& tensor_scale;
  std::string_view qtype;
  bool encodes;  // otherwise the codes that come back are empty
  bool packed;
  bool typed = false;  // otherwise codes and scales come back as their bits in uint8

  ScalarType code_dtype(const QType& type) const { return typed ? storage_of(type) : at::kByte; }
  ScalarType scale_dtype(const QType& type) const {
    return typed ? scale_storage_of(type) : at::kByte;
  }
};

template <TensorPair (*function)(const BlockFormatCall&)>
struct Flat<function> {
  static TensorPair call(const Tensor& x, const OptionalTensor& tensor_scale,
                         std::string_view qtype, bool encodes, bool packed, bool typed) {
    return function({x, tensor_scale, qtype, encodes, packed, typed});
  }
};

Checked check_block_format(const BlockFormatCall& call);

namespace leaf {

// Gives the codes and the scales.
TensorPair quantize_blocks(const BlockFormatCall& call);

}  // namespace leaf
}  // namespace torchq
