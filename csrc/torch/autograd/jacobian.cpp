#include "torch/autograd/jacobian.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

namespace torchq::autograd {
namespace {

// A block that is known to cover its dimension broadcasts, however large it is.
bool is_whole(int64_t extent, const c10::SymInt& size) {
  const auto known = size.maybe_as_int();
  return extent == Blocks::kWhole || (known && *known > 0 && extent >= *known);
}

// The floating codes that the call's own rounding gave.
Tensor codes_of(const Call& call, ScalarType dtype) {
  const auto detached = [](const Tensor& t) { return t.detach(); };
  return leaf::map(Op::Quantize, call.transformed(call.input.detach(), detached), dtype, false);
}

}  // namespace

Tensor with_levels(const Call& call) {
  const QType& qtype = qtype_named(call.scheme.qtype);
  if (qtype.is_integer() || qtype.is_block_format() || is_real(call.input.scalar_type()))
    return call.input;
  const Tensor one = at::ones({}, call.input.options().dtype(at::kFloat));
  return leaf::map(Op::Dequantize, {call.input.detach(), one, {qtype.name}}, at::kFloat, false);
}

Jacobian::Jacobian(Op op, const Call& call, ScalarType values)
    : op_(op),
      call_(call),
      blocks_(call.scheme, call.input.dim()),
      precision_(precision_of(op, values, call.scale.scalar_type())) {
  const QType& qtype = qtype_named(call.scheme.qtype);
  if (qtype.is_block_format()) {
    const Tensor ones = at::ones_like(call.input, precision_);
    scale_ = leaf::map(Op::Dequantize, call.with_input(ones), precision_, false);
  } else {
    scale_ = spread(call.scale, precision_);
  }
  qtype.is_integer() ? measure_integers(qtype) : measure_levels(qtype);
}

void Jacobian::measure_levels(const QType& qtype) {
  if (op_ == Op::Dequantize) {
    steps_ = with_levels(call_).to(precision_);
    return;
  }
  const Tensor x = call_.input.to(precision_);
  const double reach = precision_ == at::kDouble ? qtype.reach<double>() : qtype.reach<float>();
  inside_ = (x.detach() / scale_.detach()).abs() <= reach;
  steps_ = codes_of(call_, precision_);
  ratio_ = at::where(inside_, x, 0) / scale_;
}

void Jacobian::measure_integers(const QType& qtype) {
  const Call& call = call_;
  const ScalarType exact = floating_codes(precision_, qtype);
  const double qmin = qtype.qmin(), qmax = qtype.qmax();
  // Rounded quantities are piecewise constant, so second derivatives don't see them.
  const Tensor zero_point =
      is_given(call.zero_point)
          ? spread(call.zero_point->detach(), at::kDouble).round().clamp(qmin, qmax).to(exact)
          : at::zeros({}, call.input.options().dtype(exact));
  if (op_ == Op::Dequantize) {
    steps_ = (call.input.to(exact) - zero_point).to(precision_);
    return;
  }
  Tensor x = call.input.to(precision_);
  if (is_given(call.offset)) x = x - spread(*call.offset, precision_);
  const Tensor rounded = (x.detach() / scale_.detach()).round().to(exact);
  const Tensor steps = rounded.clamp(qmin - zero_point, qmax - zero_point);
  inside_ = steps == rounded;
  steps_ = (is_given(call.seed) ? codes_of(call, exact) - zero_point : steps).to(precision_);
  // Masking first keeps an infinite x from turning second derivatives into NaN.
  ratio_ = at::where(inside_, x, 0) / scale_;
}

Tensor Jacobian::times_input(const Tensor& vector) const {
  if (op_ == Op::Dequantize) return vector * scale_;
  return at::where(inside_, op_ == Op::Quantize ? vector / scale_ : vector, 0);
}

Tensor Jacobian::times_scale(const Tensor& vector) const {
  if (op_ == Op::Quantize) return -(times_input(vector) * ratio_);
  return vector * (op_ == Op::Dequantize ? steps_ : steps_ - ratio_);
}

Tensor Jacobian::times_shift(const Tensor& vector) const {
  const bool has_offset = is_given(call_.offset);
  if (op_ == Op::Quantize) return has_offset ? -times_input(vector) : at::where(inside_, vector, 0);
  const Tensor share = has_offset ? vector : -(vector * scale_);
  return op_ == Op::Dequantize ? share : at::where(inside_, 0, share);
}

TensorTriple Jacobian::backward(const Tensor& grad, Wanted wanted) const {
  const Tensor vector = grad.to(precision_);
  return {wanted[0] ? times_input(vector).to(call_.input.scalar_type()) : Tensor(),
          wanted[1] ? gather(times_scale(vector), call_.scale) : Tensor(),
          wanted[2] ? gather(times_shift(vector), *call_.second_parameter()) : Tensor()};
}

Tensor Jacobian::forward(const Tensor& input, const Tensor& scale, const Tensor& shift) const {
  Tensor sum = at::zeros_symint(call_.input.sym_sizes(), call_.input.options().dtype(precision_));
  if (input.defined()) sum = sum + times_input(input.to(precision_));
  if (scale.defined()) sum = sum + times_scale(spread(scale, precision_));
  if (shift.defined()) sum = sum + times_shift(spread(shift, precision_));
  return sum;
}

Tensor Jacobian::spread(const Tensor& parameter, ScalarType dtype) const {
  const Tensor& input = call_.input;
  const Tensor converted = parameter.to(input.device(), dtype);
  if (is_single(parameter)) return converted.reshape({});
  Tensor result = converted.reshape_symint(blocks_.grid(input.sym_sizes()));
  for (int64_t d = 0; d < input.dim(); ++d) {
    const int64_t extent = blocks_.extents()[d];
    if (extent == 1 || is_whole(extent, input.sym_size(d))) continue;
    const Tensor positions = at::arange(input.sym_size(d), input.options().dtype(at::kLong));
    result = result.index_select(d, positions.div(extent, "floor"));
  }
  return result;
}

Tensor Jacobian::gather(Tensor shares, const Tensor& parameter) const {
  if (is_single(parameter)) {
    shares = shares.sum();
  } else {
    const c10::SymDimVector grid = blocks_.grid(call_.input.sym_sizes());
    for (int64_t d = 0; d < call_.input.dim(); ++d) {
      const int64_t extent = blocks_.extents()[d];
      const c10::SymInt size = call_.input.sym_size(d);
      if (is_whole(extent, size)) {
        shares = shares.sum(d, true);
      } else if (extent > 1) {
        const Tensor padded =
            at::constant_pad_nd_symint(shares.movedim(d, -1), {0, grid[d] * extent - size});
        // The older vmap has no rule for unflatten.
        c10::SymDimVector divided(padded.sym_sizes().begin(), padded.sym_sizes().end() - 1);
        divided.append({grid[d], extent});
        shares = padded.reshape_symint(divided).sum(-1).movedim(-1, d);
      }
    }
  }
  return shares.reshape_symint(parameter.sym_sizes())
      .to(parameter.device(), parameter.scalar_type());
}

}  // namespace torchq::autograd
