// Convolution with a quantized matrix of filters: its arguments and checks.
#pragma once

#include "ops/linear.h"

namespace torchq {

// Each list has an entry for each dimension of an image: one for a line, and two for a picture.
struct WindowSizes {
  at::IntArrayRef kernel_size, stride, padding, dilation;
  int64_t groups;
};

// The operands of a convolution, all borrowed. x is a batch. `weights.input` holds the codes of a
// matrix with a row for each filter, whose columns are [channels][taps] as in torch's weight.
struct ConvolutionCall {
  const Call& weights;
  const Tensor& x;
  const OptionalTensor& bias;
  WindowSizes window;
  // These are calibrated. If they are absent, both are chosen for each image.
  const OptionalTensor &input_scale, &input_zero_point;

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

Checked check_convolution(const ConvolutionCall& call);

c10::SymDimVector convolved_shape(const ConvolutionCall& call);

// As in torch, the result of a picture with its channels last has them last too.
at::MemoryFormat convolved_format(const Tensor& x);

// These are made of other ops, so they have every gradient and batching rule.
Tensor decoded_filters(const ConvolutionCall& call, ScalarType dtype);
Tensor composed_convolution(const ConvolutionCall& call);

namespace leaf {

Tensor convolution(const ConvolutionCall& call);

}  // namespace leaf
}  // namespace torchq
