#include "torch/ops/recording.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/core/GradMode.h>

namespace torchq {

bool is_recording(const Tensor& tensor) {
  if (const auto* wrapper = at::functorch::maybeGetTensorWrapper(tensor)) {
    // A wrapper that outlived its transform keeps flags that no longer mean anything.
    if (!wrapper->is_alive()) return is_recording(wrapper->value());
    if (is_recording(wrapper->value())) return true;
  } else if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) {
    return is_recording(batched->value());
  } else if (at::functionalization::impl::isFunctionalTensor(tensor)) {
    const auto* functional = at::functionalization::impl::unsafeGetFunctionalWrapper(tensor);
    if (functional->level() > 0 && is_recording(functional->value())) return true;
  }
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

}  // namespace torchq
