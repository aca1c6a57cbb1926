#include "torch/ops/convolution.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include "torch/ops/autocast.h"
#include "torch/ops/layers.h"
#include "torch/ops/leaf_handle.h"

namespace torchq {
namespace {

void check_window(const WindowSizes& window) {
  const size_t dimensions = window.kernel_size.size();
  TORCH_CHECK(1 <= dimensions && dimensions <= 3,
              "torchq: kernel_size must have one to three sizes, but is ", window.kernel_size);
  // The bound keeps every product of these within 64 bits.
  const auto check = [&](const char* name, at::IntArrayRef sizes, int64_t least) {
    TORCH_CHECK(sizes.size() == dimensions, "torchq: ", name,
                " must have one size, or one for each of kernel_size, but is ", sizes);
    for (const int64_t size : sizes) {
      TORCH_CHECK(least <= size && size <= 1 << 20, "torchq: ", name, " must be from ", least,
                  " to ", 1 << 20, ", but is ", sizes);
    }
  };
  check("kernel_size", window.kernel_size, 1);
  check("stride", window.stride, 1);
  check("padding", window.padding, 0);
  check("dilation", window.dilation, 1);
  TORCH_CHECK(window.groups > 0, "torchq: groups must be positive, but is ", window.groups);
  if (!window.is_transposed()) return;
  const at::IntArrayRef extra = *window.output_padding;
  TORCH_CHECK(extra.size() == dimensions,
              "torchq: output_padding must have one size for each of kernel_size, but is ", extra);
  for (size_t d = 0; d < dimensions; ++d) {
    TORCH_CHECK(
        0 <= extra[d] && extra[d] < std::max(window.stride[d], window.dilation[d]),
        "torchq: output_padding must be from 0 to less than the stride or the dilation, but is ",
        extra);
  }
}

void check_input_parameters(const ConvolutionCall& call) {
  TORCH_CHECK(is_given(call.input_scale) == is_given(call.input_zero_point),
              "torchq: give both input_scale and input_zero_point, or neither");
  if (!is_given(call.input_scale)) return;
  TORCH_CHECK(call.rounds_input, "torchq: an input_scale is for an x that is rounded");
  check_floating("input_scale", call.input_scale->scalar_type());
  for (const auto& [name, parameter] : {std::pair("input_scale", &*call.input_scale),
                                        std::pair("input_zero_point", &*call.input_zero_point)}) {
    check_device(name, *parameter, call.x);
    TORCH_CHECK(is_single(*parameter), "torchq: ", name, " must have one element, but has shape ",
                parameter->sym_sizes());
  }
}

c10::SymInt convolved_size(const ConvolutionCall& call, size_t d) {
  const WindowSizes& window = call.window;
  const c10::SymInt size = call.x.sym_size(2 + d);
  const int64_t spare =
      2 * window.padding[d] - (window.kernel_size[d] - 1) * window.dilation[d] - 1;
  if (!window.is_transposed()) return (size + spare) / window.stride[d] + 1;
  return (size - 1) * window.stride[d] - spare + (*window.output_padding)[d];
}

// The public op. It also takes a single image, and one size for both of an image's dimensions.
Tensor convolution(const Tensor& x, const Tensor& codes, const Tensor& scale,
                   const OptionalTensor& zero_point, std::string_view qtype, Axis axis,
                   BlockSize block_size, const OptionalTensor& bias, const OptionalTensor& offset,
                   at::IntArrayRef kernel_size, at::IntArrayRef stride, at::IntArrayRef padding,
                   at::IntArrayRef dilation, int64_t groups, const OptionalTensor& input_scale,
                   const OptionalTensor& input_zero_point) {
  TORCH_CHECK(kernel_size.size() == 1 || kernel_size.size() == 2,
              "torchq: kernel_size must have one or two sizes, but is ", kernel_size);
  const auto for_each_dimension = [&](at::IntArrayRef sizes) {
    return sizes.size() == 1 ? at::DimVector(kernel_size.size(), sizes[0]) : at::DimVector(sizes);
  };
  const bool is_single_image = x.dim() == std::ssize(kernel_size) + 1;
  const Tensor result =
      leaf::convolution({{codes, scale, {qtype, axis, block_size}, zero_point, offset},
                         is_single_image ? x.unsqueeze(0) : x,
                         bias,
                         {kernel_size, for_each_dimension(stride), for_each_dimension(padding),
                          for_each_dimension(dilation), groups},
                         input_scale,
                         input_zero_point});
  return is_single_image ? result.squeeze(0) : result;
}

Tensor convolution_shape_alone(const ConvolutionCall& call) {
  check_convolution(call);
  return at::empty_symint(convolved_shape(call), call.x.options(), convolved_format(call.x));
}

// Only the CPU has an integer kernel.
Tensor convolution_elsewhere(const ConvolutionCall& call) {
  return composed_convolution(call).contiguous(convolved_format(call.x));
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) {
  m.impl("convolution", TORCH_FN(convolution));
}
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatchedDecomposition, m) {
  m.impl("convolution", TORCH_FN(convolution));
}
TORCH_LIBRARY_IMPL(torchq, AutocastCPU, m) {
  m.impl("convolution", TORCHQ_AUTOCAST(at::kCPU, convolution));
  m.impl("_convolution_nd", TORCHQ_AUTOCAST(at::kCPU, flat_nd<leaf::convolution>));
}
TORCH_LIBRARY_IMPL(torchq, AutocastCUDA, m) {
  m.impl("convolution", TORCHQ_AUTOCAST(at::kCUDA, convolution));
  m.impl("_convolution_nd", TORCHQ_AUTOCAST(at::kCUDA, flat_nd<leaf::convolution>));
}
TORCH_LIBRARY_IMPL(torchq, Meta, m) { register_convolutions<convolution_shape_alone>(m); }
TORCH_LIBRARY_IMPL(torchq, CUDA, m) { register_convolutions<convolution_elsewhere>(m); }

}  // namespace

