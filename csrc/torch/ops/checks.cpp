#include "torch/ops/checks.h"

#include "core/packing.h"

namespace torchq {
namespace {

// With a size that depends on data, this becomes an assertion in the compiled graph.
bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  if (a.size() != b.size()) return false;
  for (size_t d = 0; d < a.size(); ++d) {
    const auto known = a[d].maybe_as_int();
    if (known && known == b[d].maybe_as_int()) continue;
    if (!a[d].sym_eq(b[d]).expect_true(__FILE__, __LINE__)) return false;
  }
  return true;
}

std::string describe(const Scheme& scheme) {
  return scheme.axis ? c10::str("axis=", *scheme.axis)
                     : c10::str("block_size=", *scheme.block_size);
}

void check_codes(ScalarType codes, const QType& qtype) {
  TORCH_CHECK(is_real(codes) || holds_codes(codes, qtype), "torchq: q has dtype ",
              dtype_name(codes), ", which can't hold the codes of qtype ", qtype.name,
              "; expected ", dtype_name(storage_of(qtype)));
}

Checked check_operands(Op op, const Call& call) {
  if (op != Op::Dequantize) check_floating("x", call.input.scalar_type());
  Checked checked = check_parameters(call, call.input.sym_sizes());
  if (op == Op::Dequantize) check_codes(call.input.scalar_type(), checked.qtype);
  if (op != Op::Dequantize && is_given(call.tensor_scale)) check_takes_tensor_scale(checked.qtype);
  TORCH_CHECK(
      !is_given(call.seed) || (op != Op::Dequantize && call.seed->scalar_type() == at::kLong &&
                               is_single(*call.seed) && call.seed->device() == call.input.device()),
      "torchq: a seed is for quantizing, and must be one int64 on the input's device");
  return checked;
}

void check_matches_scale(const char* name, const Tensor& parameter, const Call& call) {
  check_device(name, parameter, call.input);
  TORCH_CHECK(is_single(parameter) || same_shape(parameter.sym_sizes(), call.scale.sym_sizes()),
              "torchq: ", name, " must have one element or the scale's shape ",
              call.scale.sym_sizes(), ", but has shape ", parameter.sym_sizes());
}

void check_zero_point(const Call& call, const QType& qtype) {
  const ScalarType dtype = call.zero_point->scalar_type();
  TORCH_CHECK(dtype == storage_of(qtype) || is_real(dtype) ||
                  (kernel_dtype(dtype) && !at::isFloatingType(dtype)),
              "torchq: zero_point must be int8, uint8, int16, uint16, int32, int64 or floating, "
              "but got ",
              dtype_name(dtype));
  check_matches_scale("zero_point", *call.zero_point, call);
}

void check_offset(const Call& call, const QType& qtype) {
  TORCH_CHECK(qtype.is_integer(), "torchq: only integer types take an offset, but qtype is ",
              qtype.name);
  check_floating("offset", call.offset->scalar_type());
  check_matches_scale("offset", *call.offset, call);
}

void check_tensor_scale(const Call& call) {
  check_floating("tensor_scale", call.tensor_scale->scalar_type());
  check_matches_scale("tensor_scale", *call.tensor_scale, call);
}

}  // namespace

void check_floating(const char* name, ScalarType dtype) {
  TORCH_CHECK(is_real(dtype), "torchq: ", name,
              " must be float32, bfloat16, float16 or float64, but got ", dtype_name(dtype));
}

void check_device(const char* name, const Tensor& parameter, const Tensor& input) {
  TORCH_CHECK(parameter.device() == input.device() || (parameter.dim() == 0 && parameter.is_cpu()),
              "torchq: ", name, " is on device ", parameter.device(), " but the input is on ",
              input.device(), "; expected the same device, or a 0-d CPU tensor");
}

void check_takes_tensor_scale(const QType& qtype) {
  TORCH_CHECK(qtype.scaling == Scaling::Float8, "torchq: ", qtype.name, " takes no tensor_scale");
}

void check_real_scales(const QType& qtype) {
  TORCH_CHECK(!qtype.is_block_format(), "torchq: ", qtype.name,
              " is a block format, with scales of its own; use the ops quantize_blocks, "
              "dequantize_blocks and fake_quantize_blocks, or torchq.quantize");
}

Checked check_parameters(const Call& call, c10::SymIntArrayRef size) {
  Checked checked{qtype_named(call.scheme.qtype), Blocks(call.scheme, size.size())};
  const Tensor& scale = call.scale;
  if (checked.qtype.is_block_format()) {
    const ScalarType expected = scale_storage_of(checked.qtype);
    TORCH_CHECK(scale.scalar_type() == expected || scale.scalar_type() == at::kByte,
                "torchq: ", checked.qtype.name, "'s scale must be ", dtype_name(expected),
                ", or its bits in uint8, but got ", dtype_name(scale.scalar_type()));
  } else {
    check_floating("scale", scale.scalar_type());
  }
  check_device("scale", scale, call.input);
  if (checked.blocks.per_tensor()) {
    TORCH_CHECK(is_single(scale),
                "torchq: scale must have one element when neither axis nor block_size is given, "
                "but has shape ",
                scale.sym_sizes());
  } else {
    const c10::SymDimVector expected = checked.blocks.scale_shape(size);
    TORCH_CHECK(same_shape(scale.sym_sizes(), expected), "torchq: scale must have shape ",
                c10::SymIntArrayRef(expected), " for an input of shape ", size, " with ",
                describe(call.scheme), ", but has shape ", scale.sym_sizes());
  }
  if (is_given(call.zero_point)) check_zero_point(call, checked.qtype);
  if (is_given(call.offset)) check_offset(call, checked.qtype);
  if (is_given(call.tensor_scale)) check_tensor_scale(call);
  return checked;
}

