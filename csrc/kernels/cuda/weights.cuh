// What the linear kernels share: a block's parameters, and the last step of an output.
#pragma once

#include "core/linear.h"
#include "kernels/cuda/elements.cuh"

namespace torchq::cuda {

// A block's weights are (level - zero_point) * scale + offset.
struct Group {
  float scale, zero_point, offset;
};

// As in elements.cuh, `load` only starts the access. A call has at most one parameter besides its
// scale, so one register, `second`, holds that parameter whichever it is.
class GroupSource {
 public:
  struct Raw {
    uint32_t scale, second;
  };

  static bool can_read(const Parameters& p) {
    return element_size(p.scale.array.dtype) <= 4 && element_size(second_of(p).array.dtype) <= 4;
  }

  explicit GroupSource(const WeightMatrix& weights)
      : scales_(weights.parameters.scale.array),
        seconds_(second_of(weights.parameters).array),
        scale_mask_(weights.parameters.scale.has_one_element ? 0 : -1),
        second_mask_(second_of(weights.parameters).has_one_element ? 0 : -1),
        groups_(weights.groups()),
        block_rows_(weights.block_rows),
        shared_scale_(weights.parameters.scale.shared),
        shared_second_(second_of(weights.parameters).shared),
        qmin_(weights.parameters.qtype.qmin()),
        qmax_(weights.parameters.qtype.qmax()),
        scaling_(weights.parameters.qtype.scaling),
        has_offset_(weights.parameters.offset.is_given) {}

  TORCHQ_DEVICE int64_t first_of_row(int64_t row) const {
    return floor_div(row, block_rows_) * groups_;
  }

  TORCHQ_DEVICE Raw load(int64_t block) const {
    return {scales_.data ? static_cast<uint32_t>(load_bits(scales_, block & scale_mask_)) : 0,
            seconds_.data ? static_cast<uint32_t>(load_bits(seconds_, block & second_mask_)) : 0};
  }

  template <bool maybe_block_format>
  TORCHQ_DEVICE Group get(Raw raw) const {
    const float scale = scales_.data ? decode_bits<float>(scales_.dtype, raw.scale) : shared_scale_;
    const float second =
        seconds_.data ? decode_bits<float>(seconds_.dtype, raw.second) : shared_second_;
    if (maybe_block_format && scaling_ != Scaling::Real) {
      return {BlockScale<float>(scaling_, static_cast<int>(scale), second).scale, 0, 0};
    }
    return has_offset_ ? Group{scale, 0, second} : Group{scale, steps_of(second, qmin_, qmax_), 0};
  }

 private:
  static const Parameter& second_of(const Parameters& p) {
    return p.qtype.is_block_format() ? p.tensor_scale : p.offset.is_given ? p.offset : p.zero_point;
  }

  Array scales_, seconds_;
  int64_t scale_mask_, second_mask_, groups_, block_rows_;
  float shared_scale_, shared_second_, qmin_, qmax_;
  Scaling scaling_;
  bool has_offset_;
};

// The sizes and addresses of one call. The columns fit an int.
struct Product {
  explicit Product(const LinearArgs& args)
      : codes(args.weights.codes),
        input(args.input),
        bias(args.bias),
        output(args.output),
        outputs(args.weights.rows),
        row_bytes(args.weights.row_bytes()),
        rows(args.rows),
        columns(args.weights.columns),
        block_columns(args.weights.block_columns),
        groups(args.weights) {}

  TORCHQ_DEVICE float bias_of(int64_t index) const {
    return bias.data ? read<float>(bias, index) : -0.f;
  }

  TORCHQ_DEVICE void finish(int row, int64_t index, float sum) const {
    if (row >= rows || index >= outputs) return;
    write(output, row * outputs + index, sum + bias_of(index));
  }

  const uint8_t* codes;
  Array input, bias, output;
  int64_t outputs, row_bytes;
  int rows, columns, block_columns;
  GroupSource groups;
};

}  // namespace torchq::cuda
