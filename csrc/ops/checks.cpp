#include "ops/checks.h"

#include <cmath>
#include <iomanip>
#include <sstream>

#include "core/packing.h"

namespace torchq {
namespace {

// With a size that depends on data, this becomes an assertion in the compiled graph.
bool same_shape(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  if (a.size() != b.size()) return false;
  for (size_t d = 0; d < a.size(); ++d) {
    if (!a[d].sym_eq(b[d]).expect_true(__FILE__, __LINE__)) return false;
  }
  return true;
}

std::string describe(const Scheme& scheme) {
  return scheme.axis ? c10::str("axis=", *scheme.axis)
                     : c10::str("block_size=", *scheme.block_size);
}

void check_codes(ScalarType codes, const QType& qtype) {
  if (at::isFloatingType(codes)) return check_floating("q", codes);
  TORCH_CHECK(holds_codes(codes, qtype), "torchq: q has dtype ", dtype_name(codes),
              ", which can't hold the codes of qtype ", qtype.name, "; expected ",
              dtype_name(storage_of(qtype)));
}

Checked check_operands(Op op, const Call& call) {
  if (op != Op::Dequantize) check_floating("x", call.input.scalar_type());
  Checked checked = check_parameters(call, call.input.sym_sizes());
  if (op == Op::Dequantize) check_codes(call.input.scalar_type(), checked.qtype);
  return checked;
}

std::string value_at(double value, Axis index, int digits) {
  std::ostringstream text;
  text << std::setprecision(digits) << value;
  if (index) text << " at flat index " << *index;
  return text.str();
}

}  // namespace

void check_floating(const char* name, ScalarType dtype) {
  const auto known = kernel_dtype(dtype);
  TORCH_CHECK(known && is_floating(*known), "torchq: ", name,
              " must be float32, bfloat16, float16 or float64, but got ", dtype_name(dtype));
}

void check_device(const char* name, const Tensor& parameter, const Tensor& input) {
  TORCH_CHECK(parameter.device() == input.device() || (parameter.dim() == 0 && parameter.is_cpu()),
              "torchq: ", name, " is on device ", parameter.device(), " but the input is on ",
              input.device(), "; expected the same device, or a 0-d CPU tensor");
}

Checked check_parameters(const Call& call, c10::SymIntArrayRef size) {
  Checked checked{qtype_named(call.scheme.qtype), Blocks(call.scheme, size.size())};
  const Tensor& scale = call.scale;
  check_floating("scale", scale.scalar_type());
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
  if (call.has_zero_point()) {
    const Tensor& zero_point = *call.zero_point;
    const char* name = call.scheme.offsets ? "offset" : "zero_point";
    if (call.scheme.offsets) check_floating(name, zero_point.scalar_type());
    TORCH_CHECK(kernel_dtype(zero_point.scalar_type()),
                "torchq: zero_point must be int8, uint8, int16, uint16, int32, int64 or floating, "
                "but got ",
                dtype_name(zero_point.scalar_type()));
    check_device(name, zero_point, call.input);
    TORCH_CHECK(is_single(zero_point) || same_shape(zero_point.sym_sizes(), scale.sym_sizes()),
                "torchq: ", name, " must have one element or the scale's shape ", scale.sym_sizes(),
                ", but has shape ", zero_point.sym_sizes());
  }
  return checked;
}

void check_result_codes(ScalarType dtype, const QType& qtype) {
  TORCH_CHECK(
      dtype == storage_of(qtype) || (at::isFloatingType(dtype) && holds_codes(dtype, qtype)),
      "torchq: the result's dtype must be ", dtype_name(storage_of(qtype)),
      " or a floating dtype that holds every ", qtype.name, " code exactly, but got ",
      dtype_name(dtype));
}

Checked check_choice(const Tensor& x, const Scheme& scheme) {
  check_floating("x", x.scalar_type());
  return {qtype_named(scheme.qtype), Blocks(scheme, x.dim())};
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

Checked check_backward(Op op, const Call& call, const Tensor& grad, Wanted wanted) {
  Checked checked = check_operands(op, call);
  check_floating("grad", grad.scalar_type());
  TORCH_CHECK(
      grad.device() == call.input.device() && same_shape(grad.sym_sizes(), call.input.sym_sizes()),
      "torchq: grad must have the input's shape ", call.input.sym_sizes(), " on ",
      call.input.device(), ", but has shape ", grad.sym_sizes(), " on ", grad.device());
  TORCH_CHECK(!wanted[0] || call.input.is_floating_point(),
              "torchq: integer codes have no gradient");
  TORCH_CHECK(!wanted[2] || (call.has_zero_point() && call.zero_point->is_floating_point()),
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

Interval valid_scales(ScalarType precision) {
  if (precision == at::kDouble) return {Limits<double>::kSmallest, Limits<double>::kLargest};
  return {Limits<float>::kSmallest, Limits<float>::kLargest};
}

Interval finite_values(ScalarType precision) {
  const double largest = valid_scales(precision).high;
  return {-largest, largest};
}

Interval valid_zero_points(const QType& qtype, bool floating) {
  if (floating) return {-INFINITY, INFINITY};
  return {static_cast<double>(qtype.qmin()), static_cast<double>(qtype.qmax())};
}

void reject_scale(double value, ScalarType precision, Axis index) {
  TORCH_CHECK(false, "torchq: scale must be positive and finite in ", dtype_name(precision),
              ", but got ", value_at(value, index, 7));
}

void reject_zero_point(double value, const QType& qtype, Axis index) {
  TORCH_CHECK(false, "torchq: zero_point must be in [", qtype.qmin(), ", ", qtype.qmax(), "] for ",
              qtype.name, ", but got ", value_at(value, index, 17));
}

void reject_non_finite(const char* name, double value, ScalarType precision, Axis index) {
  TORCH_CHECK(false, "torchq: ", name, " must be finite in ", dtype_name(precision), ", but got ",
              value_at(value, index, 7));
}

void check_finite(const char* name, double value, ScalarType precision) {
  if (!finite_values(precision).contains(value)) reject_non_finite(name, value, precision);
}

void check_scale(double value, ScalarType precision) {
  const double used = precision == at::kDouble ? value : static_cast<float>(value);
  if (!valid_scales(precision).contains(used)) reject_scale(value, precision);
}

}  // namespace torchq