void check_result_codes(ScalarType dtype, const QType& qtype) {
  TORCH_CHECK(dtype == storage_of(qtype) ||
                  ((is_real(dtype) || !qtype.is_integer()) && holds_codes(dtype, qtype)),
              "torchq: the result's dtype must be ", dtype_name(storage_of(qtype)),
              " or a floating dtype that holds every ", qtype.name, " code exactly, but got ",
              dtype_name(dtype));
}

Checked check_choice(const Tensor& x, const Scheme& scheme, bool symmetric) {
  check_floating("x", x.scalar_type());
  const QType& qtype = qtype_named(scheme.qtype);
  check_real_scales(qtype);
  TORCH_CHECK(symmetric || qtype.is_integer(), "torchq: ", qtype.name,
              " has no zero point, so symmetric must be True");
  return {qtype, Blocks(scheme, x.dim())};
}

Checked check_map(Op op, const Call& call, ScalarType dtype) {
  Checked checked = check_operands(op, call);
  if (op == Op::Quantize) {
    check_result_codes(dtype, checked.qtype);
  } else if (op == Op::Dequantize) {
    check_floating("the result's dtype", dtype);
  } else {
    TORCH_CHECK(dtype == call.input.scalar_type(), "torchq: the result must have x's dtype, ",
                dtype_name(call.input.scalar_type()), ", but got ", dtype_name(dtype));
  }
  return checked;
}

Checked check_map_into(Op op, const Call& call, const Tensor& out) {
  Checked checked = check_map(op, call, out.scalar_type());
  TORCH_CHECK(out.sym_sizes() == call.input.sym_sizes() && out.device() == call.input.device(),
              "torchq: out must have the input's shape and device");
  return checked;
}

Checked check_backward(Op op, const Call& call, const Tensor& grad, Wanted wanted) {
  Checked checked = check_operands(op, call);
  check_floating("grad", grad.scalar_type());
  TORCH_CHECK(
      grad.device() == call.input.device() && same_shape(grad.sym_sizes(), call.input.sym_sizes()),
      "torchq: grad must have the input's shape ", call.input.sym_sizes(), " on ",
      call.input.device(), ", but has shape ", grad.sym_sizes(), " on ", grad.device());
  TORCH_CHECK(!wanted[0] || is_real(call.input.scalar_type()),
              "torchq: integer codes have no gradient");
  TORCH_CHECK(!checked.qtype.is_block_format() || !(wanted[1] || wanted[2]),
              "torchq: ", checked.qtype.name,
              "'s scales have no gradient, but one requires it; detach it");
  TORCH_CHECK(!wanted[2] || checked.qtype.is_integer(), "torchq: ", checked.qtype.name,
              "'s zero_point is always 0, but it requires a gradient; leave it out");
  TORCH_CHECK(!wanted[2] || is_given(call.offset) ||
                  (is_given(call.zero_point) && is_real(call.zero_point->scalar_type())),
              "torchq: only a floating zero_point has a gradient");
  return checked;
}

Checked check_dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  check_packed(call.input, qtype_named(call.scheme.qtype), size);
  check_floating("the result's dtype", dtype);
  return check_parameters(call, size);
}

c10::SymDimVector packed_shape(c10::SymIntArrayRef size, const QType& qtype) {
  TORCH_CHECK(qtype.bits < 8, "torchq: only types below 8 bits are packed, but got ", qtype.name);
  if (size.empty()) return {c10::SymInt(1)};
  c10::SymDimVector shape(size.begin(), size.end());
  if (const auto columns = size.back().maybe_as_int()) {
    shape.back() = packed_bytes(*columns, qtype.bits);
  } else {
    shape.back() = (size.back() * qtype.bits + 7) / 8;
  }
  return shape;
}

c10::SymDimVector check_pack(const Tensor& codes, const QType& qtype) {
  TORCH_CHECK(codes.scalar_type() == storage_of(qtype), "torchq: ", qtype.name, " codes must be ",
              dtype_name(storage_of(qtype)), ", but got ", dtype_name(codes.scalar_type()));
  return packed_shape(codes.sym_sizes(), qtype);
}

void check_packed(const Tensor& packed, const QType& qtype, c10::SymIntArrayRef size) {
  for (const c10::SymInt& extent : size) {
    TORCH_SYM_CHECK(extent.sym_ge(0), "torchq: size must not be negative, but got ", size);
  }
  const c10::SymDimVector expected = packed_shape(size, qtype);
  TORCH_CHECK(packed.scalar_type() == at::kByte && same_shape(packed.sym_sizes(), expected),
              "torchq: packed ", qtype.name, " codes of shape ", size, " must be uint8 of shape ",
              c10::SymIntArrayRef(expected), ", but got ", dtype_name(packed.scalar_type()),
              " of shape ", packed.sym_sizes());
}

}  // namespace torchq
