// Gradients of a recurrent layer. The backward pass runs the steps again from other ops, so a call
// that merely could be differentiated takes no more time or memory than one that can't.
#include "torch/ops/recurrence.h"

#include <ATen/functorch/TensorWrapper.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "torch/autograd/node.h"
#include "torch/ops/recording.h"

namespace torchq::autograd {
namespace {

class RecurrenceNode : public torch::autograd::TraceableFunction {
 public:
  explicit RecurrenceNode(const RecurrenceCall& call)
      : operands_{SavedVariable(call.from_input, false), SavedVariable(call.hidden, false),
                  SavedVariable(call.cell, false), SavedVariable(call.bias, false)},
        batch_sizes_(call.batch_sizes),
        mode_(call.mode),
        reverse_(call.reverse),
        weights_(call.weights) {
    if (call.projection) projection_.emplace(*call.projection);
    if (call.input) {
      input_.emplace(InputScheme{qtype_named(call.input->qtype).name, call.input->block_size,
                                 kAbsent, call.input->min_rows});
    }
    set_next_edges(
        torch::autograd::collect_next_edges(call.from_input, call.hidden, call.cell, call.bias));
  }

  std::string name() const override { return "QuantizedRecurrenceBackward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (SavedVariable& operand : operands_) operand.reset_data();
    weights_.release();
    if (projection_) projection_->release();
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const bool creates_graph = c10::GradMode::is_enabled();
    const c10::AutoGradMode recording(true);
    variable_list operands, wanted;
    for (size_t i = 0; i < operands_.size(); ++i) {
      Tensor operand = operands_[i].unpack();
      // With an alias of its own, an operand gets no gradient that passed through another.
      if (task_should_compute_output(i)) {
        operand = wanted.emplace_back(creates_graph ? operand.alias()
                                                    : operand.detach().requires_grad_());
      }
      operands.push_back(std::move(operand));
    }
    const auto [output, hidden, cell] = run_again(operands);
    variable_list results, given, found(operands.size());
    for (size_t i = 0; const Tensor& result : {output, hidden, cell}) {
      if (const Tensor& grad = grads[i++]; grad.defined() && result.requires_grad()) {
        results.push_back(result), given.push_back(grad);
      }
    }
    if (results.empty()) return found;
    const variable_list computed =
        torch::autograd::grad(results, wanted, given, creates_graph, creates_graph, true);
    for (size_t i = 0, next = 0; i < found.size(); ++i) {
      if (task_should_compute_output(i)) found[i] = computed[next++];
    }
    return found;
  }

  TensorTriple run_again(const variable_list& operands) const {
    const OwnedCall weights = weights_.unpack();
    const OwnedCall kept = projection_ ? projection_->unpack() : weights;
    const Call projection = kept;
    return composed_recurrence({operands[0], batch_sizes_, operands[1], operands[2], mode_,
                                reverse_, weights, operands[3], projection_ ? &projection : nullptr,
                                input_});
  }

  std::array<SavedVariable, 4> operands_;
  const OptionalTensor batch_sizes_;
  const std::string mode_;
  const bool reverse_;
  SavedCall weights_;
  std::optional<SavedCall> projection_;
  std::optional<InputScheme> input_;
};

TensorTriple recur(const RecurrenceCall& call) {
  // torch.func can't differentiate inside a backward pass.
  const auto needs_composing = [](const OptionalTensor& operand) {
    return has_tangent(operand) ||
           (is_given(operand) && at::functorch::maybeGetTensorWrapper(*operand));
  };
  if (is_recording(call.weights) || (call.projection && is_recording(*call.projection)) ||
      needs_composing(call.from_input) || needs_composing(call.hidden) ||
      needs_composing(call.cell) || needs_composing(call.bias)) {
    return composed_recurrence(call);
  }
  TensorTriple results = below_autograd(leaf::recur, call);
  if (torch::autograd::compute_requires_grad(call.from_input, call.hidden, call.cell, call.bias)) {
    const auto& [output, hidden, cell] = results;
    torch::autograd::set_history(variable_list{output, hidden, cell},
                                 make_node<RecurrenceNode>(call));
  }
  return results;
}

TORCH_LIBRARY_IMPL(torchq, Autograd, m) { m.impl("_recur", TORCHQ_FLAT(recur)); }
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatched, m) {
  m.impl("_recur", TORCHQ_FLAT(composed_recurrence));
}

}  // namespace
}  // namespace torchq::autograd
