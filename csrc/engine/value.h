// What passes from one layer to the next.
#pragma once

#include <optional>

#include "engine/schedule.h"
#include "kernels/cpu/layers.h"

namespace torchq::cpu {

// The input of a linear layer has a sample, of one pixel, for each of its rows.
struct Shape {
  int64_t samples = 0, height = 1, width = 1, channels = 0;

  int64_t pixels() const { return height * width; }
  int64_t rows() const { return samples * pixels(); }
  int64_t elements() const { return rows() * channels; }
  bool operator==(const Shape&) const = default;
};

enum class Form : uint8_t {
  Floats,  // float32
  Planes,  // float32, as [samples][channels][pixels]; every other form has its channels last
  Codes,   // uint8, with an Affine for each sample
  Blocks,  // int8, as a BlockJob writes them
};

struct Value : Shape {
  Form form = Form::Floats;
  void* data = nullptr;
  // For floats, those of each sample, if whatever wrote them has kept track.
  Extremes* extremes = nullptr;
  // For codes. With a calibrated Affine, each sample has that one, unless it held a NaN.
  Affine* affines = nullptr;
  std::optional<Affine> calibrated = {};
  // A residual reads this, since the codes' range was chosen for their other readers.
  BFloat16* wide = nullptr;
  // For blocks.
  int64_t block = 0;
  float *scales = nullptr, *row_sums = nullptr;
  float* block_sums = nullptr;  // is used only where a product writes the blocks

  Array row(int64_t index) const {
    const Dtype dtype = form == Form::Codes    ? Dtype::U8
                        : form == Form::Blocks ? Dtype::I8
                                               : Dtype::F32;
    return Array{data, dtype} + index * channels;
  }
  float* floats(int64_t index = 0) const { return static_cast<float*>(row(index).data); }
  uint8_t* codes(int64_t index = 0) const { return static_cast<uint8_t*>(row(index).data); }
  Affine affine(int64_t sample) const { return affines ? affines[sample] : Affine{}; }

  static Value of_floats(Schedule& schedule, const Shape& shape) {
    return {shape, Form::Floats, schedule.borrow<float>(shape.elements())};
  }

  static Value of_codes(Schedule& schedule, const Shape& shape, std::optional<Affine> calibrated) {
    Affine* affines = schedule.allocate<Affine>(shape.samples);
    std::fill_n(affines, shape.samples, calibrated.value_or(Affine{}));
    return {shape,   Form::Codes, schedule.borrow<uint8_t>(shape.elements()),
            nullptr, affines,     calibrated};
  }

  static Value of_blocks(Schedule& schedule, const Shape& shape, int64_t block) {
    Value value{shape, Form::Blocks, schedule.borrow<int8_t>(shape.elements())};
    value.block = block;
    const int64_t count = shape.rows() * ceil_div(shape.channels, block);
    value.scales = schedule.borrow<float>(2 * count + shape.rows());
    value.block_sums = value.scales + count, value.row_sums = value.block_sums + count;
    return value;
  }

  void release(Schedule& schedule) const {
    schedule.release(data);
    if (wide) schedule.release(wide);
    if (scales) schedule.release(scales);
  }
};

// Several threads may do this to one sample at once.
inline void spoil(Affine& affine) {
  float nan = __builtin_nanf("");
  __atomic_store(&affine.scale, &nan, __ATOMIC_RELAXED);
}

// The size, stride, padding and dilation of a convolution or a pool. The default is a single pixel.
struct Window {
  Sweep down, across;
  // If given, `down` moves over this list of the image's lines, in which -1 is a line of padding.
  const int64_t* lines = nullptr;

  int64_t taps() const { return down.size * across.size; }
  bool is_identity() const { return !lines && down.is_identity() && across.is_identity(); }

  // The windows over one sample of x, given the shape that they produce.
  Windows over(const Value& x, int64_t sample, const Shape& output) const {
    Windows windows{x.row(sample * x.pixels()),  down, across, x.channels,
                    x.affine(sample).zero_point, lines};
    windows.down.inputs = x.height, windows.down.outputs = output.height;
    windows.across.inputs = x.width, windows.across.outputs = output.width;
    return windows;
  }
};

// What is done to a layer's totals, as an Epilogue says. The arrays have a float for each output.
struct Finishing {
  const float *gain = nullptr, *bias = nullptr;
  std::optional<Value> residual = {};  // floats, or codes with a wide form
  float low = -__builtin_inff(), high = __builtin_inff();
  Activation activation = Activation::None;

  // For a job that starts at this row of a sample's output, and at this channel.
  Epilogue at(const Value& output, int64_t sample, int64_t row, int64_t channel) const {
    Epilogue epilogue;
    epilogue.gain = gain ? gain + channel : nullptr;
    epilogue.bias = bias ? bias + channel : nullptr;
    epilogue.low = low, epilogue.high = high, epilogue.activation = activation;
    epilogue.row_stride = output.channels;
    const int64_t first = sample * output.pixels();
    if (residual) {
      const Array all = residual->wide ? Array{residual->wide, Dtype::BF16} : residual->row(0);
      epilogue.residual = all + ((first + row) * output.channels + channel);
      epilogue.residual_scale = residual->affine(sample).scale;
    }
    if (output.form == Form::Planes) {
      epilogue.column_stride = output.pixels();
      epilogue.output = output.row(first) + (channel * output.pixels() + row);
      return epilogue;
    }
    epilogue.output = output.row(first + row) + channel;
    if (output.extremes) epilogue.extremes = output.extremes + sample;
    if (output.form == Form::Blocks) {
      const int64_t index = ((first + row) * output.channels + channel) / output.block;
      epilogue.block_scales = output.scales + index,
      epilogue.block_sums = output.block_sums + index;
    }
    if (output.form == Form::Codes) {
      epilogue.output_affine = *output.calibrated;
      if (output.wide) epilogue.wide = output.wide + (first + row) * output.channels + channel;
      epilogue.spoiled_scale = &output.affines[sample].scale;
    }
    return epilogue;
  }
};

}  // namespace torchq::cpu
