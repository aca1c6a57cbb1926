// Gradients of the products with a quantized matrix. Each product is the other's backward pass, so
// nothing is saved but the codes and parameters.
#include "torch/ops/linear.h"

#include <torch/library.h>

#include "torch/autograd/node.h"
#include "torch/ops/recording.h"

namespace torchq::autograd {
namespace {

class LinearNode : public CallNode {
 public:
  explicit LinearNode(const LinearCall& call)
      : CallNode(call.weights), columns_(call.x.sym_size(-1)) {
    set_next_edges(torch::autograd::collect_next_edges(call.x, call.bias));
  }

  std::string name() const override { return "QuantizedLinearBackward"; }

 private:
  variable_list gradients(const Call& weights, const Tensor& grad) override {
    variable_list grads(2);
    if (task_should_compute_output(0)) grads[0] = leaf::matmul({weights, grad, columns_});
    // The engine sums over the rows, and converts to the bias's dtype.
    if (task_should_compute_output(1)) grads[1] = grad;
    return grads;
  }

  const c10::SymInt columns_;
};

class MatmulNode : public CallNode {
 public:
  explicit MatmulNode(const MatmulCall& call) : CallNode(call.weights) {
    set_next_edges(torch::autograd::collect_next_edges(call.x));
  }

  std::string name() const override { return "QuantizedMatmulBackward"; }

 private:
  variable_list gradients(const Call& weights, const Tensor& grad) override {
    return {leaf::linear({weights, grad})};
  }
};

Tensor linear(const LinearCall& call) {
  if (is_recording(call.weights) || has_tangent(call.x) || has_tangent(call.bias)) {
    return composed_linear(call);
  }
  // A calibrated scale clips, and may be learned. fake_quantize has both gradients.
  const OptionalTensor& input_scale = call.calibrated_scale();
  if (is_given(input_scale) && (is_recording(call.x) || is_recording(*input_scale))) {
    check_linear(call);
    const Tensor x = quantizes_input(call) ? rounded_input(call.x, *call.input) : call.x;
    return leaf::linear({call.weights, x, call.bias});
  }
  Tensor result = below_autograd(leaf::linear, call);
  if (torch::autograd::compute_requires_grad(call.x, call.bias)) {
    torch::autograd::set_history(result, make_node<LinearNode>(call));
  }
  return result;
}

Tensor matmul(const MatmulCall& call) {
  if (is_recording(call.weights) || has_tangent(call.x)) return composed_matmul(call);
  Tensor result = below_autograd(leaf::matmul, call);
  if (torch::autograd::compute_requires_grad(call.x)) {
    torch::autograd::set_history(result, make_node<MatmulNode>(call));
  }
  return result;
}

TORCH_LIBRARY_IMPL(torchq, Autograd, m) {
  m.impl("_linear", TORCHQ_FLAT(linear));
  m.impl("_matmul", TORCHQ_FLAT(matmul));
}

// The older vmap, behind is_grads_batched and vectorize=True.
TORCH_LIBRARY_IMPL(torchq, Batched, m) {
  m.impl("_linear", TORCHQ_FLAT(composed_linear));
  m.impl("_matmul", TORCHQ_FLAT(composed_matmul));
}

}  // namespace
}  // namespace torchq::autograd
