// Attaches straight-through gradients to the leaves.
#include <torch/library.h>

#include "torch/autograd/jacobian.h"
#include "torch/autograd/node.h"
#include "torch/ops/range.h"
#include "torch/ops/recording.h"

namespace torchq::autograd {
namespace {

class StraightThroughNode : public CallNode {
 public:
  StraightThroughNode(Op op, const Call& call) : CallNode(call), op_(op) {
    set_next_edges(
        torch::autograd::collect_next_edges(call.input, call.scale, call.second_parameter()));
  }

  std::string name() const override {
    return op_ == Op::Quantize     ? "QuantizeBackward"
           : op_ == Op::Dequantize ? "DequantizeBackward"
                                   : "FakeQuantizeBackward";
  }

 private:
  variable_list gradients(const Call& call, const Tensor& grad) override {
    const Wanted wanted{task_should_compute_output(0), task_should_compute_output(1),
                        task_should_compute_output(2)};
    const auto [for_input, for_scale, for_second] = leaf::backward(op_, call, grad, wanted);
    return {for_input, for_scale, for_second};
  }

  const Op op_;
};

void attach_tangent(Op op, const Call& call, const Tensor& result) {
  const auto tangent = [](const OptionalTensor& t) {
    return is_given(t) ? t->_fw_grad(0) : Tensor();
  };
  const auto primal = [](const Tensor& t) { return t._fw_grad(0).defined() ? t._fw_primal(0) : t; };
  const OwnedCall owner = call.transformed(primal(call.input), primal);
  const Call primals = owner;
  const Tensor of_scale = tangent(call.scale), of_second = tangent(call.second_parameter());
  check_backward(op, primals, result, {false, of_scale.defined(), of_second.defined()});
  const Jacobian jacobian(op, primals,
                          (op == Op::Dequantize ? result : primals.input).scalar_type());
  const Tensor sum = jacobian.forward(tangent(call.input), of_scale, of_second);
  result._set_fw_grad(sum.to(result.scalar_type()), 0, false);
}

void attach_gradients(Op op, const Call& call, const Tensor& result) {
  if (!is_real(result.scalar_type())) return;
  if (torch::autograd::compute_requires_grad(call.input, call.scale, call.second_parameter())) {
    torch::autograd::set_history(result, make_node<StraightThroughNode>(op, call));
  }
  const auto has_tangent = [](const Tensor& t) { return t._fw_grad(0).defined(); };
  if (has_tangent(call.input) || has_tangent(call.scale) ||
      (is_given(call.second_parameter()) && has_tangent(*call.second_parameter()))) {
    attach_tangent(op, call, result);
  }
}

void attach_gradients(Op op, const RangeCall& call, const Tensor& result) {
  if (!call.scale) return;
  attach_gradients(op,
                   Call{.input = call.input,
                        .scale = *call.scale,
                        .scheme = {call.qtype().name},
                        .offset = call.offset},
                   result);
}

template <Op op>
Tensor map(const Call& call, ScalarType dtype, bool check) {
  // torch's casts to float8 have gradients, which the kernels can't write in that dtype.
  if (op == Op::Dequantize && at::isFloat8Type(call.input.scalar_type()) &&
      is_recording(call.input)) {
    const Tensor levels = call.input.to(at::kFloat);
    return leaf::map(op, call.with_input(levels), dtype, check);
  }
  Tensor result = below_autograd(leaf::map, op, call, dtype, check);
  attach_gradients(op, call, result);
  return result;
}

TensorTriple quantize_range(const RangeCall& call, ScalarType dtype) {
  TensorTriple results = below_autograd(leaf::quantize_range, call, dtype);
  attach_gradients(Op::Quantize, call, std::get<0>(results));
  return results;
}

Tensor dequantize_range(const RangeCall& call) {
  Tensor result = below_autograd(leaf::dequantize_range, call);
  attach_gradients(Op::Dequantize, call, result);
  return result;
}

Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  if (is_recording(call)) {
    const Tensor codes = leaf::unpack(call.input, call.scheme.qtype, size);
    return leaf::map(Op::Dequantize, call.with_input(codes), dtype, true);
  }
  return below_autograd(leaf::dequantize_packed, call, size, dtype);
}

TensorTriple composed_backward(const Call& call, std::string_view name, const Tensor& grad,
                               Wanted wanted) {
  const Op op = op_named(name);
  check_backward(op, call, grad, wanted);
  return Jacobian(op, call, (op == Op::Dequantize ? grad : call.input).scalar_type())
      .backward(grad, wanted);
}

// Uses the fused kernel, except in two cases. It has no derivative, so it can't be used while the
// backward pass is itself recorded. It also doesn't know which way a stochastic rounding went,
// which the gradient of fake_quantize's scale depends on.
TensorTriple backward(const Call& call, std::string_view name, const Tensor& grad, Wanted wanted) {
  const Op op = op_named(name);
  if (is_recording(call) || is_recording(grad) ||
      (is_given(call.seed) && op == Op::FakeQuantize && wanted[1])) {
    return composed_backward(call, name, grad, wanted);
  }
  const Tensor input = op == Op::Dequantize ? with_levels(call) : call.input;
  return leaf::fused_backward(op, call.with_input(input), grad, wanted);
}

TORCH_LIBRARY_IMPL(torchq, Autograd, m) {
  m.impl("_quantize", TORCHQ_FLAT(map<Op::Quantize>));
  m.impl("_dequantize", TORCHQ_FLAT(map<Op::Dequantize>));
  m.impl("_fake_quantize", TORCHQ_FLAT(map<Op::FakeQuantize>));
  m.impl("_dequantize_packed", TORCHQ_FLAT(dequantize_packed));
  m.impl("_quantize_range", TORCHQ_FLAT(quantize_range));
  m.impl("_dequantize_range", TORCHQ_FLAT(dequantize_range));
  for (const char* without_gradient :
       {"choose_qparams", "_quantize_dynamic", "_quantize_blocks", "_quantize_packed",
        "_requantize", "_pack", "_unpack", "_map_into", "_fused_backward", "_look_up"}) {
    m.impl(without_gradient, torch::CppFunction::makeFallthrough());
  }
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) {
  m.impl("_backward", TORCHQ_FLAT(backward));
}

TORCH_LIBRARY_IMPL(torchq, FuncTorchBatchedDecomposition, m) {
  m.impl("_backward", TORCHQ_FLAT(composed_backward));
}

// The older vmap, behind is_grads_batched and vectorize=True.
TORCH_LIBRARY_IMPL(torchq, Batched, m) { m.impl("_backward", TORCHQ_FLAT(composed_backward)); }

}  // namespace
}  // namespace torchq::autograd
