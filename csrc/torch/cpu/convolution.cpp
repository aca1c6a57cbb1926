// Convolutions on the CPU. Most are one schedule that rounds x, and multiplies its windows by the
// codes. A transposed one multiplies single pixels, and then adds up the overlapping results.
#include "torch/ops/convolution.h"

#include <ATen/ops/linear.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <numeric>

#include "engine/layers.h"
#include "engine/overlap_add.h"
#include "engine/product.h"
#include "platform/threads.h"
#include "torch/cpu/allocators.h"
#include "torch/cpu/stored_matrix.h"
#include "torch/ops/leaves/operands.h"

namespace torchq::cpu {
namespace {

// Depth, height and width. Those that an image lacks have a size of 1.
using Sweeps = std::array<Sweep, 3>;

Sweeps sweeps_of(const ConvolutionCall& call, at::IntArrayRef result_shape) {
  const WindowSizes& sizes = call.window;
  const size_t dimensions = sizes.kernel_size.size();
  Sweeps sweeps;
  for (size_t d = 0; d < dimensions; ++d) {
    sweeps[3 - dimensions + d] = {sizes.kernel_size[d], sizes.stride[d],    sizes.padding[d],
                                  sizes.dilation[d],    call.x.size(2 + d), result_shape[2 + d]};
  }
  return sweeps;
}

// Lists the input pixel that each tap of one output pixel meets. Padding is -1.
void find_taps(const Sweeps& sweeps, int64_t output, int64_t* places) {
  const auto& [deep, down, across] = sweeps;
  const int64_t line = floor_div(output, across.outputs), frame = floor_div(line, down.outputs);
  const int64_t front = deep.start(frame), top = down.start(line - frame * down.outputs),
                left = across.start(output - line * across.outputs);
  const auto holds = [](const Sweep& sweep, int64_t i) { return 0 <= i && i < sweep.inputs; };
  for (int64_t z = front; z < front + deep.reach(); z += deep.dilation) {
    for (int64_t y = top; y < top + down.reach(); y += down.dilation) {
      for (int64_t x = left; x < left + across.reach(); x += across.dilation) {
        const bool is_inside = holds(deep, z) && holds(down, y) && holds(across, x);
        *places++ = is_inside ? (z * down.inputs + y) * across.inputs + x : -1;
      }
    }
  }
}

// The engine sees a volume as one tall picture. Each line of the output meets a line of that for
// each tap in depth and height. With those listed in turn, its windows are as a picture's are.
Window window_of(Schedule& schedule, const Sweeps& sweeps) {
  const auto& [deep, down, across] = sweeps;
  const bool is_pointwise = deep.is_identity() && down.is_identity();
  if (is_pointwise || (deep.is_identity() && deep.inputs == 1)) return {down, across};
  const int64_t taps = deep.size * down.size;
  int64_t* const lines = schedule.allocate<int64_t>(deep.outputs * down.outputs * taps);
  for (int64_t line = 0; line < deep.outputs * down.outputs; ++line) {
    find_taps({Sweep{}, deep, down}, line, lines + line * taps);
  }
  return {{taps, taps}, across, lines};
}

bool has_channels_last(const Tensor& images) {
  if (images.dim() == 5) return images.is_contiguous(at::MemoryFormat::ChannelsLast3d);
  if (images.dim() == 4) return images.is_contiguous(at::MemoryFormat::ChannelsLast);
  return images.transpose(1, 2).is_contiguous();
}

// For float32 images that are dense in one order or the other.
Value value_of(const Tensor& images) {
  const int64_t height = c10::multiply_integers(images.sizes().slice(2, images.dim() - 3));
  const Shape shape{images.size(0), height, images.size(-1), images.size(1)};
  return {shape, has_channels_last(images) ? Form::Floats : Form::Planes,
          const_cast<void*>(images.const_data_ptr())};
}

Tensor dense_floats(const Tensor& images) {
  const Tensor floats = images.to(at::kFloat);
  return has_channels_last(floats) ? floats : floats.contiguous();
}

Tensor empty_result(const ConvolutionCall& call) {
  const c10::SymDimVector symbolic_shape = convolved_shape(call);
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(symbolic_shape);
  switch (convolved_format(call.x)) {
    case at::MemoryFormat::ChannelsLast:
      return empty_dense(shape, c10::get_channels_last_strides_2d(shape), at::kFloat);
    case at::MemoryFormat::ChannelsLast3d:
      return empty_dense(shape, c10::get_channels_last_strides_3d(shape), at::kFloat);
    default:
      return empty_dense(shape, c10::contiguous_strides(shape), at::kFloat);
  }
}

Tensor float_bias(const ConvolutionCall& call) {
  return is_given(call.bias) ? call.bias->to(at::kFloat).contiguous() : Tensor();
}

const float* floats_in(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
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

// With fewer rows than this, packing the filters takes longer than it saves.
constexpr int64_t kLeastPackedRows = 48;

// Filters that meet codes. If they can be packed, that is done once for all their products.
class Filters {
 public:
  Filters(Schedule& schedule, const WeightMatrix& weights, const Tensor& scale, int64_t groups,
          int64_t taps, bool may_pack)
      : weights_(weights), packed_{&product_kernels(),    PackedFor::Codes,       groups,
                                   weights.rows / groups, weights.columns / taps, taps} {
    if (!may_pack || !can_pack(weights)) return;
    gains_ = scale.to(at::kFloat).reshape(-1).expand(weights.rows).contiguous();
    packed_.panels = schedule.borrow<uint8_t>(packed_.panel_bytes());
    packed_.sums = schedule.borrow<int32_t>(packed_.sum_count());
    add_packing(schedule, weights.codes, packed_);
  }

  void multiply(Schedule& schedule, const Value& codes, const Window& window, const float* bias,
                const Value& output) const {
    const Finishing finishing{floats_in(gains_), bias};
    if (packed_.panels) return add_product(schedule, codes, window, packed_, finishing, output);
    add_product(schedule, codes, window, weights_, packed_.groups, finishing, output);
  }

 private:
  const WeightMatrix weights_;
  PackedMatrix packed_;
  Tensor gains_;  // the rows' scales, which the packed products leave to their epilogue
};

Tensor by_decoding(const ConvolutionCall& call) {
  return composed_convolution(call).contiguous(convolved_format(call.x));
}

Tensor on_integers(const ConvolutionCall& call, const std::optional<StoredMatrix>& matrix,
                   bool is_depthwise) {
  const Tensor x = dense_floats(call.x), result = empty_result(call), bias = float_bias(call);
  Schedule schedule;
  const Window window = window_of(schedule, sweeps_of(call, result.sizes()));
  const Value codes = add_rounding(schedule, value_of(x), calibrated_affine(call)),
              output = value_of(result);
  if (is_depthwise) {
    const Tensor decoded = decoded_matrix(call.weights, window.taps(), at::kFloat).t().contiguous();
    float* padded = schedule.allocate<float>(decoded.numel());
    std::copy_n(floats_in(decoded), decoded.numel(), padded);
    add_depthwise(schedule, codes, window, padded, {nullptr, floats_in(bias)}, output);
    schedule.run();
  } else {
    // Lines and pictures always pack, so that they give the same bits as they do when fused.
    const bool may_pack = x.dim() < 5 || output.rows() >= kLeastPackedRows;
    const Filters filters(schedule, matrix->weights, call.weights.scale, call.window.groups,
                          window.taps(), may_pack);
    filters.multiply(schedule, codes, window, floats_in(bias), output);
    schedule.run();
  }
  return result.to(call.x.scalar_type());
}

// Copies each window of a floating x to a row, for the linear kernels. There is one group.
Tensor by_patches(const ConvolutionCall& call, at::IntArrayRef shape) {
  const Sweeps sweeps = sweeps_of(call, shape);
  const Tensor x = convolved_input(call).to(at::kFloat).contiguous();
  const int64_t channels = x.size(1), taps = c10::multiply_integers(call.window.kernel_size),
                plane = c10::multiply_integers(x.sizes().slice(2)),
                pixels = c10::multiply_integers(shape.slice(2));
  const int64_t rows = shape[0] * pixels, columns = channels * taps;
  const Tensor patches = empty_dense({rows, columns}, {columns, 1}, at::kFloat);
  const float* const images = floats_in(x);
  float* const first_row = patches.mutable_data_ptr<float>();
  parallel_for(rows, rows * columns, [&](int64_t begin, int64_t end) {
    std::vector<int64_t> places(taps);
    for (int64_t row = begin; row < end; ++row) {
      find_taps(sweeps, row % pixels, places.data());
      const float* from = images + row / pixels * channels * plane;
      float* to = first_row + row * columns;
      for (int64_t c = 0; c < channels; ++c, from += plane) {
        for (const int64_t place : places) *to++ = place < 0 ? 0 : from[place];
      }
    }
  });
  at::DimVector channels_last(shape);
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const Tensor result = leaf::linear({call.weights, patches, call.bias}).view(channels_last);
  return result.movedim(-1, 1).to(call.x.scalar_type()).contiguous(convolved_format(call.x));
}

// The engine reads all the filters anew for each sample, since each has its own scale.
bool has_tiny_samples(int64_t samples, int64_t pixels) { return samples > 2 && pixels < 4; }

Tensor direct_convolution(const ConvolutionCall& call) {
  const WindowSizes& window = call.window;
  const int64_t groups = window.groups, filters = call.weights.input.size(0);
  const c10::SymDimVector symbolic_shape = convolved_shape(call);
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(symbolic_shape);
  const int64_t samples = shape[0], pixels = c10::multiply_integers(shape.slice(2));
  const bool is_volume = window.kernel_size.size() == 3;
  if (call.rounds_input && !(is_volume && groups == 1 && has_tiny_samples(samples, pixels))) {
    const auto matrix = stored_matrix(call.weights, call.columns().expect_int());
    const bool is_depthwise =
        !is_volume && groups > 1 && groups == filters && groups == call.x.size(1);
    if (is_depthwise || (matrix && can_multiply_codes(matrix->weights))) {
      return on_integers(call, matrix, is_depthwise);
    }
    return by_decoding(call);
  }
  // Decoding the filters costs less than copying many patches, unless those don't overlap.
  const bool copies_patches =
      4 * samples * pixels <= filters || pixels == 1 || window.stride.equals(window.kernel_size);
  return groups == 1 && copies_patches ? by_patches(call, shape) : by_decoding(call);
}

// Views a transposed convolution's matrix with a row for each tap of each filter, and a column for
// each input channel. Gives nothing if such rows would not be whole bytes with their own blocks.
// With `taps_first` it copies the rows, so that those of one tap are adjacent.
std::optional<StoredMatrix> by_taps(const ConvolutionCall& call, const Checked& checked,
                                    bool taps_first, Tensor& scale) {
  const Tensor& codes = call.weights.input;
  const int64_t columns = call.columns().expect_int(),
                channels = call.x.size(1) / call.window.groups,
                rows = codes.size(0) * (columns / channels);
  const int64_t block = leaves::extent_within(checked.blocks.extents()[1], columns);
  const bool is_shared = is_single(call.weights.scale);
  if (channels * checked.qtype.bits % 8 != 0 || !(is_shared || checked.blocks.extents()[0] == 1)) {
    return {};
  }
  // Each block is cut into equal parts that lie within one tap.
  const int64_t part = std::gcd(block, channels), extents[] = {1, part};
  if (!is_shared && part != channels && part % kShortRun != 0) return {};
  const auto in_rows = [&](const Tensor& matrix) {
    const Tensor split = matrix.reshape({codes.size(0), columns / channels, -1});
    return (taps_first ? split.transpose(0, 1) : split).reshape({rows, -1});
  };
  OwnedCall viewed = call.weights.transformed(in_rows(codes), [&](const Tensor& given) {
    if (is_single(given)) return given;
    const Tensor parts = given.reshape({codes.size(0), -1, 1}).expand({-1, -1, block / part});
    return in_rows(parts.flatten(1).narrow(1, 0, columns / part));
  });
  viewed.scheme = {viewed.scheme.qtype, {}, is_shared ? BlockSize() : at::IntArrayRef(extents)};
  scale = viewed.scale;
  return stored_matrix(viewed, channels);
}

// Some pixels of some samples, as a line in each. Several samples must be whole.
Value part_of(Value images, const Terms& range) {
  images.data = images.row(range.first_sample * images.pixels() + range.first_pixel).data;
  if (images.affines) images.affines += range.first_sample;
  images.samples = range.samples, images.height = 1, images.width = range.pixels;
  return images;
}

// For filters that no kernel reads by taps. torch's convolution needs them transposed, which takes
// longer than the whole product with a small input.
Tensor by_decoded_taps(const ConvolutionCall& call) {
  const int64_t channels = call.x.size(1), pixels = call.x.numel() / channels;
  if (call.window.groups > 1 || pixels > channels) return by_decoding(call);
  const Tensor taps = decoded_matrix(call.weights, call.columns(), at::kFloat).view({-1, channels});
  const Tensor terms =
      at::linear(convolved_input(call).to(at::kFloat).movedim(1, -1).reshape({-1, channels}), taps);
  const Tensor result = empty_result(call), bias = float_bias(call);
  const int64_t samples = call.x.size(0), in_sample = pixels / samples, rows = taps.size(0);
  Schedule schedule;
  add_overlapping(schedule,
                  {floats_in(terms), 0, samples, 0, in_sample, in_sample * rows,
                   rows / result.size(1), 1, rows},
                  sweeps_of(call, result.sizes()), floats_in(bias), value_of(result));
  schedule.run();
  return result.to(call.x.scalar_type());
}

// torch's convolution has no terms to add up, and is quick if it has a vector of filters and many
// pixels for each. Only a quick product makes up for that where the terms outnumber the outputs
// much, or where torch has no images to rearrange either.
bool suits_torch(const ConvolutionCall& call, const WeightMatrix& weights, bool takes_codes) {
  const WindowSizes& window = call.window;
  const bool is_large = call.weights.input.size(0) >= 8 * window.groups &&
                        call.x.numel() / call.x.size(1) >= 8 * weights.columns;
  const bool is_quick = takes_codes && (can_pack(weights) || weights.columns >= 128);
  const bool overlaps_much =
      c10::multiply_integers(window.kernel_size) > 3 * c10::multiply_integers(window.stride);
  return is_large && !is_quick &&
         (overlaps_much || convolved_format(call.x) != at::MemoryFormat::Contiguous);
}

Tensor transposed_convolution(const ConvolutionCall& call, const Checked& checked) {
  const int64_t groups = call.window.groups, samples = call.x.size(0),
                pixels = c10::multiply_integers(call.x.sizes().slice(2));
  if (samples == 0) return by_decoding(call);
  // With the channels last, it is worth a copy of the codes to have each tap's terms side by side.
  const bool taps_first = convolved_format(call.x) != at::MemoryFormat::Contiguous && groups == 1 &&
                          samples * pixels >= kLeastPackedRows;
  Tensor scale;
  const std::optional<StoredMatrix> matrix = by_taps(call, checked, taps_first, scale);
  if (!matrix) return by_decoded_taps(call);
  const WeightMatrix& weights = matrix->weights;
  const bool takes_codes = call.rounds_input && can_multiply_codes(weights) &&
                           (groups > 1 || !has_tiny_samples(samples, pixels));
  if (!takes_codes && (groups > 1 || !has_linear_kernel({weights, pixels, {}, {}, {}}))) {
    return by_decoded_taps(call);
  }
  if (suits_torch(call, weights, takes_codes)) return by_decoding(call);

  const Tensor x = dense_floats(takes_codes ? call.x : convolved_input(call));
  const Tensor result = empty_result(call), bias = float_bias(call);
  const Sweeps sweeps = sweeps_of(call, result.sizes());
  Value output = value_of(result);
  if (output.channels == 1) output.form = Form::Planes;
  Schedule schedule;
  Value input = value_of(x);
  std::optional<Filters> filters;
  if (takes_codes) {
    input = add_rounding(schedule, input, calibrated_affine(call));
    filters.emplace(schedule, weights, scale, groups, 1, samples * pixels >= kLeastPackedRows);
  }

  // The terms may outnumber the outputs many times, so they are made a cacheful at a time.
  constexpr int64_t kTermsInCache = 1 << 18, kLeastPixels = 96;
  const int64_t most = greater(kTermsInCache / weights.rows, kLeastPixels);
  const int64_t pixel_step = ceil_div(pixels, ceil_div(pixels, most)),
                sample_step = std::clamp<int64_t>(most / pixels, 1, samples);
  float* const terms = schedule.borrow<float>(sample_step * pixel_step * weights.rows);
  float* const rows = input.form == Form::Planes
                          ? schedule.borrow<float>(sample_step * pixel_step * input.channels)
                          : nullptr;
  for (int64_t sample = 0; sample < samples; sample += sample_step) {
    for (int64_t pixel = 0; pixel < pixels; pixel += pixel_step) {
      const int64_t some = lesser(sample_step, samples - sample),
                    count = lesser(pixel_step, pixels - pixel);
      // The terms have the output's form. A floating product joins its samples into one.
      Value products{{some, 1, count, weights.rows}, output.form, terms};
      if (!takes_codes) products.samples = 1, products.width = some * count;
      const bool has_planes = output.form == Form::Planes;
      const int64_t row_stride = has_planes ? products.width : 1;
      Terms range{terms, sample, some, pixel, count};
      range.sample_stride = has_planes && !takes_codes ? count : count * weights.rows;
      range.channel_stride = row_stride * (taps_first ? 1 : weights.rows / output.channels);
      range.tap_stride = row_stride * (taps_first ? output.channels : 1);
      range.pixel_stride = has_planes ? 1 : weights.rows;
      if (takes_codes) {
        filters->multiply(schedule, part_of(input, range), {}, nullptr, products);
      } else {
        const Value part = rows ? Value{{some, 1, count, input.channels}, Form::Floats, rows}
                                : part_of(input, range);
        if (rows) add_transposition(schedule, input, range, rows);
        add_product(schedule, part, {}, weights, 1, {}, products);
      }
      add_overlapping(schedule, range, sweeps, floats_in(bias), output);
    }
  }
  schedule.run();
  return result.to(call.x.scalar_type());
}

Tensor convolution(const ConvolutionCall& call) {
  const Checked checked = check_convolution(call);
  if (call.x.scalar_type() == at::kDouble) return by_decoding(call);
  return call.window.is_transposed() ? transposed_convolution(call, checked)
                                     : direct_convolution(call);
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) { register_convolutions<convolution>(m); }

}  // namespace
}  // namespace torchq::cpu