at::DimVector WindowSizes::any_output_padding() const {
  return output_padding ? at::DimVector(*output_padding) : at::DimVector(stride.size(), 0);
}

c10::SymInt ConvolutionCall::columns() const {
  return x.sym_size(1) / window.groups * c10::multiply_integers(window.kernel_size);
}

Checked check_convolution(const ConvolutionCall& call) {
  const auto& [weights, x, bias, window, input_scale, input_zero_point, rounds_input] = call;
  check_window(window);
  check_operand("x", x, weights.input);
  const int64_t dimensions = window.kernel_size.size();
  TORCH_CHECK(x.dim() == dimensions + 2, "torchq: x must have ", dimensions + 1, " dimensions, or ",
              dimensions + 2, " for a batch, but has shape ", x.sym_sizes());
  TORCH_CHECK(!rounds_input || qtype_named(weights.scheme.qtype).is_integer(),
              "torchq: convolution takes integer codes, but got ", weights.scheme.qtype);
  TORCH_CHECK(x.sym_size(1) > 0 && x.sym_size(1) % window.groups == 0, "torchq: x has ",
              x.sym_size(1), " channels, which don't make ", window.groups, " groups");
  check_parameters_given(weights);
  const Checked checked = check_matrix(weights, call.columns());
  const c10::SymInt filters = weights.input.sym_size(0);
  TORCH_CHECK(filters > 0 && filters % window.groups == 0, "torchq: codes have ", filters,
              " filters, which don't make ", window.groups, " groups");
  for (int64_t d = 0; d < dimensions; ++d) {
    const int64_t reach = (window.kernel_size[d] - 1) * window.dilation[d] + 1;
    const c10::SymInt size = x.sym_size(2 + d);
    const int64_t spare = reach - 2 * window.padding[d];
    TORCH_SYM_CHECK(window.is_transposed() ? size.sym_ge(1) & convolved_size(call, d).sym_ge(1)
                                           : size.sym_ge(std::max<int64_t>(spare, 1)),
                    "torchq: x of shape ", x.sym_sizes(), " is too small for kernel_size ",
                    window.kernel_size, " with dilation ", window.dilation, " and padding ",
                    window.padding);
  }
  check_bias(bias, weights.input);
  check_input_parameters(call);
  return checked;
}

