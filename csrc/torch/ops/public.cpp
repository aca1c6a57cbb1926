// The public ops that take a scale. Each turns numbers into tensors, settles the result's dtype and
// calls a leaf.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include "torch/ops/checks.h"
#include "torch/ops/recording.h"
#include "torch/ops/value_checks.h"

namespace torchq {
namespace {

using OptionalDtype = std::optional<ScalarType>;

// The arguments after the zero point, as the caller gave them.
struct Options {
  std::optional<std::string_view> qtype;
  Axis axis;
  BlockSize block_size;
  OptionalDtype dtype = {};

  Scheme scheme(const Tensor& input) const {
    const QType& found = qtype ? qtype_named(*qtype) : qtype_held_in(input.scalar_type());
    check_real_scales(found);
    return {found.name, axis, block_size};
  }
};

// Wraps a number in a 0-d CPU tensor. This skips the dispatcher, unless a tracer or a tensor
// subclass has to see the tensor being made.
template <class T>
Tensor number_for(const Tensor& input, T value) {
  constexpr ScalarType dtype = c10::CppTypeToScalarType<T>::value;
  if (at::isTensorSubclassLike(input))
    return at::scalar_tensor(value, at::dtype(dtype).device(at::kCPU));
  Tensor number = at::detail::empty_cpu({}, dtype);
  *static_cast<T*>(number.mutable_data_ptr()) = value;
  return number;
}

ScalarType default_dtype(Op op, const Call& call) {
  if (op == Op::Dequantize) return call.scale.scalar_type();
  if (op == Op::FakeQuantize) return call.input.scalar_type();
  const QType& qtype = qtype_named(call.scheme.qtype);
  return is_recording(call) ? floating_codes(call.input.scalar_type(), qtype) : storage_of(qtype);
}

Tensor with_tensors(Op op, const Tensor& input, const Tensor& scale,
                    const OptionalTensor& zero_point, const Options& options) {
  const Call call{input, scale, options.scheme(input), zero_point};
  return leaf::map(op, call, options.dtype ? *options.dtype : default_dtype(op, call), true);
}

Tensor with_int_zero_point(Op op, const Tensor& input, const Tensor& scale, int64_t zero_point,
                           const Options& options) {
  if (zero_point == 0) return with_tensors(op, input, scale, {}, options);
  const QType& qtype = qtype_named(options.scheme(input).qtype);
  Requirement::of_zero_point(qtype, at::kLong)->check(zero_point);
  return with_tensors(op, input, scale, number_for(input, static_cast<int32_t>(zero_point)),
                      options);
}

Tensor with_numbers(Op op, const Tensor& input, double scale, int64_t zero_point,
                    const Options& options) {
  const ScalarType values =
      op == Op::Dequantize ? options.dtype.value_or(at::kFloat) : input.scalar_type();
  const ScalarType precision = precision_of(op, values, at::kFloat);
  if (op != Op::Dequantize) positive(precision).check(scale);
  const Tensor number = precision == at::kDouble ? number_for(input, scale)
                                                 : number_for(input, static_cast<float>(scale));
  return with_int_zero_point(op, input, number, zero_point, options);
}

// Whether writing `out` could overwrite elements of an operand before they are read. An overlap is
// safe only if each element of the result replaces the element that it is computed from.
bool clobbers(const Tensor& out, const Tensor& operand, bool elementwise) {
  if (!out.is_alias_of(operand)) return false;
  const at::MemOverlapStatus overlap = at::get_overlap_status(out, operand);
  const bool in_place = elementwise && overlap == at::MemOverlapStatus::Full &&
                        out.element_size() == operand.element_size() &&
                        out.sizes() == operand.sizes();
  return overlap != at::MemOverlapStatus::No && !in_place;
}

Tensor& into(Op op, const Call& call, OptionalDtype dtype, Tensor& out) {
  TORCH_CHECK(!is_recording(call) && !is_recording(out), "torchq: ", name_of(op),
              " with out= has no gradient, but an argument requires one; detach it or drop out=");
  TORCH_CHECK(!dtype || *dtype == out.scalar_type(), "torchq: out has dtype ",
              dtype_name(out.scalar_type()), " but dtype is ", dtype_name(*dtype));
  TORCH_CHECK(out.device() == call.input.device(), "torchq: out is on device ", out.device(),
              " but the input is on ", call.input.device());
  const Tensor& zero_point = is_given(call.zero_point) ? *call.zero_point : call.scale;
  const bool direct = !at::areAnyTensorSubclassLike({call.input, call.scale, zero_point, out}) &&
                      out.sizes() == call.input.sizes() && !clobbers(out, call.input, true) &&
                      !clobbers(out, call.scale, false) && !clobbers(out, zero_point, false);
  if (direct) {
    out.unsafeGetTensorImpl()->bump_version();
    leaf::map_into(op, call, out);
    return out;
  }
  const Tensor result = leaf::map(op, call, out.scalar_type(), true);
  at::native::resize_output_symint(out, result.sym_sizes());
  return out.copy_(result);
}

// `Tail` is the schema's arguments after the zero point, in the order of Options.
template <Op op, class... Tail>
struct Overloads {
  static Tensor tensors(const Tensor& input, const Tensor& scale, const OptionalTensor& zero_point,
                        Tail... tail) {
    return with_tensors(op, input, scale, zero_point, {tail...});
  }

