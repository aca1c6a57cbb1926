#include "ops/call.h"

namespace torchq {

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
namespace {

template <class Result, class... Rest>
struct CallLeaf {
  using Signature = Result(const Tensor&, const Tensor&, const OptionalTensor&, std::string_view,
                           Axis, BlockSize, bool, const OptionalTensor&, Rest...);

  explicit CallLeaf(const char* name) : handle(find<Signature>(name)) {}

  Result operator()(const Call& call, Rest... rest) const {
    return handle.call(call.input, call.scale, call.zero_point, call.scheme.qtype, call.scheme.axis,
                       call.scheme.block_size, call.scheme.offsets, call.seed, rest...);
  }

  c10::TypedOperatorHandle<Signature> handle;
};

}  // namespace

Tensor map(Op op, const Call& call, ScalarType dtype, bool check) {
  using Leaf = CallLeaf<Tensor, ScalarType, bool>;
  static const Leaf leaves[] = {Leaf("torchq::_quantize"), Leaf("torchq::_dequantize"),
                                Leaf("torchq::_fake_quantize")};
  return leaves[static_cast<int>(op)](call, dtype, check);
}

void map_into(Op op, const Call& call, const Tensor& out) {
  static const CallLeaf<void, std::string_view, const Tensor&> leaf("torchq::_map_into");
  leaf(call, name_of(op), out);
}

using BackwardLeaf = CallLeaf<TensorTriple, std::string_view, const Tensor&, Wanted>;

TensorTriple backward(Op op, const Call& call, const Tensor& grad, Wanted wanted) {
  static const BackwardLeaf leaf("torchq::_backward");
  return leaf(call, name_of(op), grad, wanted);
}

TensorTriple fused_backward(Op op, const Call& call, const Tensor& grad, Wanted wanted) {
  static const BackwardLeaf leaf("torchq::_fused_backward");
  return leaf(call, name_of(op), grad, wanted);
}

TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
  static const auto leaf = find<TensorPair(const Tensor&, std::string_view, Axis, BlockSize, bool)>(
      "torchq::choose_qparams");
  return leaf.call(x, scheme.qtype, scheme.axis, scheme.block_size, symmetric);
}

TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed) {
  static const auto leaf =
      find<TensorTriple(const Tensor&, std::string_view, Axis, BlockSize, bool, bool)>(
          "torchq::_quantize_dynamic");
  return leaf.call(x, scheme.qtype, scheme.axis, scheme.block_size, symmetric, packed);
}

Tensor quantize_packed(const Call& call, bool check) {
  static const CallLeaf<Tensor, bool> leaf("torchq::_quantize_packed");
  return leaf(call, check);
}

Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  static const CallLeaf<Tensor, c10::SymIntArrayRef, ScalarType> leaf("torchq::_dequantize_packed");
  return leaf(call, size, dtype);
}

Tensor unpack(const Tensor& packed, std::string_view qtype, c10::SymIntArrayRef size) {
  static const auto leaf =
      find<Tensor(const Tensor&, std::string_view, c10::SymIntArrayRef)>("torchq::_unpack");
  return leaf.call(packed, qtype, size);
}

}  // namespace leaf
}  // namespace torchq
