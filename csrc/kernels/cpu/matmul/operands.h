// Reading a linear layer's parameters and input, and writing its output.
#pragma once

#include "kernels/cpu/elementwise/parameters.h"
#include "kernels/cpu/layers/epilogue.h"
#include "kernels/cpu/matmul/unpack.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// A group's weights are scale * element + offset, for the elements of unpack.h. With `in_steps`
// they are scale * (element + offset), and the matrix has no real-valued offsets.
class GroupReader {
 public:
  GroupReader(const WeightMatrix& weights, float bias, float unit, bool in_steps)
      : groups(weights.groups()),
        has_offsets(weights.is_shifted() || bias != 0),
        weights_(weights),
        bias_(bias),
        unit_(unit),
        in_steps_(in_steps) {}

  // Fills [rows][groups] of each. Skips offsets if there are none.
  TORCHQ_NOINLINE void read_rows(int64_t first_row, int rows, float* scales, float* offsets) const {
    if (weights_.block_rows == 1) {
      return read_span(first_row * groups, rows * groups, scales, offsets);
    }
    for (int r = 0; r < rows; ++r) {
      const int64_t first = floor_div(first_row + r, weights_.block_rows) * groups;
      read_span(first, groups, scales + r * groups, offsets + r * groups);
    }
  }

  // Whether `read_stored` can serve.
  bool has_plain_halves() const {
    const Parameters& p = weights_.parameters;
    const auto is_half = [](Array array) { return array.data && array.dtype == Dtype::F16; };
    return weights_.block_rows == 1 && unit_ == 1 && is_half(p.scale.array) &&
           !p.zero_point.may_be_nonzero() && (!p.offset.is_given || is_half(p.offset.array));
  }

  // Gives what `read_rows` would, for kWidth rows and up to as many groups, as [groups][rows]. It
  // also prefetches that share of the next rows.
  TORCHQ_NOINLINE void read_stored(int64_t first_row, int64_t first_group, F* scales,
                                   F* offsets) const {
    const auto read = [&](Array array, F* to) TORCHQ_INLINE_LAMBDA {
      const Float16* const halves = static_cast<const Float16*>(array.data) + first_row * groups;
      const auto load_rows = [&](auto lanes) TORCHQ_INLINE_LAMBDA {
        F rows[kWidth];
#pragma GCC unroll 16
        for (int r = 0; r < kWidth; ++r) rows[r] = load(halves + r * groups + first_group, lanes);
        transpose(rows);
#pragma GCC unroll 16
        for (int g = 0; g < kWidth; ++g) to[g] = rows[g];
      };
      const int64_t left = (weights_.rows - first_row - (kWidth - 1)) * groups - first_group;
      left >= kWidth ? load_rows(Whole{}) : load_rows(static_cast<int>(left));
      const int64_t count = lesser<int64_t>(groups - first_group, kWidth) * kWidth;
      for (int i = 0; i < count; i += 32)
        prefetch<64>(halves + (groups + first_group) * kWidth + i, 0);
    };
    const Parameter& offset = weights_.parameters.offset;
    read(weights_.parameters.scale.array, scales);
    if (offset.is_given) read(offset.array, offsets);
    for (int g = 0; has_offsets && (bias_ != 0 || !offset.is_given) && g < kWidth; ++g)
      offsets[g] = with_bias(offset.is_given ? offsets[g] : F{}, scales[g]);
  }

  // Whether `stored_vectors` can serve.
  bool has_stored_vectors() const {
    return has_plain_halves() || weights_.parameters.qtype.has_super_blocks();
  }

  // The scales and offsets of kWidth adjacent groups, counted through all rows.
  TORCHQ_INLINE ScalesAndOffsets stored_vectors(int64_t first) const {
    const Parameters& p = weights_.parameters;
    if (p.qtype.has_super_blocks()) {
      prefetch<64>((p.scale.array + first).data, 512);
      const auto [scale, offset] = read_super_blocks(p, first, Whole{});
      return {scale, with_bias(offset, scale)};
    }
    const auto read = [&](Array array) TORCHQ_INLINE_LAMBDA {
      prefetch<64>(static_cast<const Float16*>(array.data) + first, 512);
      return load(static_cast<const Float16*>(array.data) + first);
    };
    const F scale = read(p.scale.array);
    return {scale, with_bias(p.offset.is_given ? read(p.offset.array) : F{}, scale)};
  }

  void prefetch_rows(int64_t first, int count) const {
    if (weights_.block_rows != 1) return;
    const auto fetch = [&](Array array) {
      const int64_t bytes = array.data ? groups * element_size(array.dtype) : 0;
      for (int64_t i = 0; i < count * bytes; i += 64) prefetch<64>(array.data, first * bytes + i);
    };
    const Parameters& p = weights_.parameters;
    fetch(p.scale.array);
    fetch(p.offset.is_given ? p.offset.array : p.zero_point.array);
  }

  const int64_t groups;
  const bool has_offsets;

