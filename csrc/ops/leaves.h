// The leaves' kernels, up to the point where a device takes over: checks, dense operands, outputs.
//
// A Backend has these static functions, of which the last four are never given an empty tensor:
//
//   Tensor empty(size, stride, dtype, device)
//   void check_values(const Call&, Op, const QType&, ScalarType precision)
//   Tensor total(const Tensor&)       the 0-d sum, the same from run to run
//   void map(Device, const Layout&, const MapArgs&)
//   void choose(Device, const Layout&, const MapArgs&, bool symmetric)
//                                     writes the parameters, and quantizes if there is an output
//   void backward(Device, const Layout&, const BackwardArgs&)
//   void unpack(Device, const UnpackArgs&)
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "core/args.h"
#include "ops/checks.h"
#include "ops/geometry.h"

namespace torchq {

template <class Backend>
class Leaves {
 public:
  static void register_in(torch::Library& m) {
    m.impl("_quantize", TORCHQ_FLAT(quantize));
    m.impl("_dequantize", TORCHQ_FLAT(dequantize));
    m.impl("_fake_quantize", TORCHQ_FLAT(fake_quantize));
    m.impl("_map_into", TORCHQ_FLAT(map_into));
    m.impl("_fused_backward", TORCHQ_FLAT(fused_backward));
    m.impl("choose_qparams", TORCHQ_FLAT(choose_qparams));
    m.impl("_quantize_dynamic", TORCHQ_FLAT(quantize_dynamic));
    m.impl("_quantize_packed", TORCHQ_FLAT(quantize_packed));
    m.impl("_dequantize_packed", TORCHQ_FLAT(dequantize_packed));
    m.impl("_unpack", TORCH_FN(unpack));
  }

 private:
  // A call's parameters in the kernels' order, with the tensors that keep them alive.
  struct Bound {
    Bound(const Call& call, const Geometry& geometry, const QType& qtype, ScalarType precision)
        : scale(geometry.in_kernel_order(call.scale)),
          parameters{qtype, precision == at::kDouble, array_of(scale), {}} {
      if (scale.is_cpu() && !call.input.is_cpu()) {
        parameters.scale = {};
        parameters.shared_scale = only_value(scale);
      }
      if (!call.has_zero_point()) return;
      const Tensor& given = *call.zero_point;
      if (given.numel() == 1 && given.is_cpu()) {
        parameters.shared_zero_point = only_value(given);
        return;
      }
      parameters.one_zero_point = given.numel() == 1;
      zero_point = parameters.one_zero_point ? given : geometry.in_kernel_order(given);
      parameters.zero_point = array_of(zero_point);
    }

    Tensor scale, zero_point;
    Parameters parameters;
  };

  static Tensor empty(at::IntArrayRef size, ScalarType dtype, const Tensor& on) {
    return Backend::empty(size, c10::contiguous_strides(size), dtype, on.device());
  }

  static Tensor empty_laid_out_as(const Tensor& dense, ScalarType dtype) {
    return Backend::empty(dense.sizes(), dense.strides(), dtype, dense.device());
  }

  static Tensor empty_packed(const Tensor& x, const QType& qtype) {
    const c10::SymDimVector shape = packed_shape(x.sym_sizes(), qtype);
    return empty(c10::asIntArrayRefUnchecked(shape), at::kByte, x);
  }

  static Tensor contiguous(const Tensor& tensor) {
    if (tensor.is_contiguous()) return tensor;
    // Ops that autograd passes through, such as choose_qparams, get here while it is recording.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return empty(tensor.sizes(), tensor.scalar_type(), tensor).copy_(tensor);
  }

  static Tensor dense(const Tensor& tensor) {
    return tensor.is_non_overlapping_and_dense() ? tensor : contiguous(tensor);
  }

  static bool same_layout(const Tensor& a, const Tensor& b) {
    return a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous());
  }

  static Packing packing_of(at::IntArrayRef size) {
    return {c10::multiply_integers(size), size.empty() ? 1 : size.back()};
  }

  // Of `input` and `output`, the one that isn't packed gives the geometry.
  static void run_map(Op op, const Call& call, const Checked& checked, bool check,
                      const Tensor& input, const Tensor& output, bool packed = false) {
    const Tensor& values = op == Op::Dequantize ? output : input;
    const ScalarType precision = precision_of(op, values.scalar_type(), call.scale.scalar_type());
    if (check) Backend::check_values(call, op, checked.qtype, precision);
    if (values.numel() == 0) return;
    const Geometry geometry(values, checked.blocks);
    const Bound bound(call, geometry, checked.qtype, precision);
    const Array result = output_array_of(output);
    Backend::map(input.device(), geometry.layout(),
                 {op, bound.parameters, array_of(input), result,
                  packed ? packing_of(values.sizes()) : Packing{}});
  }

  static Tensor map(Op op, const Call& call, ScalarType dtype, bool check) {
    const Checked checked = check_map(op, call, dtype);
    const Tensor input = dense(call.input);
    Tensor output = empty_laid_out_as(input, dtype);
    run_map(op, call, checked, check, input, output);
    return output;
  }

  static Tensor quantize(const Call& call, ScalarType dtype, bool check) {
    return map(Op::Quantize, call, dtype, check);
  }

  static Tensor dequantize(const Call& call, ScalarType dtype, bool check) {
    return map(Op::Dequantize, call, dtype, check);
  }

  static Tensor fake_quantize(const Call& call, ScalarType dtype, bool check) {
    return map(Op::FakeQuantize, call, dtype, check);
  }

