// The leaves that multiply by a quantized matrix.
#pragma once

#include <ATen/ops/_scaled_mm.h>

#include <set>

#include "core/linear.h"
#include "torch/ops/leaves/choose.h"
#include "torch/ops/leaves/map.h"
#include "torch/ops/leaves/tiles.h"
#include "torch/ops/rotated.h"

namespace torchq::leaves {

// Computes one linear call whose operands are not empty, by the quickest path that suits it.
template <class Backend>
class Linear {
 public:
  Linear(const LinearCall& call, const Checked& checked)
      : call_(call),
        checked_(checked),
        x_(contiguous<Backend>(call.x)),
        bias_(is_given(call.bias) ? contiguous<Backend>(*call.bias) : Tensor()),
        columns_(x_.size(-1)),
        rows_(x_.numel() / columns_),
        outputs_(call.weights.input.size(0)),
        quantizes_(quantizes_input(call)) {}

  Tensor run() {
    const bool is_rotated = checked_.qtype.is_rotated();
    if (is_rotated && !quantizes_) return by_tiles();
    if (is_rotated && x_.scalar_type() == at::kDouble) return composed_linear(call_);
    if (x_.scalar_type() == at::kDouble || is_real(call_.weights.input.scalar_type())) {
      return by_tiles();
    }
    if (suits_float8_product()) {
      if (Tensor result = try_float8_product(); result.defined()) return result;
    }
    const Tensor codes = contiguous<Backend>(call_.weights.input);
    const Bound bound(call_.weights, checked_.qtype, Backend::is_on_host);
    LinearArgs args{matrix_of(codes, columns_, checked_.blocks, bound), rows_, {}, {}, {}};
    if (quantizes_ && call_.input->qtype == "int8") {
      args.input.dtype = Dtype::I8;
      args.input_block = extent_within(call_.input->block_size, columns_);
      if (Backend::has_linear(x_.device(), args)) {
        const auto [input, scales] = integer_input();
        args.input_scales = scales.template const_data_ptr<float>();
        return by_kernel(args, input);
      }
    }
    if (is_rotated) return composed_linear(call_);
    args.input = array_of(x_);
    // Rounding x to 16 bits once more would add to the error of its quantization.
    if (quantizes_) args.input.dtype = *kernel_dtype(product_dtype());
    if (!Backend::has_linear(x_.device(), args)) return by_tiles();
    return by_kernel(args, quantizes_ ? floating_input() : x_);
  }

 private:
  at::DimVector result_shape() const {
    at::DimVector shape(x_.sizes().begin(), x_.sizes().end());
    shape.back() = outputs_;
    return shape;
  }

  ScalarType product_dtype() const { return Backend::product_dtype(x_.scalar_type(), rows_); }

  Tensor floating_input() const {
    const Tensor x = x_.to(product_dtype());
    return quantizes_ ? rounded_input(x, *call_.input) : x;
  }

  TensorPair quantized_input() const {
    const Scheme scheme{call_.input->qtype, {}, call_.input->block_size};
    const Tensor x =
        checked_.qtype.is_rotated() ? rotated_rows(x_, call_.weights.tensor_scale) : x_;
    auto [codes, scales, zero_points] = quantize_dynamic<Backend>(x, scheme, true, false);
    return {std::move(codes), std::move(scales)};
  }

  // Quantizes x to int8, for the CPU's integer products. Codes can't hold NaN, so a row that has
  // one gets NaN as its scale.
  TensorPair integer_input() const {
    if (!is_given(call_.input->scale)) return quantized_input();
    const Tensor& given = *call_.input->scale;
    Tensor codes = quantize<Backend>({x_, given, {"int8"}}, at::kChar, true);
    Tensor scales = std::get<0>(choose_qparams<Backend>(x_, {"int8", {}, Blocks::kWhole}, true));
    float* values = scales.mutable_data_ptr<float>();
    const float scale = only_value(given);
    for (int64_t row = 0; row < rows_; ++row) {
      // An infinity spoils a chosen scale too, but saturates under a given one.
      const bool has_nan = values[row] != values[row] &&
                           x_.view({rows_, columns_})[row].isnan().any().template item<bool>();
      if (!has_nan) values[row] = scale;
    }
    return {std::move(codes), std::move(scales)};
  }

  Tensor by_kernel(LinearArgs& args, const Tensor& input) {
    if (bias_.defined() && bias_.scalar_type() == at::kDouble) bias_ = bias_.to(at::kFloat);
    Tensor result = empty<Backend>(result_shape(), x_.scalar_type(), x_);
    args.input = array_of(input);
    args.bias = array_of(bias_);
    args.output = array_of(result);
    Backend::linear(x_.device(), args);
    return result;
  }

