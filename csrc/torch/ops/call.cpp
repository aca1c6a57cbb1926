#include "torch/ops/call.h"

#include "torch/ops/leaf_handle.h"
#include "torch/ops/types.h"

namespace torchq {

OwnedCall Call::transformed(Tensor other, c10::function_ref<Tensor(const Tensor&)> change) const {
  const auto if_given = [&](const OptionalTensor& parameter) {
    return is_given(parameter) ? change(*parameter) : OptionalTensor();
  };
  const bool is_for_columns = matrix_qtype_named(scheme.qtype).is_rotated();
  return {std::move(other),
          change(scale),
          scheme,
          if_given(zero_point),
          if_given(offset),
          is_for_columns ? tensor_scale : if_given(tensor_scale),
          seed};
}

Call call_from_schema(const Tensor& input, const Tensor& scale, const OptionalTensor& second,
                      const Scheme& scheme, bool offsets, const OptionalTensor& seed) {
  if (!is_given(second)) return {.input = input, .scale = scale, .scheme = scheme, .seed = seed};
  const QType& qtype = matrix_qtype_named(scheme.qtype);
  const bool is_tensor_scale = !offsets && (qtype.is_block_format() || qtype.is_for_matrices());
  return {.input = input,
          .scale = scale,
          .scheme = scheme,
          .zero_point = offsets || is_tensor_scale ? kAbsent : second,
          .offset = offsets ? second : kAbsent,
          .tensor_scale = is_tensor_scale ? second : kAbsent,
          .seed = seed};
}

const char* name_of(Op op) {
  return op == Op::Quantize ? "quantize" : op == Op::Dequantize ? "dequantize" : "fake_quantize";
}

Op op_named(std::string_view name) {
  for (const Op op : {Op::Quantize, Op::Dequantize, Op::FakeQuantize}) {
    if (name == name_of(op)) return op;
  }
  TORCH_CHECK(false, "torchq: op must be quantize, dequantize or fake_quantize, but got '", name,
              "'");
}

namespace leaf {

Tensor map(Op op, const Call& call, ScalarType dtype, bool check) {
  using Leaf = SeededHandle<Tensor, ScalarType, bool>;
  static constinit Leaf leaves[] = {Leaf("torchq::_quantize"), Leaf("torchq::_dequantize"),
                                    Leaf("torchq::_fake_quantize")};
  return leaves[static_cast<int>(op)](call, call.seed, dtype, check);
}

void map_into(Op op, const Call& call, const Tensor& out) {
  static constinit SeededHandle<void, std::string_view, const Tensor&> leaf("torchq::_map_into");
  leaf(call, call.seed, name_of(op), out);
}

using BackwardHandle = SeededHandle<TensorTriple, std::string_view, const Tensor&, Wanted>;

TensorTriple backward(Op op, const Call& call, const Tensor& grad, Wanted wanted) {
  static constinit BackwardHandle leaf("torchq::_backward");
  return leaf(call, call.seed, name_of(op), grad, wanted);
}

TensorTriple fused_backward(Op op, const Call& call, const Tensor& grad, Wanted wanted) {
  static constinit BackwardHandle leaf("torchq::_fused_backward");
  return leaf(call, call.seed, name_of(op), grad, wanted);
}

TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
  static constinit Handle<TensorPair(const Tensor&, std::string_view, Axis, BlockSize, bool)> leaf(
      "torchq::choose_qparams");
  return leaf->call(x, scheme.qtype, scheme.axis, scheme.block_size, symmetric);
}

TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed) {
  static constinit Handle<TensorTriple(const Tensor&, std::string_view, Axis, BlockSize, bool,
                                       bool)>
      leaf("torchq::_quantize_dynamic");
  return leaf->call(x, scheme.qtype, scheme.axis, scheme.block_size, symmetric, packed);
}

Tensor quantize_packed(const Call& call, bool check) {
  static constinit SeededHandle<Tensor, bool> leaf("torchq::_quantize_packed");
  return leaf(call, call.seed, check);
}

Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  static constinit SeededHandle<Tensor, c10::SymIntArrayRef, ScalarType> leaf(
      "torchq::_dequantize_packed");
  return leaf(call, call.seed, size, dtype);
}

Tensor unpack(const Tensor& packed, std::string_view qtype, c10::SymIntArrayRef size) {
  static constinit Handle<Tensor(const Tensor&, std::string_view, c10::SymIntArrayRef)> leaf(
      "torchq::_unpack");
  return leaf->call(packed, qtype, size);
}

}  // namespace leaf
}  // namespace torchq
