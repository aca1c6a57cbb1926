// requantize's operands, as the two calls that it stands for.
#pragma once

#include "torch/ops/checks.h"

namespace torchq {

struct RequantizeCall {
  // Either scale may have one element, whatever the blocks.
  RequantizeCall(const Tensor& q, const Tensor& scale, const OptionalTensor& zero_point,
                 const Tensor& new_scale, const OptionalTensor& new_zero_point, Scheme scheme);

  Call source, target;
};

template <class Result, Result (*function)(const RequantizeCall&)>
struct Flat<function> {
  static Result call(const Tensor& q, const Tensor& scale, const OptionalTensor& zero_point,
                     const Tensor& new_scale, const OptionalTensor& new_zero_point,
                     std::string_view qtype, Axis axis, BlockSize block_size) {
    return function({q, scale, zero_point, new_scale, new_zero_point, {qtype, axis, block_size}});
  }
};

// Gives the target's qtype, and the finer of the two calls' blocks.
Checked check_requantize(const RequantizeCall& call);

}  // namespace torchq
