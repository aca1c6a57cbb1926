// Convolution with a quantized matrix of filters: its arguments and checks.
#pragma once

#include <torch/library.h>

#include "torch/ops/linear.h"

namespace torchq {

// Each list has an entry for each dimension of an image: a line, a picture or a volume.
struct WindowSizes {
  at::IntArrayRef kernel_size, stride, padding, dilation;
  int64_t groups;
  at::OptionalIntArrayRef output_padding = {};  // is given if the convolution is transposed

  bool is_transposed() const { return output_padding.has_value(); }
  // As torch's convolution takes it, which is as zeros if there is none.
  at::DimVector any_output_padding() const;
};

// The operands of a convolution, all borrowed. x is a batch. `weights.input` holds the codes of a
// matrix with a row for each filter, whose columns are [channels][taps] as in torch's weight. Those
// of a transposed convolution are [taps][channels], so that each tap is a matrix product.
struct ConvolutionCall {
  const Call& weights;
  const Tensor& x;
  const OptionalTensor& bias;
  WindowSizes window;
  // These are calibrated. If they are absent, both are chosen for each image.
  const OptionalTensor &input_scale, &input_zero_point;
  bool rounds_input = true;

  c10::SymInt columns() const;
};

template <class Result, Result (*function)(const ConvolutionCall&)>
struct Flat<function> {
  static Result call(const Tensor& x, const Tensor& codes, const Tensor& scale,
                     const OptionalTensor& zero_point, const OptionalTensor& offset,
                     std::string_view qtype, Axis axis, BlockSize block_size,
                     const OptionalTensor& bias, at::IntArrayRef kernel_size,
                     at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                     int64_t groups, const OptionalTensor& input_scale,
                     const OptionalTensor& input_zero_point) {
    return function({{codes, scale, {qtype, axis, block_size}, zero_point, offset},
                     x,
                     bias,
                     {kernel_size, stride, padding, dilation, groups},
                     input_scale,
                     input_zero_point});
  }
};

// The same for _convolution_nd. It takes every call, and _convolution only those that round a line
// or a picture and are not transposed.
template <Tensor (*function)(const ConvolutionCall&)>
Tensor flat_nd(const Tensor& x, const Tensor& codes, const Tensor& scale,
               const OptionalTensor& zero_point, std::string_view qtype, Axis axis,
               BlockSize block_size, const OptionalTensor& bias, const OptionalTensor& offset,
               const OptionalTensor& tensor_scale, at::IntArrayRef kernel_size,
               at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
               int64_t groups, at::OptionalIntArrayRef output_padding, bool rounds_input,
               const OptionalTensor& input_scale, const OptionalTensor& input_zero_point) {
  return function({{codes, scale, {qtype, axis, block_size}, zero_point, offset, tensor_scale},
                   x,
                   bias,
                   {kernel_size, stride, padding, dilation, groups, output_padding},
                   input_scale,
                   input_zero_point,
                   rounds_input});
}

// Both leaves have the same kernels.
template <Tensor (*function)(const ConvolutionCall&)>
void register_convolutions(torch::Library& m) {
  m.impl("_convolution", TORCH_FN(Flat<function>::call));
  m.impl("_convolution_nd", TORCH_FN(flat_nd<function>));
}

Checked check_convolution(const ConvolutionCall& call);

c10::SymDimVector convolved_shape(const ConvolutionCall& call);

// As in torch, the result of a picture or a volume with its channels last has them last too.
at::MemoryFormat convolved_format(const Tensor& x);

// These are made of other ops, so they have every gradient and batching rule.
Tensor convolved_input(const ConvolutionCall& call);  // x, rounded if the call says so
Tensor decoded_filters(const ConvolutionCall& call, ScalarType dtype);
Tensor composed_convolution(const ConvolutionCall& call);

namespace leaf {

Tensor convolution(const ConvolutionCall& call);

}  // namespace leaf
}  // namespace torchq
