// What the gradients' nodes share. They are written as ATen's generated ones are, because
// torch.func refuses torch::autograd::Function.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "torch/ops/types.h"

namespace torchq::autograd {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// Keeps a call for the backward pass.
class SavedCall {
 public:
  explicit SavedCall(const Call& call)
      : input_(call.input, false),
        scale_(call.scale, false),
        zero_point_(call.zero_point, false),
        offset_(call.offset, false),
        tensor_scale_(call.tensor_scale, false),
        seed_(call.seed),
        qtype_(matrix_qtype_named(call.scheme.qtype).name),
        axis_(call.scheme.axis) {
    if (call.scheme.block_size) block_size_ = call.scheme.block_size->vec();
  }

  OwnedCall unpack() const {
    const auto if_saved = [](const SavedVariable& saved) {
      Tensor tensor = saved.unpack();
      return tensor.defined() ? OptionalTensor(std::move(tensor)) : std::nullopt;
    };
    return {input_.unpack(),
            scale_.unpack(),
            {qtype_, axis_, block_size_ ? BlockSize(*block_size_) : std::nullopt},
            if_saved(zero_point_),
            if_saved(offset_),
            if_saved(tensor_scale_),
            seed_};
  }

  void release() {
    for (SavedVariable* saved : {&input_, &scale_, &zero_point_, &offset_, &tensor_scale_})
      saved->reset_data();
  }

 private:
  SavedVariable input_, scale_, zero_point_, offset_, tensor_scale_;
  const OptionalTensor seed_;
  const std::string_view qtype_;
  const Axis axis_;
  std::optional<std::vector<int64_t>> block_size_;
};

// A node that keeps one call, and has one result.
class CallNode : public torch::autograd::TraceableFunction {
 public:
  explicit CallNode(const Call& call) : call_(call) {}

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    call_.release();
  }

 private:
  // One gradient for each of the node's edges.
  virtual variable_list gradients(const Call& call, const Tensor& grad) = 0;

  variable_list apply(variable_list&& grads) final {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!grads[0].defined()) return variable_list(num_outputs());
    return gradients(call_.unpack(), grads[0]);
  }

  SavedCall call_;
};

// Newer releases of torch hold nodes by intrusive pointer.
template <class Kind, class Pointer = decltype(torch::autograd::Edge::function), class... Arguments>
Pointer make_node(const Arguments&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    using Node = typename Pointer::element_type;
    return Pointer(new Kind(arguments...), [](Node* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Kind>(arguments...);
  }
}

template <class Function, class... Arguments>
auto below_autograd(Function function, const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return function(arguments...);
}

}  // namespace torchq::autograd