  Tensor by_tiles() const {
    const Tensor x = floating_input().view({rows_, columns_});
    const Tensor bias = bias_.defined() ? bias_.to(x.scalar_type()) : bias_;
    const Tensor result = linear_by_tiles<Backend>(call_.weights, checked_.blocks, x, bias);
    return result.to(x_.scalar_type()).view(result_shape());
  }

  // Whether at::_scaled_mm can do this product. It takes one scale for each row and each output.
  bool suits_float8_product() const {
    const std::string_view e4m3 = "float8_e4m3fn";
    return quantizes_ && call_.input->qtype == e4m3 && checked_.qtype.name == e4m3 &&
           !is_given(call_.input->scale) &&
           extent_within(call_.input->block_size, columns_) == columns_ &&
           checked_.blocks.extents()[0] == 1 &&
           extent_within(checked_.blocks.extents()[1], columns_) == columns_ &&
           columns_ % 16 == 0 && outputs_ % 16 == 0 && x_.scalar_type() == at::kBFloat16 &&
           Backend::has_float8_product(x_.device());
  }

  // cuBLAS refuses some sizes on some cards, and can't be asked beforehand. This returns no tensor
  // for those, and remembers them, since an exception takes longer than a product.
  Tensor try_float8_product() const {
    thread_local std::set<std::array<int64_t, 4>> refused;
    const std::array<int64_t, 4> sizes{x_.device().index(), rows_, columns_, outputs_};
    if (refused.contains(sizes)) return {};
    try {
      return by_float8_product();
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception& error) {
      const std::string_view message = error.what();
      refused.insert(sizes);
      TORCH_WARN("torchq: torch's float8 product refused ", rows_, " rows of ", columns_,
                 " inputs and ", outputs_,
                 " outputs, so that size runs in 16 bits: ", message.substr(0, message.find('\n')));
      return {};
    }
  }

  Tensor by_float8_product() const {
    const auto [codes, scales] = quantized_input();
    // cuBLAS needs aligned operands, which a view of other memory may not be.
    const auto aligned = [](const Tensor& t) {
      const bool fits = reinterpret_cast<uintptr_t>(t.const_data_ptr()) % 16 == 0;
      return fits && t.is_contiguous() ? t : t.clone(at::MemoryFormat::Contiguous);
    };
    return at::_scaled_mm(codes.view({rows_, columns_}),
                          aligned(call_.weights.input).view(at::kFloat8_e4m3fn).t(),
                          scales.view({rows_, 1}),
                          aligned(call_.weights.scale.to(at::kFloat)).view({1, outputs_}),
                          bias_.defined() ? aligned(bias_.to(at::kBFloat16)) : OptionalTensor(), {},
                          at::kBFloat16)
        .view(result_shape());
  }

  const LinearCall& call_;
  const Checked& checked_;
  const Tensor x_;
  Tensor bias_;
  const int64_t columns_, rows_, outputs_;
  const bool quantizes_;
};

// The result of a product that has an empty operand.
template <class Backend>
Tensor zeros_for(const Tensor& x, int64_t last) {
  const c10::SymDimVector shape = with_last(x, last);
  return empty<Backend>(c10::asIntArrayRefUnchecked(shape), x.scalar_type(), x).zero_();
}

template <class Backend>
Tensor linear(const LinearCall& call) {
  const Checked checked = check_linear(call);
  check_values<Backend>(call.weights, Op::Dequantize, checked.qtype, at::kFloat);
  const int64_t outputs = call.weights.input.size(0);
  if (call.x.numel() != 0 && outputs != 0) return Linear<Backend>(call, checked).run();
  Tensor result = zeros_for<Backend>(call.x, outputs);
  return is_given(call.bias) ? result.add_(*call.bias) : result;
}

template <class Backend>
Tensor matmul(const MatmulCall& call) {
  const Checked checked = check_matmul(call);
  const int64_t columns = call.columns.expect_int();
  if (call.x.numel() == 0 || columns == 0) return zeros_for<Backend>(call.x, columns);
  // Sums over several tiles must not be rounded to 16 bits on the way.
  const ScalarType dtype = call.x.size(-1) * columns <= Backend::kDecodedTileElements
                               ? Backend::product_dtype(call.x.scalar_type(), 1)
                               : chosen_scale_dtype(call.x);
  const Tensor x = call.x.reshape({-1, call.x.size(-1)}).to(dtype);
  const Tensor result = matmul_by_tiles<Backend>(call.weights, checked.blocks, x, columns);
  return result.to(call.x.scalar_type()).view_symint(with_last(call.x, columns));
}

}  // namespace torchq::leaves
