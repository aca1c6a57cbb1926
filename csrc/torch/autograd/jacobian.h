// The straight-through derivatives, built from ATen's ops so that they can be differentiated,
// batched and traced again. Plain training uses the fused kernel instead.
#pragma once

#include "torch/ops/checks.h"

namespace torchq::autograd {

// dequantize's input, with the codes of a type that isn't an integer turned into their levels.
Tensor with_levels(const Call& call);

// The result is elementwise in the input and in each element's parameters, so all three Jacobians
// are diagonal, and one product serves both modes.
class Jacobian {
 public:
  // `values` is the dtype of x, or of dequantize's result.
  Jacobian(Op op, const Call& call, ScalarType values);

  TensorTriple backward(const Tensor& grad, Wanted wanted) const;

  // Tangents that are undefined count as zero.
  Tensor forward(const Tensor& input, const Tensor& scale, const Tensor& shift) const;

 private:
  void measure_integers(const QType& qtype);
  void measure_levels(const QType& qtype);

  Tensor times_input(const Tensor& vector) const;
  Tensor times_scale(const Tensor& vector) const;
  // The shift is the offset if the call has one, and otherwise the zero point.
  Tensor times_shift(const Tensor& vector) const;

  // `spread` repeats each block's value so that it broadcasts against the input. `gather` sums the
  // elements' shares back to one value for each block.
  Tensor spread(const Tensor& parameter, ScalarType dtype) const;
  Tensor gather(Tensor shares, const Tensor& parameter) const;

  const Op op_;
  const Call& call_;
  const Blocks blocks_;
  const ScalarType precision_;
  Tensor scale_, steps_, inside_, ratio_;
};

}  // namespace torchq::autograd