  static void map_into(const Call& call, std::string_view name, const Tensor& out) {
    const Op op = op_named(name);
    const Checked checked = check_map(op, call, out.scalar_type());
    TORCH_CHECK(out.sizes() == call.input.sizes() && out.device() == call.input.device(),
                "torchq: out must have the input's shape and device");
    const Tensor input = dense(call.input);
    const Tensor output =
        same_layout(input, out) ? out : empty_laid_out_as(input, out.scalar_type());
    run_map(op, call, checked, true, input, output);
    if (!output.is_same(out)) out.copy_(output);
  }

  static Tensor quantize_packed(const Call& call) {
    const QType& qtype = qtype_named(call.scheme.qtype);
    const Checked checked = check_map(Op::Quantize, call, storage_of(qtype));
    Tensor output = empty_packed(call.input, qtype);
    run_map(Op::Quantize, call, checked, true, contiguous(call.input), output, true);
    return output;
  }

  static Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
    const Checked checked = check_dequantize_packed(call, size, dtype);
    Tensor output = empty(C10_AS_INTARRAYREF_SLOW(size), dtype, call.input);
    run_map(Op::Dequantize, call, checked, true, contiguous(call.input), output, true);
    return output;
  }

  static Tensor unpack(const Tensor& packed, std::string_view name, c10::SymIntArrayRef size) {
    const QType& qtype = qtype_named(name);
    check_packed(packed, qtype, size);
    Tensor codes = empty(C10_AS_INTARRAYREF_SLOW(size), storage_of(qtype), packed);
    if (codes.numel() == 0) return codes;
    const Tensor bytes = contiguous(packed);
    Backend::unpack(codes.device(),
                    {qtype, packing_of(codes.sizes()), bytes.const_data_ptr<uint8_t>(),
                     static_cast<uint8_t*>(codes.mutable_data_ptr())});
    return codes;
  }

  // `codes` may be undefined.
  static TensorPair run_choose(const Tensor& x, const Checked& checked, bool symmetric,
                               const Tensor& codes, Packing packing) {
    const QType& qtype = checked.qtype;
    const c10::SymDimVector shape = checked.blocks.scale_shape(x.sym_sizes());
    Tensor scale = empty(c10::asIntArrayRefUnchecked(shape), chosen_scale_dtype(x), x);
    Tensor zero_point = empty_laid_out_as(scale, storage_of(qtype));
    if (x.numel() == 0) {
      return {scale.fill_(1),
              zero_point.fill_(symmetric ? symmetric_zero_point(qtype) : qtype.qmin())};
    }
    const Geometry geometry(x, checked.blocks);
    const Parameters parameters{qtype, x.scalar_type() == at::kDouble, array_of(scale),
                                array_of(zero_point)};
    Backend::choose(x.device(), geometry.layout(),
                    {Op::Quantize, parameters, array_of(x), array_of(codes), packing}, symmetric);
    return {geometry.in_caller_order(std::move(scale)),
            geometry.in_caller_order(std::move(zero_point))};
  }

  static TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
    const Checked checked = check_choice(x, scheme);
    return run_choose(dense(x), checked, symmetric, {}, {});
  }

  static TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric,
                                       bool packed) {
    const Checked checked = check_choice(x, scheme);
    const Tensor input = packed ? contiguous(x) : dense(x);
    Tensor codes = packed ? empty_packed(x, checked.qtype)
                          : empty_laid_out_as(input, storage_of(checked.qtype));
    auto [scale, zero_point] =
        run_choose(input, checked, symmetric, codes, packed ? packing_of(x.sizes()) : Packing{});
    return {std::move(codes), std::move(scale), std::move(zero_point)};
  }

  static TensorTriple fused_backward(const Call& call, std::string_view name, const Tensor& grad,
                                     Wanted wanted) {
    const Op op = op_named(name);
    const Checked checked = check_backward(op, call, grad, wanted);
    const Tensor input = dense(call.input);
    const ScalarType values = (op == Op::Dequantize ? grad : input).scalar_type();
    const ScalarType precision = precision_of(op, values, call.scale.scalar_type());
    const Geometry geometry(input, checked.blocks);

    const Tensor grad_input = wanted[0] ? empty_laid_out_as(input, input.scalar_type()) : Tensor();
    const auto sums = [&](bool needed) {
      if (!needed) return Tensor();
      Tensor result = empty(call.scale.sizes(), precision, input);
      return input.numel() == 0 ? result.zero_() : result;
    };
    const Tensor scale_sums = sums(wanted[1]), zero_point_sums = sums(wanted[2]);
    if (input.numel() > 0) {
      const Tensor aligned = same_layout(input, grad)
                                 ? grad
                                 : empty_laid_out_as(input, grad.scalar_type()).copy_(grad);
      const Bound bound(call, geometry, checked.qtype, precision);
      Backend::backward(input.device(), geometry.layout(),
                        {op, bound.parameters, array_of(input), array_of(aligned),
                         array_of(grad_input), array_of(scale_sums), array_of(zero_point_sums)});
    }

    const auto gradient = [&](const Tensor& of_blocks, const Tensor& parameter) {
      const Tensor shaped = parameter.sizes() == of_blocks.sizes()
                                ? geometry.in_caller_order(of_blocks)
                                : Backend::total(of_blocks).resize_(parameter.sizes());
      return shaped.to(parameter.device(), parameter.scalar_type());
    };
    return {grad_input, wanted[1] ? gradient(scale_sums, call.scale) : Tensor(),
            wanted[2] ? gradient(zero_point_sums, *call.zero_point) : Tensor()};
  }
};

}  // namespace torchq
