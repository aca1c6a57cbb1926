// quantize_range and dequantize_range: MXNet's form, in which a range stands for the parameters.
#include "torch/ops/range.h"

#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "torch/ops/leaf_handle.h"
#include "torch/ops/recording.h"

namespace torchq {
namespace {

template <class Result, class... Rest>
using RangeHandle =
    leaf::Handle<Result(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                        const OptionalTensor&, bool, Rest...)>;

void check_ends(const Tensor& input, const Tensor& min, const Tensor& max) {
  for (const auto& [name, end] : {std::pair{"min_range", &min}, std::pair{"max_range", &max}}) {
    check_floating(name, end->scalar_type());
    check_device(name, *end, input);
    TORCH_CHECK(is_single(*end), "torchq: ", name, " must have one element, but has shape ",
                end->sym_sizes());
  }
}

bool is_signed(std::string_view qtype) {
  TORCH_CHECK(qtype == "uint8" || qtype == "int8",
              "torchq: over a range, qtype must be uint8 or int8, but got '", qtype, "'");
  return qtype == "int8";
}

// A range's scale and offset, computed with ATen so that gradients reach its ends. All the members
// stay empty unless autograd is recording.
struct DifferentiableRange {
  DifferentiableRange(const Tensor& input, const Tensor& given_min, const Tensor& given_max,
                      bool is_signed) {
    if (!is_recording(input) && !is_recording(given_min) && !is_recording(given_max)) return;
    check_ends(input, given_min, given_max);
    const auto copy = [&](const Tensor& end) {
      return end.reshape(1).to(input.device(), at::kFloat, false, true);
    };
    min = copy(given_min);
    max = copy(given_max);
    if (is_signed) {
      max = min.abs().maximum(max.abs());
      min = -max;
      scale = max / 127;
    } else {
      scale = (max - min) / 255;
      offset = min;
    }
  }

  Tensor min, max;
  OptionalTensor scale, offset;
};

// Floating codes have no sign in their dtype, so its width tells dequantize_range which they are.
ScalarType floating_codes_over_range(bool is_signed) {
  return is_signed ? at::kDouble : at::kFloat;
}

TensorTriple quantize_range(const Tensor& x, const Tensor& min, const Tensor& max,
                            std::string_view qtype, std::optional<ScalarType> dtype) {
  const bool sign = is_signed(qtype);
  const DifferentiableRange range(x, min, max, sign);
  const RangeCall call{x, min, max, range.scale, range.offset, sign};
  if (!range.scale) return leaf::quantize_range(call, dtype.value_or(storage_of(call.qtype())));
  const Tensor codes =
      std::get<0>(leaf::quantize_range(call, dtype.value_or(floating_codes_over_range(sign))));
  return {codes, range.min, range.max};
}

Tensor dequantize_range(const Tensor& q, const Tensor& min, const Tensor& max,
                        std::optional<std::string_view> qtype) {
  const bool sign =
      qtype ? is_signed(*qtype)
            : q.scalar_type() == at::kChar || q.scalar_type() == floating_codes_over_range(true);
  const DifferentiableRange range(q, min, max, sign);
  return leaf::dequantize_range({q, min, max, range.scale, range.offset, sign});
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) {
  m.impl("quantize_range", TORCH_FN(quantize_range));
  m.impl("dequantize_range", TORCH_FN(dequantize_range));
}

}  // namespace

void check_quantize_range(const RangeCall& call, ScalarType dtype) {
  check_floating("x", call.input.scalar_type());
  check_ends(call.input, call.min, call.max);
  check_result_codes(dtype, qtype_named(call.is_signed ? "int8" : "uint8"));
}

void check_dequantize_range(const RangeCall& call) {
  const ScalarType codes = call.input.scalar_type();
  TORCH_CHECK(is_real(codes) || codes == storage_of(call.qtype()),
              "torchq: over a range, q must be uint8 or int8, as qtype says, or floating, but got ",
              dtype_name(codes));
  check_ends(call.input, call.min, call.max);
}

TensorTriple leaf::quantize_range(const RangeCall& call, ScalarType dtype) {
  static constinit RangeHandle<TensorTriple, ScalarType> leaf("torchq::_quantize_range");
  return leaf->call(call.input, call.min, call.max, call.scale, call.offset, call.is_signed, dtype);
}

Tensor leaf::dequantize_range(const RangeCall& call) {
  static constinit RangeHandle<Tensor> leaf("torchq::_dequantize_range");
  return leaf->call(call.input, call.min, call.max, call.scale, call.offset, call.is_signed);
}

}  // namespace torchq
