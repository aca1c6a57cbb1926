// The convolution op on the CPU: one schedule that rounds x, and multiplies its windows by the
// codes.
#include "ops/convolution.h"

#include <c10/util/strides.h>
#include <torch/library.h>

#include "cpu/allocator.h"
#include "cpu/stored_matrix.h"
#include "engine/layers.h"
#include "engine/product.h"
#include "ops/leaves/operands.h"

namespace torchq::cpu {
namespace {

Window window_of(const WindowSizes& sizes) {
  const auto sweep = [&](size_t d) {
    return Sweep{sizes.kernel_size[d], sizes.stride[d], sizes.padding[d], sizes.dilation[d]};
  };
  return sizes.kernel_size.size() == 1 ? Window{{}, sweep(0)} : Window{sweep(0), sweep(1)};
}

bool has_channels_last(const Tensor& images) {
  if (images.dim() == 4) return images.is_contiguous(at::MemoryFormat::ChannelsLast);
  return images.transpose(1, 2).is_contiguous();
}

// For float32 images that are dense in one order or the other.
Value value_of(const Tensor& images) {
  const Shape shape{images.size(0), images.dim() == 4 ? images.size(2) : 1, images.size(-1),
                    images.size(1)};
  return {shape, has_channels_last(images) ? Form::Floats : Form::Planes,
          const_cast<void*>(images.const_data_ptr())};
}

// The zero point is the code for 0. Finding it that way also checks both parameters.
std::optional<Affine> calibrated_affine(const ConvolutionCall& call) {
  if (!is_given(call.input_scale)) return {};
  const Tensor code = leaf::map(
      Op::Quantize,
      {call.x.new_zeros({}, at::kFloat), *call.input_scale, {"uint8"}, call.input_zero_point},
      at::kByte, true);
  return Affine{static_cast<float>(only_value(*call.input_scale)),
                static_cast<int32_t>(only_value(code))};
}

// The gains are the rows' scales, which the packed products leave to their epilogue.
void add_packed_convolution(Schedule& schedule, const Value& x, const Window& window,
                            const WeightMatrix& weights, int64_t groups, Finishing finishing,
                            const Tensor& scales, const Value& output) {
  PackedMatrix packed{&product_kernels(),    PackedFor::Codes,    groups,
                      weights.rows / groups, x.channels / groups, window.taps()};
  packed.panels = schedule.borrow<uint8_t>(packed.panel_bytes());
  packed.sums = schedule.borrow<int32_t>(packed.sum_count());
  add_packing(schedule, weights.codes, packed);
  finishing.gain = scales.const_data_ptr<float>();
  add_product(schedule, x, window, packed, finishing, output);
}

Tensor convolution(const ConvolutionCall& call) {
  check_convolution(call);
  const at::MemoryFormat format = convolved_format(call.x);
  const int64_t groups = call.window.groups, columns = call.columns().expect_int(),
                filters = call.weights.input.size(0);
  const bool is_depthwise = groups > 1 && groups == filters && groups == call.x.size(1);
  const std::optional<StoredMatrix> matrix = stored_matrix(call.weights, columns);
  if (call.x.scalar_type() == at::kDouble ||
      !(is_depthwise || (matrix && can_multiply_codes(matrix->weights)))) {
    return composed_convolution(call).contiguous(format);
  }

  Tensor x = call.x.to(at::kFloat);
  if (!has_channels_last(x)) x = x.contiguous();
  const c10::SymDimVector symbolic_shape = convolved_shape(call);
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(symbolic_shape);
  const Tensor result =
      format == at::MemoryFormat::ChannelsLast
          ? empty_dense(shape, c10::get_channels_last_strides_2d(shape), at::kFloat)
          : empty_dense(shape, c10::contiguous_strides(shape), at::kFloat);
  const Tensor bias = is_given(call.bias) ? call.bias->to(at::kFloat).contiguous() : Tensor();
  const Finishing finishing{nullptr, bias.defined() ? bias.const_data_ptr<float>() : nullptr};
  const Window window = window_of(call.window);

  Schedule schedule;
  const Value codes = add_rounding(schedule, value_of(x), calibrated_affine(call)),
              output = value_of(result);
  Tensor parameters;
  if (is_depthwise) {
    parameters = decoded_matrix(call.weights, columns, at::kFloat).t().contiguous();
    float* padded = schedule.allocate<float>(parameters.numel());
    std::copy_n(parameters.const_data_ptr<float>(), parameters.numel(), padded);
    add_depthwise(schedule, codes, window, padded, finishing, output);
  } else if (can_pack(matrix->weights)) {
    parameters = call.weights.scale.to(at::kFloat).reshape(-1).expand(filters).contiguous();
    add_packed_convolution(schedule, codes, window, matrix->weights, groups, finishing, parameters,
                           output);
  } else {
    add_product(schedule, codes, window, matrix->weights, groups, finishing, output);
  }
  schedule.run();
  return result.to(call.x.scalar_type());
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) { m.impl("_convolution", TORCHQ_FLAT(convolution)); }

}  // namespace
}  // namespace torchq::cpu
