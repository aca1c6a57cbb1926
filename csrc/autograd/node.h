// What the gradients' nodes share. They are written as ATen's generated ones are, because
// torch.func refuses torch::autograd::Function.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "ops/types.h"

namespace torchq::autograd {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// A node that keeps a call for the backward pass.
class CallNode : public torch::autograd::TraceableFunction {
 public:
  explicit CallNode(const Call& call)
      : input_(call.input, false),
        scale_(call.scale, false),
        zero_point_(call.zero_point, false),
        seed_(call.seed),
        qtype_(qtype_named(call.scheme.qtype).name),
        axis_(call.scheme.axis),
        offsets_(call.scheme.offsets) {
    if (call.scheme.block_size) block_size_ = call.scheme.block_size->vec();
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    input_.reset_data();
    scale_.reset_data();
    zero_point_.reset_data();
  }

 private:
  // One gradient for each of the node's edges.
  virtual variable_list gradients(const Call& call, const Tensor& grad) = 0;

  variable_list apply(variable_list&& grads) final {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!grads[0].defined()) return variable_list(num_outputs());
    const Tensor input = input_.unpack(), scale = scale_.unpack(), saved = zero_point_.unpack();
    const OptionalTensor zero_point = saved.defined() ? OptionalTensor(saved) : std::nullopt;
    const BlockSize block_size = block_size_ ? BlockSize(*block_size_) : std::nullopt;
    return gradients({input, scale, zero_point, {qtype_, axis_, block_size, offsets_}, seed_},
                     grads[0]);
  }

  SavedVariable input_, scale_, zero_point_;
  const OptionalTensor seed_;
  const std::string_view qtype_;
  const Axis axis_;
  const bool offsets_;
  std::optional<std::vector<int64_t>> block_size_;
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
