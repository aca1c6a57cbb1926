// The leaves that choose parameters from the data.
#pragma once

#include "torch/ops/block_formats.h"
#include "torch/ops/leaves/operands.h"

namespace torchq::leaves {

// Chooses the scales and zero points. If `codes` is defined, it also quantizes x into them.
template <class Backend>
TensorPair run_choose(const Tensor& x, const Checked& checked, bool symmetric, const Tensor& codes,
                      Packing packing) {
  const QType& qtype = checked.qtype;
  const c10::SymDimVector shape = checked.blocks.scale_shape(x.sym_sizes());
  Tensor scale = empty<Backend>(c10::asIntArrayRefUnchecked(shape), chosen_scale_dtype(x), x);
  Tensor zero_point = empty_laid_out_as<Backend>(scale, storage_of(qtype));
  if (x.numel() == 0) {
    return {scale.fill_(1),
            zero_point.fill_(symmetric ? symmetric_zero_point(qtype) : qtype.qmin())};
  }
  const Geometry geometry(x, checked.blocks);
  const Parameters parameters{qtype, x.scalar_type() == at::kDouble,
                              Parameter::per_block(array_of(scale)),
                              Parameter::per_block(array_of(zero_point))};
  Backend::choose(x.device(), geometry.layout(),
                  {Op::Quantize, parameters, array_of(x), array_of(codes), packing}, symmetric);
  return {geometry.in_caller_order(std::move(scale)),
          geometry.in_caller_order(std::move(zero_point))};
}

template <class Backend>
TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
  const Checked checked = check_choice(x, scheme, symmetric);
  return run_choose<Backend>(dense<Backend>(x), checked, symmetric, {}, {});
}

template <class Backend>
TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed) {
  const Checked checked = check_choice(x, scheme, symmetric);
  const Tensor input = packed ? contiguous<Backend>(x) : dense<Backend>(x);
  Tensor codes = packed ? empty_packed<Backend>(x, checked.qtype)
                        : empty_laid_out_as<Backend>(input, storage_of(checked.qtype));
  auto [scale, zero_point] = run_choose<Backend>(input, checked, symmetric, codes,
                                                 packed ? packing_of(x.sizes()) : Packing{});
  return {std::move(codes), std::move(scale), std::move(zero_point)};
}

template <class Backend>
TensorPair quantize_blocks(const BlockFormatCall& call) {
  const auto [qtype, blocks] = check_block_format(call);
  const Tensor x = call.packed ? contiguous<Backend>(call.x) : dense<Backend>(call.x);
  const ScalarType precision = chosen_scale_dtype(x);
  Tensor codes = !call.encodes ? empty<Backend>({0}, at::kByte, x)
                 : call.packed ? empty_packed<Backend>(x, qtype)
                               : empty_laid_out_as<Backend>(x, call.code_dtype(qtype));
  const c10::SymDimVector shape = blocks.scale_shape(x.sym_sizes());
  Tensor scale = empty<Backend>(c10::asIntArrayRefUnchecked(shape), call.scale_dtype(qtype), x);
  Parameters parameters{qtype, precision == at::kDouble, Parameter::per_block(array_of(scale))};
  if (is_given(call.tensor_scale)) {
    Backend::check_values(*call.tensor_scale, Requirement::of_tensor_scale(precision));
    parameters.tensor_scale = single_parameter(*call.tensor_scale, Backend::is_on_host);
  }
  if (x.numel() == 0) return {std::move(codes), std::move(scale)};
  const Geometry geometry(x, blocks);
  Backend::choose(x.device(), geometry.layout(),
                  {Op::Quantize, parameters, array_of(x), call.encodes ? array_of(codes) : Array{},
                   call.packed ? packing_of(x.sizes()) : Packing{}},
                  true);
  return {std::move(codes), geometry.in_caller_order(std::move(scale))};
}

}  // namespace torchq::leaves
