// The fused backward leaf.
#pragma once

#include "torch/ops/leaves/operands.h"

namespace torchq::leaves {

template <class Backend>
TensorTriple fused_backward(const Call& call, std::string_view name, const Tensor& grad,
                            Wanted wanted) {
  const Op op = op_named(name);
  const Checked checked = check_backward(op, call, grad, wanted);
  TORCH_CHECK(checked.qtype.is_integer() || is_real(call.input.scalar_type()),
              "torchq: _fused_backward takes the levels of ", checked.qtype.name,
              ", not its codes");
  const Tensor input = dense<Backend>(call.input);
  const ScalarType values = (op == Op::Dequantize ? grad : input).scalar_type();
  const ScalarType precision = precision_of(op, values, call.scale.scalar_type());
  const Geometry geometry(input, checked.blocks);

  const Tensor grad_input =
      wanted[0] ? empty_laid_out_as<Backend>(input, input.scalar_type()) : Tensor();
  const auto sums = [&](bool needed) {
    if (!needed) return Tensor();
    Tensor result = empty<Backend>(call.scale.sizes(), precision, input);
    return input.numel() == 0 ? result.zero_() : result;
  };
  const Tensor scale_sums = sums(wanted[1]), shift_sums = sums(wanted[2]);
  if (input.numel() > 0) {
    const Tensor aligned = same_layout(input, grad)
                               ? grad
                               : empty_laid_out_as<Backend>(input, grad.scalar_type()).copy_(grad);
    const Bound bound(call, geometry, checked.qtype, precision, Backend::is_on_host);
    Backend::backward(input.device(), geometry.layout(),
                      {op, bound.parameters, array_of(input), array_of(aligned),
                       array_of(grad_input), array_of(scale_sums), array_of(shift_sums)});
  }

  const auto gradient = [&](const Tensor& of_blocks, const Tensor& parameter) {
    const Tensor shaped = parameter.sizes() == of_blocks.sizes()
                              ? geometry.in_caller_order(of_blocks)
                              : Backend::total(of_blocks).resize_(parameter.sizes());
    return shaped.to(parameter.device(), parameter.scalar_type());
  };
  return {grad_input, wanted[1] ? gradient(scale_sums, call.scale) : Tensor(),
          wanted[2] ? gradient(shift_sums, *call.second_parameter()) : Tensor()};
}

}  // namespace torchq::leaves