  static Tensor int_zero_point(const Tensor& input, const Tensor& scale, int64_t zero_point,
                               Tail... tail) {
    return with_int_zero_point(op, input, scale, zero_point, {tail...});
  }

  static Tensor scalar(const Tensor& input, double scale, int64_t zero_point, Tail... tail) {
    return with_numbers(op, input, scale, zero_point, {tail...});
  }

  static Tensor& out(const Tensor& input, const Tensor& scale, const OptionalTensor& zero_point,
                     Tail... tail, Tensor& out) {
    const Options options{tail...};
    return into(op, {input, scale, options.scheme(input), zero_point}, options.dtype, out);
  }

  static void register_in(torch::Library& m) {
    const std::string name = name_of(op);
    m.impl(name.c_str(), TORCH_FN(tensors));
    m.impl((name + ".int_zero_point").c_str(), TORCH_FN(int_zero_point));
    m.impl((name + ".scalar").c_str(), TORCH_FN(scalar));
    m.impl((name + ".out").c_str(), TORCH_FN(out));
  }
};

template <Op op>
Tensor with_offset(const Tensor& input, const Tensor& scale, const Tensor& offset,
                   std::string_view qtype, Axis axis, BlockSize block_size, OptionalDtype dtype) {
  const OptionalTensor operand = offset;
  const Call call{
      .input = input, .scale = scale, .scheme = {qtype, axis, block_size}, .offset = operand};
  return leaf::map(op, call, dtype ? *dtype : default_dtype(op, call), true);
}

Tensor dequantize_offset(const Tensor& q, const Tensor& scale, const Tensor& offset, Axis axis,
                         BlockSize block_size, OptionalDtype dtype) {
  return with_offset<Op::Dequantize>(q, scale, offset, qtype_held_in(q.scalar_type()).name, axis,
                                     block_size, dtype);
}

Tensor fake_quantize_offset(const Tensor& x, const Tensor& scale, const Tensor& offset,
                            std::string_view qtype, Axis axis, BlockSize block_size) {
  return with_offset<Op::FakeQuantize>(x, scale, offset, qtype, axis, block_size, {});
}

// Tracers see ATen's own random op here, and so do checkpointing, CUDA graphs and vmap.
Tensor draw_seed(const Tensor& x) {
  return at::randint(INT64_MAX, {1}, at::dtype(at::kLong).device(x.device()));
}

template <Op op, class... Dtype>
Tensor stochastic(const Tensor& x, const Tensor& scale, const OptionalTensor& zero_point,
                  std::string_view qtype, Axis axis, BlockSize block_size, Dtype... dtype) {
  const Options options{qtype, axis, block_size, dtype...};
  const OptionalTensor seed = draw_seed(x);
  const Call call{.input = x,
                  .scale = scale,
                  .scheme = options.scheme(x),
                  .zero_point = zero_point,
                  .seed = seed};
  return leaf::map(op, call, options.dtype ? *options.dtype : default_dtype(op, call), true);
}

TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric) {
  if (!is_recording(x)) return leaf::quantize_dynamic(x, scheme, symmetric, false);
  const auto [scale, zero_point] = leaf::choose_qparams(x, scheme, symmetric);
  const ScalarType dtype = floating_codes(x.scalar_type(), qtype_named(scheme.qtype));
  return {leaf::map(Op::Quantize, {x, scale, scheme, zero_point}, dtype, false), scale, zero_point};
}

void register_random_ops(torch::Library& m) {
  m.impl("quantize_stochastic", TORCH_FN((stochastic<Op::Quantize, OptionalDtype>)));
  m.impl("fake_quantize_stochastic", TORCH_FN(stochastic<Op::FakeQuantize>));
  m.impl("_draw_seed", TORCH_FN(draw_seed));
}

void register_public_ops(torch::Library& m) {
  using Name = std::string_view;
  Overloads<Op::Quantize, Name, Axis, BlockSize, OptionalDtype>::register_in(m);
  Overloads<Op::Dequantize, std::optional<Name>, Axis, BlockSize, OptionalDtype>::register_in(m);
  Overloads<Op::FakeQuantize, Name, Axis, BlockSize>::register_in(m);
  m.impl("quantize_offset", TORCH_FN(with_offset<Op::Quantize>));
  m.impl("dequantize_offset", TORCH_FN(dequantize_offset));
  m.impl("fake_quantize_offset", TORCH_FN(fake_quantize_offset));
  register_random_ops(m);
  m.impl("quantize_dynamic", TORCHQ_FLAT(quantize_dynamic));
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) { register_public_ops(m); }

// Without this, vmap would loop over the batch instead of reaching the leaves' rules.
TORCH_LIBRARY_IMPL(torchq, FuncTorchBatchedDecomposition, m) { register_public_ops(m); }

// vmap must see the seed being drawn even if no operand is batched.
TORCH_LIBRARY_IMPL(torchq, FuncTorchVmapMode, m) { register_random_ops(m); }

}  // namespace
}  // namespace torchq