c10::SymDimVector convolved_shape(const ConvolutionCall& call) {
  c10::SymDimVector shape{call.x.sym_size(0), call.weights.input.sym_size(0)};
  for (size_t d = 0; d < call.window.kernel_size.size(); ++d)
    shape.push_back(convolved_size(call, d));
  return shape;
}

at::MemoryFormat convolved_format(const Tensor& x) {
  return x.dim() >= 4 ? x.suggest_memory_format() : at::MemoryFormat::Contiguous;
}

Tensor convolved_input(const ConvolutionCall& call) {
  const Tensor& x = call.x;
  if (!call.rounds_input) return x;
  if (is_given(call.input_scale)) {
    return leaf::map(Op::FakeQuantize, {x, *call.input_scale, {"uint8"}, call.input_zero_point},
                     x.scalar_type(), true);
  }
  const Scheme scheme{"uint8", 0};
  const auto [scale, zero_point] = leaf::choose_qparams(x, scheme, false);
  return leaf::map(Op::FakeQuantize, {x, scale, scheme, zero_point}, x.scalar_type(), false);
}

Tensor decoded_filters(const ConvolutionCall& call, ScalarType dtype) {
  const int64_t groups = call.window.groups;
  const c10::SymInt filters = call.weights.input.sym_size(0), channels = call.x.sym_size(1);
  Tensor values = decoded_matrix(call.weights, call.columns(), dtype);
  c10::SymDimVector shape{filters, channels / groups};
  if (call.window.is_transposed()) {
    values = values.reshape_symint({groups, -1, channels / groups}).transpose(1, 2).contiguous();
    shape = {channels, filters / groups};
  }
  shape.append(call.window.kernel_size.begin(), call.window.kernel_size.end());
  return values.reshape_symint(shape);
}

Tensor composed_convolution(const ConvolutionCall& call) {
  check_convolution(call);
  const ScalarType dtype = call.x.scalar_type();
  const WindowSizes& window = call.window;
  return at::convolution(convolved_input(call), decoded_filters(call, dtype),
                         is_given(call.bias) ? call.bias->to(dtype) : OptionalTensor(),
                         window.stride, window.padding, window.dilation, window.is_transposed(),
                         window.any_output_padding(), window.groups);
}

Tensor leaf::convolution(const ConvolutionCall& call) {
  static constinit Handle<decltype(Flat<&composed_convolution>::call)> leaf("torchq::_convolution");
  static constinit Handle<decltype(flat_nd<composed_convolution>)> nd("torchq::_convolution_nd");
  const auto& [weights, x, bias, window, input_scale, input_zero_point, rounds_input] = call;
  const auto& [qtype, axis, block_size] = weights.scheme;
  if (rounds_input && !window.is_transposed() && window.kernel_size.size() <= 2 &&
      !weights.tensor_scale) {
    return leaf->call(x, weights.input, weights.scale, weights.zero_point, weights.offset, qtype,
                      axis, block_size, bias, window.kernel_size, window.stride, window.padding,
                      window.dilation, window.groups, input_scale, input_zero_point);
  }
  return nd->call(x, weights.input, weights.scale, weights.zero_point, qtype, axis, block_size,
                  bias, weights.offset, weights.tensor_scale, window.kernel_size, window.stride,
                  window.padding, window.dilation, window.groups, window.output_padding,
                  rounds_input, input_scale, input_zero_point);
}

}  // namespace torchq
