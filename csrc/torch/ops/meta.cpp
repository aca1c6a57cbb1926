// Shapes, strides and dtypes of the leaves' results, for tracing and the meta device.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "torch/ops/block_formats.h"
#include "torch/ops/leaves/list.h"
#include "torch/ops/linear.h"
#include "torch/ops/range.h"
#include "torch/ops/requantize.h"

namespace torchq::meta {
namespace {

Tensor empty(c10::SymIntArrayRef size, ScalarType dtype, const Tensor& on) {
  return at::empty_symint(size, on.options().dtype(dtype));
}

// A dense layout is kept; any other gives a contiguous result.
Tensor empty_laid_out_as(const Tensor& input, ScalarType dtype) {
  if (!input.is_non_overlapping_and_dense()) return empty(input.sym_sizes(), dtype, input);
  return at::empty_strided_symint(input.sym_sizes(), input.sym_strides(),
                                  input.options().dtype(dtype));
}

Tensor map(Op op, const Call& call, ScalarType dtype) {
  check_map(op, call, dtype);
  return empty_laid_out_as(call.input, dtype);
}

Tensor quantize(const Call& call, ScalarType dtype, bool /*check*/) {
  return map(Op::Quantize, call, dtype);
}

Tensor dequantize(const Call& call, ScalarType dtype, bool /*check*/) {
  return map(Op::Dequantize, call, dtype);
}

Tensor fake_quantize(const Call& call, ScalarType dtype, bool /*check*/) {
  return map(Op::FakeQuantize, call, dtype);
}

void map_into(const Call& call, std::string_view op, const Tensor& out) {
  check_map_into(op_named(op), call, out);
}

TensorTriple fused_backward(const Call& call, std::string_view op, const Tensor& grad,
                            Wanted wanted) {
  check_backward(op_named(op), call, grad, wanted);
  const auto like = [](const Tensor& t) { return empty(t.sym_sizes(), t.scalar_type(), t); };
  return {wanted[0] ? empty_laid_out_as(call.input, call.input.scalar_type()) : Tensor(),
          wanted[1] ? like(call.scale) : Tensor(),
          wanted[2] ? like(*call.second_parameter()) : Tensor()};
}

TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
  const Checked checked = check_choice(x, scheme, symmetric);
  const c10::SymDimVector shape = checked.blocks.scale_shape(x.sym_sizes());
  return {empty(shape, chosen_scale_dtype(x), x), empty(shape, storage_of(checked.qtype), x)};
}

Tensor empty_packed(const Tensor& x, const QType& qtype) {
  return empty(packed_shape(x.sym_sizes(), qtype), at::kByte, x);
}

TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed) {
  const auto [scale, zero_point] = choose_qparams(x, scheme, symmetric);
  const QType& qtype = qtype_named(scheme.qtype);
  return {packed ? empty_packed(x, qtype) : empty_laid_out_as(x, storage_of(qtype)), scale,
          zero_point};
}

TensorPair quantize_blocks(const BlockFormatCall& call) {
  const auto [qtype, blocks] = check_block_format(call);
  const Tensor& x = call.x;
  return {!call.encodes ? empty({c10::SymInt(0)}, at::kByte, x)
          : call.packed ? empty_packed(x, qtype)
                        : empty_laid_out_as(x, call.code_dtype(qtype)),
          empty(blocks.scale_shape(x.sym_sizes()), call.scale_dtype(qtype), x)};
}

Tensor quantize_packed(const Call& call, bool /*check*/) {
  const QType& qtype = qtype_named(call.scheme.qtype);
  check_map(Op::Quantize, call, storage_of(qtype));
  return empty_packed(call.input, qtype);
}

Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  check_dequantize_packed(call, size, dtype);
  return empty(size, dtype, call.input);
}

Tensor unpack(const Tensor& packed, std::string_view name, c10::SymIntArrayRef size) {
  const QType& qtype = qtype_named(name);
  check_packed(packed, qtype, size);
  return empty(size, storage_of(qtype), packed);
}

Tensor pack(const Tensor& codes, std::string_view qtype) {
  return empty(check_pack(codes, qtype_named(qtype)), at::kByte, codes);
}

Tensor requantize(const RequantizeCall& call) {
  return empty_laid_out_as(call.source.input, storage_of(check_requantize(call).qtype));
}

TensorTriple quantize_range(const RangeCall& call, ScalarType dtype) {
  check_quantize_range(call, dtype);
  const auto end = [&] { return empty({c10::SymInt(1)}, at::kFloat, call.input); };
  return {empty_laid_out_as(call.input, dtype), end(), end()};
}

Tensor dequantize_range(const RangeCall& call) {
  check_dequantize_range(call);
  return empty_laid_out_as(call.input, at::kFloat);
}

Tensor linear(const LinearCall& call) {
  check_linear(call);
  return empty(with_last(call.x, call.weights.input.sym_size(0)), call.x.scalar_type(), call.x);
}

Tensor matmul(const MatmulCall& call) {
  check_matmul(call);
  return empty(with_last(call.x, call.columns), call.x.scalar_type(), call.x);
}

TORCH_LIBRARY_IMPL(torchq, Meta, m) {
#define TORCHQ_REGISTER(name, function) m.impl(name, TORCHQ_FLAT(function));
  TORCHQ_FOR_EACH_LEAF(TORCHQ_REGISTER)
#undef TORCHQ_REGISTER
}

}  // namespace
}  // namespace torchq::meta