 private:
  TORCHQ_INLINE F with_bias(F offset, F scale) const {
    return in_steps_ ? splat(bias_) : bias_ == 0 ? offset : offset + bias_ * scale;
  }

  void read_span(int64_t first, int64_t count, float* scales, float* offsets) const {
    for (int64_t i = 0; i < count; i += kMaxSlots) {
      read_piece(first + i, lesser<int64_t>(count - i, kMaxSlots), scales + i, offsets + i);
    }
  }

  void read_piece(int64_t first, int count, float* __restrict scales,
                  float* __restrict offsets) const {
    const Parameters& p = weights_.parameters;
    read_scales(p, first, count, scales);
    const float bias = bias_, unit = unit_;
    if (unit != 1) {
      for (int i = 0; i < count; ++i) scales[i] *= unit;
    }
    if (!has_offsets) return;
    if (!p.offset.is_given) {
      if (p.zero_point.is_given) {
        read_zero_points(p, first, count, offsets);
        for (int i = 0; i < count; ++i) offsets[i] = bias - offsets[i];
      } else {
        const float steps = bias - static_cast<float>(p.zero_point.shared);
        for (int i = 0; i < count; ++i) offsets[i] = steps;
      }
      if (in_steps_) return;
      for (int i = 0; i < count; ++i) offsets[i] *= scales[i];
      return;
    }
    read_offsets(p, first, count, offsets);
    if (bias != 0) {
      for (int i = 0; i < count; ++i) offsets[i] += bias * scales[i];
    }
  }

  const WeightMatrix& weights_;
  const float bias_, unit_;
  const bool in_steps_;
};

// Copies `count` elements of the input, and adds zeros up to `padded`. In each span, the elements
// that meet one field are put together.
template <int fields, int span, class Element>
TORCHQ_NOINLINE void arrange_input(Array from, int64_t count, int64_t padded,
                                   Element* __restrict to) {
  constexpr bool kFloating = std::is_same_v<Element, float>;
  using Source = std::conditional_t<kFloating, float, int8_t>;
  const auto arrange_span = [&](const Source* __restrict source, Element* __restrict target)
                                TORCHQ_INLINE_LAMBDA {
                                  for (int i = 0; i < span / fields; ++i) {
#pragma GCC unroll 16
                                    for (int f = 0; f < fields; ++f)
                                      target[f * (span / fields) + i] = source[i * fields + f];
                                  }
                                };
  int64_t done = 0;
  if (from.dtype == (kFloating ? Dtype::F32 : Dtype::I8)) {
    for (; done + span <= count; done += span) {
      arrange_span(static_cast<const Source*>(from.data) + done, to + done);
    }
  }
  for (; done < count; done += span) {
    const int length = lesser<int64_t>(count - done, span);
    Source staged[span] = {};
    if constexpr (kFloating) {
      read(from + done, length, staged);
    } else {
      memcpy(staged, (from + done).data, length);
    }
    arrange_span(staged, to + done);
  }
  if (done < padded) memset(to + done, 0, (padded - done) * sizeof(Element));
}

// Walks along a row of an int8 input's scales.
class InputScaleCursor {
 public:
  TORCHQ_INLINE InputScaleCursor(const LinearArgs& args, int64_t row)
      : block_(args.input_block), left_(block_), scale_(args.input_scales) {
    if (scale_) scale_ += row * ceil_div(args.weights.columns, block_);
  }

  // The scale of the next codes, which lie in one block.
  TORCHQ_INLINE float take(int codes) {
    if (left_ <= 0) ++scale_, left_ = block_;
    left_ -= codes;
    return *scale_;
  }

 private:
  int64_t block_, left_;
  const float* scale_;
};

TORCHQ_INLINE void prefetch_outputs(const LinearJob& args, int64_t first_row, int rows,
                                    int64_t first_column, int count) {
  if (args.epilogue) return;
  const int64_t size = element_size(args.output.dtype), stride = args.weights.rows * size;
  const char* row = static_cast<char*>(args.output.data) + first_row * stride + first_column * size;
  for (int r = 0; r < rows; ++r, row += stride) {
    for (int i = 0; i < count * size; i += 64) __builtin_prefetch(row + i, 1, 3);
  }
}

// Adds the bias to `count` outputs of each of some rows, and stores them.
TORCHQ_NOINLINE void write_outputs(const LinearJob& args, F* totals, int vectors_in_row,
                                   int64_t first_row, int rows, int64_t first_column, int count) {
  if (args.epilogue) {
    return finish(*args.epilogue, {totals, vectors_in_row, rows, count}, first_row, first_column);
  }
  F bias[kTileVectors] = {};
  if (args.bias.data) read(args.bias + first_column, count, reinterpret_cast<float*>(bias));
  as_values(args.output + (first_row * args.weights.rows + first_column), [&](auto* output) {
    for (int r = 0; r < rows; ++r, output += args.weights.rows, totals += vectors_in_row) {
      for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        store(output + i, totals[i / kWidth] + bias[i / kWidth], lanes);
      });
    }
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
