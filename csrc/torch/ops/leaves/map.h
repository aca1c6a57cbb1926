// The leaves that map each element by given parameters.
#pragma once

#include "torch/ops/leaves/operands.h"
#include "torch/ops/requantize.h"

namespace torchq::leaves {

// Runs the kernel. The blocks are laid out on whichever of `input` and `output` holds the floating
// values, because the other one may be packed.
template <class Backend>
void run_map(Op op, const Call& call, const Checked& checked, bool check, const Tensor& input,
             const Tensor& output, bool packed = false) {
  const Tensor& values = op == Op::Dequantize ? output : input;
  const ScalarType precision = precision_of(op, values.scalar_type(), call.scale.scalar_type());
  if (check) check_values<Backend>(call, op, checked.qtype, precision);
  if (values.numel() == 0) return;
  const Geometry geometry(values, checked.blocks);
  const Bound bound(call, geometry, checked.qtype, precision, Backend::is_on_host);
  const Array result = output_array_of(output);
  Backend::map(input.device(), geometry.layout(),
               {op,
                bound.parameters,
                array_of(input),
                result,
                packed ? packing_of(values.sizes()) : Packing{},
                {},
                is_given(call.seed) ? call.seed->const_data_ptr<int64_t>() : nullptr});
}

template <class Backend>
Tensor map(Op op, const Call& call, ScalarType dtype, bool check) {
  const Checked checked = check_map(op, call, dtype);
  const Tensor input = dense<Backend>(call.input);
  Tensor output = empty_laid_out_as<Backend>(input, dtype);
  run_map<Backend>(op, call, checked, check, input, output);
  return output;
}

template <class Backend>
Tensor quantize(const Call& call, ScalarType dtype, bool check) {
  return map<Backend>(Op::Quantize, call, dtype, check);
}

template <class Backend>
Tensor dequantize(const Call& call, ScalarType dtype, bool check) {
  return map<Backend>(Op::Dequantize, call, dtype, check);
}

template <class Backend>
Tensor fake_quantize(const Call& call, ScalarType dtype, bool check) {
  return map<Backend>(Op::FakeQuantize, call, dtype, check);
}

template <class Backend>
void map_into(const Call& call, std::string_view name, const Tensor& out) {
  const Op op = op_named(name);
  const Checked checked = check_map_into(op, call, out);
  const Tensor input = dense<Backend>(call.input);
  const Tensor output =
      same_layout(input, out) ? out : empty_laid_out_as<Backend>(input, out.scalar_type());
  run_map<Backend>(op, call, checked, true, input, output);
  if (!output.is_same(out)) out.copy_(output);
}

template <class Backend>
Tensor quantize_packed(const Call& call, bool check) {
  const QType& qtype = qtype_named(call.scheme.qtype);
  const Checked checked = check_map(Op::Quantize, call, storage_of(qtype));
  Tensor output = empty_packed<Backend>(call.input, qtype);
  run_map<Backend>(Op::Quantize, call, checked, check, contiguous<Backend>(call.input), output,
                   true);
  return output;
}

template <class Backend>
Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  const Checked checked = check_dequantize_packed(call, size, dtype);
  Tensor output = empty<Backend>(C10_AS_INTARRAYREF_SLOW(size), dtype, call.input);
  run_map<Backend>(Op::Dequantize, call, checked, true, contiguous<Backend>(call.input), output,
                   true);
  return output;
}

template <class Backend>
Tensor requantize(const RequantizeCall& call) {
  const Checked checked = check_requantize(call);
  const QType& source_type = qtype_named(call.source.scheme.qtype);
  check_values<Backend>(call.source, Op::Dequantize, source_type, at::kFloat);
  check_values<Backend>(call.target, Op::Quantize, checked.qtype, at::kFloat);
  const Tensor input = dense<Backend>(call.source.input);
  Tensor output = empty_laid_out_as<Backend>(input, storage_of(checked.qtype));
  if (input.numel() == 0) return output;
  const Geometry geometry(input, checked.blocks);
  const Bound source(call.source, geometry, source_type, at::kFloat, Backend::is_on_host);
  const Bound target(call.target, geometry, checked.qtype, at::kFloat, Backend::is_on_host);
  Backend::map(
      input.device(), geometry.layout(),
      {Op::Quantize, target.parameters, array_of(input), array_of(output), {}, source.parameters});
  return output;
}

}  // namespace torchq::leaves
