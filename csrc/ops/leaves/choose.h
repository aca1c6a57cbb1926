// The leaves that choose parameters from the data.
#pragma once

#include "ops/leaves/operands.h"

namespace torchq::leaves {

// `codes` may be undefined.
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
  const Parameters parameters{qtype, x.scalar_type() == at::kDouble, array_of(scale),
                              array_of(zero_point)};
  Backend::choose(x.device(), geometry.layout(),
                  {Op::Quantize, parameters, array_of(x), array_of(codes), packing}, symmetric);
  return {geometry.in_caller_order(std::move(scale)),
          geometry.in_caller_order(std::move(zero_point))};
}

template <class Backend>
TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
  const Checked checked = check_choice(x, scheme);
  return run_choose<Backend>(dense<Backend>(x), checked, symmetric, {}, {});
}

template <class Backend>
TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed) {
  const Checked checked = check_choice(x, scheme);
  const Tensor input = packed ? contiguous<Backend>(x) : dense<Backend>(x);
  Tensor codes = packed ? empty_packed<Backend>(x, checked.qtype)
                        : empty_laid_out_as<Backend>(input, storage_of(checked.qtype));
  auto [scale, zero_point] = run_choose<Backend>(input, checked, symmetric, codes,
                                                 packed ? packing_of(x.sizes()) : Packing{});
  return {std::move(codes), std::move(scale), std::move(zero_point)};
}

}  // namespace torchq::leaves
