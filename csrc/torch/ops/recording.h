// Whether autograd would attach a gradient to a call's result.
#pragma once

#include "torch/ops/call.h"

namespace torchq {

// Whether a tensor is differentiated in reverse or forward mode, at any level of torch.func.
bool is_recording(const Tensor& tensor);

inline bool is_recording(const Call& call) {
  const OptionalTensor& second = call.second_parameter();
  return is_recording(call.input) || is_recording(call.scale) ||
         (is_given(second) && is_recording(*second));
}

inline bool has_tangent(const OptionalTensor& tensor) {
  return is_given(tensor) && tensor->_fw_grad(0).defined();
}

}  // namespace torchq
