// The gradient of a product with chosen experts, which is the same product without a transpose.
#include "torch/ops/experts.h"

#include <torch/library.h>

#include "torch/autograd/node.h"
#include "torch/ops/recording.h"

namespace torchq::autograd {
namespace {

class ExpertNode : public CallNode {
 public:
  explicit ExpertNode(const ExpertCall& call)
      : CallNode(call.weights), choices_(call.choices, false), experts_(call.experts) {
    if (!call.columns) columns_ = call.x.sym_size(-1).guard_int(__FILE__, __LINE__);
    set_next_edges(torch::autograd::collect_next_edges(call.x));
  }

  std::string name() const override { return "QuantizedExpertsBackward"; }

 private:
  // The engine sums over a token's experts, if they shared its row.
  variable_list gradients(const Call& weights, const Tensor& grad) override {
    return {leaf::expert_linear({grad, choices_.unpack(), weights, experts_, {}, columns_})};
  }

  const SavedVariable choices_;
  const int64_t experts_;
  std::optional<int64_t> columns_;
};

Tensor expert_linear(const ExpertCall& call) {
  if (is_recording(call.weights) || has_tangent(call.x)) return composed_experts(call);
  Tensor result = below_autograd(leaf::expert_linear, call);
  if (torch::autograd::compute_requires_grad(call.x)) {
    torch::autograd::set_history(result, make_node<ExpertNode>(call));
  }
  return result;
}

TORCH_LIBRARY_IMPL(torchq, Autograd, m) { m.impl("_expert_linear", TORCHQ_FLAT(expert_linear)); }

}  // namespace
}  // namespace torchq::autograd
