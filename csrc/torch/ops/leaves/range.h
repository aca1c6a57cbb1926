// The range ops' leaves. Kernels take bytes and floats of up to 32 bits; other dtypes are
// converted.
#pragma once

#include "core/range.h"
#include "torch/ops/leaves/operands.h"
#include "torch/ops/range.h"

namespace torchq::leaves {

template <class Backend>
Number end_of_range(const char* name, const Tensor& end, Op op) {
  if (!Backend::is_on_host(end)) return {array_of(end), 0};
  const double value = only_value(end);
  if (op == Op::Quantize) finite(name, at::kFloat).check(value);
  return {{}, static_cast<float>(value)};
}

template <class Backend>
RangeArgs range_args(Op op, const RangeCall& call, const Tensor& input, const Tensor& output) {
  return {op,
          call.is_signed,
          end_of_range<Backend>("min_range", call.min, op),
          end_of_range<Backend>("max_range", call.max, op),
          input.numel(),
          array_of(input),
          array_of(output),
          nullptr,
          nullptr};
}

inline Tensor converted(const Tensor& tensor, ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

template <class Backend>
TensorTriple quantize_range(const RangeCall& call, ScalarType dtype) {
  check_quantize_range(call, dtype);
  const Tensor x = dense<Backend>(call.input);
  // The kernel also writes the range, so it needs an element to run on.
  const Tensor input = x.numel() == 0                   ? x.new_zeros(1, at::kFloat)
                       : x.scalar_type() == at::kDouble ? x.to(at::kFloat)
                                                        : x;
  const Tensor codes =
      empty_laid_out_as<Backend>(input, at::isFloatingType(dtype) ? at::kFloat : dtype);
  Tensor min = empty<Backend>({1}, at::kFloat, x), max = empty<Backend>({1}, at::kFloat, x);
  RangeArgs args = range_args<Backend>(Op::Quantize, call, input, codes);
  args.used_min = min.mutable_data_ptr<float>();
  args.used_max = max.mutable_data_ptr<float>();
  Backend::map_range(x.device(), args);
  return {x.numel() == 0 ? empty_laid_out_as<Backend>(x, dtype) : converted(codes, dtype),
          std::move(min), std::move(max)};
}

template <class Backend>
Tensor dequantize_range(const RangeCall& call) {
  check_dequantize_range(call);
  const Tensor q = dense<Backend>(call.input);
  const Tensor input = q.is_floating_point() ? converted(q, at::kFloat) : q;
  Tensor output = empty_laid_out_as<Backend>(input, at::kFloat);
  if (q.numel() > 0)
    Backend::map_range(q.device(), range_args<Backend>(Op::Dequantize, call, input, output));
  return output;
}

}  // namespace torchq::leaves
