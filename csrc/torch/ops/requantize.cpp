#include "torch/ops/requantize.h"

#include <torch/library.h>

#include "torch/ops/leaf_handle.h"
#include "torch/ops/recording.h"

namespace torchq {
namespace {

Scheme scheme_for(const Tensor& scale, std::string_view qtype, const Scheme& given) {
  return is_single(scale) ? Scheme{qtype} : Scheme{qtype, given.axis, given.block_size};
}

const Scheme& finer_scheme(const RequantizeCall& call) {
  return (is_single(call.target.scale) ? call.source : call.target).scheme;
}

bool takes_one_pass(const RequantizeCall& call) {
  const QType& target = qtype_named(call.target.scheme.qtype);
  return !call.source.input.is_floating_point() && call.source.scale.scalar_type() != at::kDouble &&
         target.is_integer() && target.bits <= 16;
}

Tensor requantize(const RequantizeCall& call) {
  const auto& [source, target] = call;
  const bool recording = is_recording(source) || is_recording(target);
  if (!recording && takes_one_pass(call)) {
    static constinit leaf::Handle<decltype(Flat<&requantize>::call)> leaf("torchq::_requantize");
    const Scheme& blocks = finer_scheme(call);
    return leaf->call(source.input, source.scale, source.zero_point, target.scale,
                      target.zero_point, target.scheme.qtype, blocks.axis, blocks.block_size);
  }
  const ScalarType precision = precision_of(Op::Dequantize, at::kFloat, source.scale.scalar_type());
  const Tensor values = leaf::map(Op::Dequantize, source, precision, true);
  const QType& qtype = qtype_named(target.scheme.qtype);
  return leaf::map(Op::Quantize, target.with_input(values),
                   recording ? floating_codes(precision, qtype) : storage_of(qtype), true);
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) {
  m.impl("requantize", TORCHQ_FLAT(requantize));
}

}  // namespace

RequantizeCall::RequantizeCall(const Tensor& q, const Tensor& scale,
                               const OptionalTensor& zero_point, const Tensor& new_scale,
                               const OptionalTensor& new_zero_point, Scheme scheme)
    : source{q, scale, scheme_for(scale, qtype_held_in(q.scalar_type()).name, scheme), zero_point},
      target{q, new_scale, scheme_for(new_scale, scheme.qtype, scheme), new_zero_point} {
  check_real_scales(qtype_named(scheme.qtype));
  Blocks(scheme, q.dim());  // raises even if both scales have one element
}

Checked check_requantize(const RequantizeCall& call) {
  const c10::SymIntArrayRef size = call.source.input.sym_sizes();
  check_parameters(call.source, size);
  const Checked target = check_parameters(call.target, size);
  TORCH_CHECK(takes_one_pass(call),
              "torchq: _requantize takes integer codes to integers of at most 16 bits, in float32");
  return {target.qtype, Blocks(finer_scheme(call), size.size())};
}

}  // namespace torchq
