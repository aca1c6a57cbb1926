// Kernels for what float32 lanes can't do exactly: float64, int32 codes and extreme scales.
//
// They convert a chunk of a row to doubles and apply core/arithmetic.h as it is written, in loops
// simple enough for the compiler to vectorize. T is the precision of the arithmetic.
#pragma once

#include "kernels/cpu/elementwise/grid.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kChunk = 256;

// Calls visit(block, begin, end) for each block's run among `count` columns of a tile.
template <class Visit>
TORCHQ_INLINE void for_each_run(const Strip& strip, int first_column, int count, Visit visit) {
  int64_t column = first_column - floor_div(first_column, strip.columns) * strip.columns;
  int block = floor_div(column, strip.block);
  for (int done = 0; done < count; ++block) {
    if (column == strip.columns) column = block = 0;
    const int64_t block_end = lesser((block + 1) * strip.block, strip.columns);
    const int taken = lesser<int64_t>(block_end - column, count - done);
    visit(block, done, done + taken);
    done += taken;
    column += taken;
  }
}

// Parameters for each of `count` columns.
template <class T>
struct Chunk {
  int column, count;
  bool multiplies;
  T scale[kChunk], offset[kChunk], multiplier[kChunk];
  double zero_point[kChunk];

  TORCHQ_INLINE double ratio(double x, int i) const {
    // Subtracting kNoOffset itself would turn -0 into 0.
    return multiplies ? static_cast<T>(x) * multiplier[i]
                      : (static_cast<T>(x) - (offset[i] + 0)) / scale[i];
  }
};

// Calls visit(row, chunk).
template <class T, class Visit>
TORCHQ_INLINE void for_each_chunk(const Parameters& parameters, const Strip& strip,
                                  const Tile& tile, Visit visit) {
  T scale[kMaxSlots], offset[kMaxSlots], multiplier[kMaxSlots];
  double zero_point[kMaxSlots];
  read_scales(parameters, strip.first, strip.blocks, scale);
  read_offsets(parameters, strip.first, strip.blocks, offset);
  read_zero_points(parameters, strip.first, strip.blocks, zero_point);
  Chunk<T> chunk;
  chunk.multiplies = parameters.qtype.is_block_format();
  if (chunk.multiplies) read_multipliers<T>(parameters, strip.first, strip.blocks, multiplier);
  for (chunk.column = 0; chunk.column < tile.columns; chunk.column += kChunk) {
    chunk.count = lesser(tile.columns - chunk.column, kChunk);
    if (chunk.column == 0 || strip.blocks > 1) {
      for_each_run(strip, chunk.column, chunk.count, [&](int block, int begin, int end) {
        fill(chunk.scale + begin, end - begin, scale[block]);
        fill(chunk.offset + begin, end - begin, offset[block]);
        fill(chunk.zero_point + begin, end - begin, zero_point[block]);
        if (chunk.multiplies) fill(chunk.multiplier + begin, end - begin, multiplier[block]);
      });
    }
    for (int row = 0; row < tile.rows; ++row) visit(row, chunk);
  }
}

