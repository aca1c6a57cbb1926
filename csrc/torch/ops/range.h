// The range ops' leaves, and their checks.
#pragma once

#include "torch/ops/checks.h"

namespace torchq {

// `min` and `max` give the values. While autograd is recording, `scale` and `offset` are the same
// grid as a differentiable function of them, and take the gradients.
struct RangeCall {
  const Tensor &input, &min, &max;
  const OptionalTensor &scale, &offset;
  bool is_signed;

  const QType& qtype() const { return is_signed ? kNarrowInt8 : qtype_named("uint8"); }
};

template <class Result, class... Rest, Result (*function)(const RangeCall&, Rest...)>
struct Flat<function> {
  static Result call(const Tensor& input, const Tensor& min, const Tensor& max,
                     const OptionalTensor& scale, const OptionalTensor& offset, bool is_signed,
                     Rest... rest) {
    return function({input, min, max, scale, offset, is_signed}, rest...);
  }
};

void check_quantize_range(const RangeCall& call, ScalarType dtype);
void check_dequantize_range(const RangeCall& call);

namespace leaf {

TensorTriple quantize_range(const RangeCall& call, ScalarType dtype);
Tensor dequantize_range(const RangeCall& call);

}  // namespace leaf
}  // namespace torchq
