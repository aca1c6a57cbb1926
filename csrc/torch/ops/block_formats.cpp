// The public ops of MX and NVFP4, which bring their own block size and choose their own scales.
#include "torch/ops/block_formats.h"

#include <ATen/ops/ones.h>
#include <torch/library.h>

#include "torch/ops/leaf_handle.h"
#include "torch/ops/recording.h"

namespace torchq {
namespace {

// A block format as it applies to one input. It owns the block size that its Scheme points to.
class Format {
 public:
  Format(std::string_view name, const Tensor& input)
      : qtype(qtype_named(name)), block_(qtype.block), has_rows_(input.dim() > 0) {
    TORCH_CHECK(qtype.is_block_format(), "torchq: qtype must be a block format (",
                qtype_names(true), "), but got '", name, "'");
  }

  Scheme scheme() const { return {qtype.name, {}, has_rows_ ? BlockSize(block_) : BlockSize()}; }

  Call call(const Tensor& input, const Tensor& scale, const OptionalTensor& tensor_scale) const {
    return {.input = input, .scale = scale, .scheme = scheme(), .tensor_scale = tensor_scale};
  }

  OptionalTensor tensor_scale(const Tensor& x, const OptionalTensor& given) const {
    if (is_given(given)) return given;
    if (qtype.scaling != Scaling::Float8) return {};
    return std::get<0>(leaf::choose_qparams(x, {kTensorScale.name}, true));
  }

  const QType& qtype;

 private:
  int64_t block_;
  bool has_rows_;
};

TensorTriple quantize_blocks(const Tensor& x, std::string_view name, const OptionalTensor& given,
                             std::optional<ScalarType> wanted) {
  const Format format(name, x);
  const OptionalTensor tensor_scale = format.tensor_scale(x, given);
  const ScalarType storage = storage_of(format.qtype);
  const ScalarType dtype =
      wanted.value_or(is_recording(x) ? floating_codes(x.scalar_type(), format.qtype) : storage);
  auto [codes, scale] =
      leaf::quantize_blocks({x, tensor_scale, name, dtype == storage, false, true});
  if (dtype != storage)
    codes = leaf::map(Op::Quantize, format.call(x, scale, tensor_scale), dtype, false);
  const Tensor used = given          ? given->clone()
                      : tensor_scale ? *tensor_scale
                                     : at::ones({}, x.options().dtype(chosen_scale_dtype(x)));
  return {codes, scale, used};
}

Tensor dequantize_blocks(const Tensor& q, const Tensor& scale, const OptionalTensor& tensor_scale,
                         std::string_view name, std::optional<ScalarType> dtype) {
  const Format format(name, q);
  TORCH_CHECK(tensor_scale || format.qtype.scaling != Scaling::Float8, "torchq: ", name,
              " needs the tensor_scale that came with its scales");
  return leaf::map(Op::Dequantize, format.call(q, scale, tensor_scale),
                   dtype.value_or(tensor_scale ? tensor_scale->scalar_type() : at::kFloat), true);
}

Tensor fake_quantize_blocks(const Tensor& x, std::string_view name, const OptionalTensor& given) {
  const Format format(name, x);
  const OptionalTensor tensor_scale = format.tensor_scale(x, given);
  const Tensor scale = std::get<1>(leaf::quantize_blocks({x, tensor_scale, name, false, false}));
  return leaf::map(Op::FakeQuantize, format.call(x, scale, tensor_scale), x.scalar_type(), false);
}

void register_block_ops(torch::Library& m) {
  m.impl("quantize_blocks", TORCH_FN(quantize_blocks));
  m.impl("dequantize_blocks", TORCH_FN(dequantize_blocks));
  m.impl("fake_quantize_blocks", TORCH_FN(fake_quantize_blocks));
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) { register_block_ops(m); }
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatchedDecomposition, m) { register_block_ops(m); }

}  // namespace

Checked check_block_format(const BlockFormatCall& call) {
  const Format format(call.qtype, call.x);
  check_floating("x", call.x.scalar_type());
  if (is_given(call.tensor_scale)) {
    check_takes_tensor_scale(format.qtype);
    check_floating("tensor_scale", call.tensor_scale->scalar_type());
    check_device("tensor_scale", *call.tensor_scale, call.x);
    TORCH_CHECK(is_single(*call.tensor_scale),
                "torchq: tensor_scale must have one element, but has shape ",
                call.tensor_scale->sym_sizes());
  }
  return {format.qtype, Blocks(format.scheme(), call.x.dim())};
}

TensorPair leaf::quantize_blocks(const BlockFormatCall& call) {
  static constinit Handle<TensorPair(const Tensor&, const OptionalTensor&, std::string_view, bool,
                                     bool, bool)>
      leaf("torchq::_quantize_blocks");
  return leaf->call(call.x, call.tensor_scale, call.qtype, call.encodes, call.packed, call.typed);
}

}  // namespace torchq
