// Gradients of a convolution with quantized filters. They pass straight through the rounding of x,
// so nothing is saved but the codes and parameters.
#include "torch/ops/convolution.h"

#include <ATen/ops/convolution_backward.h>
#include <torch/library.h>

#include "torch/autograd/node.h"
#include "torch/ops/recording.h"

namespace torchq::autograd {
namespace {

class ConvolutionNode : public CallNode {
 public:
  explicit ConvolutionNode(const ConvolutionCall& call)
      : CallNode(call.weights),
        x_shape_(call.x.sym_sizes().vec()),
        kernel_size_(call.window.kernel_size),
        stride_(call.window.stride),
        padding_(call.window.padding),
        dilation_(call.window.dilation),
        groups_(call.window.groups),
        output_padding_(call.window.any_output_padding()),
        is_transposed_(call.window.is_transposed()) {
    set_next_edges(torch::autograd::collect_next_edges(call.x, call.bias));
  }

  std::string name() const override { return "QuantizedConvolutionBackward"; }

 private:
  variable_list gradients(const Call& weights, const Tensor& grad) override {
    variable_list grads(2);
    if (task_should_compute_output(0)) {
      // The gradient of x depends on its shape alone.
      const Tensor x = grad.new_zeros({}).expand_symint(x_shape_);
      WindowSizes window{kernel_size_, stride_, padding_, dilation_, groups_};
      if (is_transposed_) window.output_padding = at::IntArrayRef(output_padding_);
      const Tensor filters =
          decoded_filters({weights, x, kAbsent, window, kAbsent, kAbsent}, grad.scalar_type());
      grads[0] = std::get<0>(at::convolution_backward(grad, x, filters, {}, stride_, padding_,
                                                      dilation_, is_transposed_, output_padding_,
                                                      groups_, {true, false, false}));
    }
    // The engine sums over the batch, and converts to the bias's dtype.
    if (task_should_compute_output(1)) grads[1] = grad.flatten(2).sum(2);
    return grads;
  }

  const std::vector<c10::SymInt> x_shape_;
  const at::DimVector kernel_size_, stride_, padding_, dilation_;
  const int64_t groups_;
  const at::DimVector output_padding_;
  const bool is_transposed_;
};

Tensor convolution(const ConvolutionCall& call) {
  // A calibrated scale clips, and may be learned. fake_quantize has both gradients.
  const bool differentiates_rounding =
      is_given(call.input_scale) &&
      (is_recording(call.x) || is_recording(*call.input_scale) ||
       (is_given(call.input_zero_point) && is_recording(*call.input_zero_point)));
  if (differentiates_rounding || is_recording(call.weights) || has_tangent(call.x) ||
      has_tangent(call.bias)) {
    return composed_convolution(call);
  }
  Tensor result = below_autograd(leaf::convolution, call);
  if (torch::autograd::compute_requires_grad(call.x, call.bias)) {
    torch::autograd::set_history(result, make_node<ConvolutionNode>(call));
  }
  return result;
}

TORCH_LIBRARY_IMPL(torchq, Autograd, m) { register_convolutions<convolution>(m); }
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatched, m) { register_convolutions<composed_convolution>(m); }

}  // namespace
}  // namespace torchq::autograd