template <class T>
void map_wide(Op op, const Parameters& parameters, const int64_t* seed, const Strip& strip,
              const Tile& tile, Rows input, Rows output) {
  const double qmin = parameters.qtype.qmin(), qmax = parameters.qtype.qmax();
  const bool keeps_nan = is_floating(output.first.dtype), integer = parameters.qtype.is_integer();
  const AnyLevels<Memory, T> levels(parameters.qtype);
  for_each_chunk<T>(parameters, strip, tile, [&](int row, const Chunk<T>& chunk) {
    const int count = chunk.count;
    const double* zero_point = chunk.zero_point;
    double values[kChunk];
    read(input[row] + chunk.column, count, values);
    const int64_t first = tile.offset + row * tile.row_stride + chunk.column;
    if (op == Op::Dequantize && (integer || is_floating(input.first.dtype))) {
      for (int i = 0; i < count; ++i) values[i] -= zero_point[i];
    } else if (op == Op::Dequantize) {
      for (int i = 0; i < count; ++i) values[i] = levels.template value<float>(values[i]);
    } else if (seed) {
      for (int i = 0; i < count; ++i) {
        const double ratio = chunk.ratio(values[i], i), noise = noise_at(*seed, first + i);
        values[i] = integer
                        ? random_steps_of(ratio, qmin - zero_point[i], qmax - zero_point[i], noise)
                        : levels.template random_level<T>(ratio, noise);
      }
    } else if (!integer) {
      for (int i = 0; i < count; ++i) values[i] = levels.level(chunk.ratio(values[i], i));
    } else {
      for (int i = 0; i < count; ++i) {
        values[i] = steps_of(chunk.ratio(values[i], i), qmin - zero_point[i], qmax - zero_point[i]);
      }
    }
    if (op != Op::Quantize) {
      for (int i = 0; i < count; ++i) {
        values[i] = static_cast<T>(values[i]) * chunk.scale[i] + chunk.offset[i];
      }
    } else if (!integer) {
      for (int i = 0; i < count && !keeps_nan; ++i) values[i] = levels.code(values[i]);
    } else if (keeps_nan) {
      for (int i = 0; i < count; ++i) values[i] += zero_point[i];
    } else {
      for (int i = 0; i < count; ++i) {
        values[i] = (values[i] == values[i] ? values[i] : 0.0) + zero_point[i];
      }
    }
    write(values, count, output[row] + chunk.column);
  });
}

// Widens each block's `low` and `high`. A NaN stays in the one that has its sign.
template <bool finite_only>
void scan_wide(const Strip& strip, const Tile& tile, Rows input, double* low, double* high) {
  for (int row = 0; row < tile.rows; ++row) {
    const auto* values = static_cast<const double*>(input[row].data);
    for_each_run(strip, 0, tile.columns, [&](int block, int begin, int end) {
      // On the bits, as in min_max.h: the compiler will not vectorize a floating maximum.
      int64_t positive = bit_cast<int64_t>(high[block]);
      uint64_t negative = bit_cast<uint64_t>(low[block]) | uint64_t{1} << 63;
      for (int i = begin; i < end; ++i) {
        const double value =
            finite_only && !(magnitude_of(values[i]) <= __DBL_MAX__) ? 0 : values[i];
        positive = greater(positive, bit_cast<int64_t>(value));
        negative = greater(negative, bit_cast<uint64_t>(value));
      }
      high[block] = bit_cast<double>(positive);
      low[block] = bit_cast<double>(negative);
    });
  }
}

template <Op op, bool integer, class T>
void backward_wide(const BackwardJob& job, const Strip& strip, const Tile& tile, double* scale_sums,
                   double* shift_sums) {
  const double qmin = job.parameters.qtype.qmin(), qmax = job.parameters.qtype.qmax();
  const AnyLevels<Memory, T> levels(job.parameters.qtype);
  for_each_chunk<T>(job.parameters, strip, tile, [&](int row, const Chunk<T>& chunk) {
    const int count = chunk.count;
    const int64_t first = tile.offset + row * tile.row_stride + chunk.column;
    double input[kChunk], grad[kChunk], for_scale[kChunk], for_shift[kChunk];
    read(job.input + first, count, input);
    read(job.grad + first, count, grad);
    for (int i = 0; i < count; ++i) {
      const double zero_point = chunk.zero_point[i];
      const double operand =
          op == Op::Dequantize ? input[i] - zero_point : chunk.ratio(input[i], i);
      const auto share = straight_through<op, double>(
          grad[i], operand, chunk.scale[i],
          grid_of<integer>(levels, qmin - zero_point, qmax - zero_point),
          job.parameters.offset.is_given);
      grad[i] = static_cast<T>(share.input);
      for_scale[i] = share.scale;
      for_shift[i] = share.shift;
    }
    if (job.grad_input.data) write(grad, count, job.grad_input + first);
    for_each_run(strip, chunk.column, count, [&](int block, int begin, int end) {
      double scale_sum = 0, shift_sum = 0;
      for (int i = begin; i < end; ++i) {
        scale_sum += for_scale[i];
        shift_sum += for_shift[i];
      }
      scale_sums[block] += scale_sum;
      shift_sums[block] += shift_sum;
    });
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
