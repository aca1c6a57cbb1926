// Pools bags of a table's rows, straight from codes of 8 or 4 bits.
//
//   indices   ... | a batch, whose parameters are read together | ...   prefetched   ... |
//   bags        |    bag    |      bag      ||     bag      |
//
// A batch's rows are added a strip of up to 64 columns at a time, whose totals fit in registers.
// Memory is slower than that arithmetic, so what counts is to have many rows on their way at once.
#pragma once

#include "kernels/cpu/elementwise/embedding.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Reads the codes of one vector, which starts at this column of a row.
template <int bits, bool is_signed>
TORCHQ_INLINE I codes_at(const uint8_t* row, int64_t column) {
  if constexpr (bits == 8) {
    using Code = std::conditional_t<is_signed, int8_t, uint8_t>;
    return load_raw(reinterpret_cast<const Code*>(row) + column, Whole{});
  } else {
    const uint8_t* bytes = row + (column >> 1);
    U words = U{} + load_bytes<uint32_t>(bytes, kWidth == 4 ? 2 : 4);
    if constexpr (kWidth == 16) {
      words = lane_indices() < 8 ? words : U{} + load_bytes<uint32_t>(bytes + 4);
    }
    const U shifts = U(lane_indices() & 7) * 4;
    return is_signed ? I(words << (28 - shifts)) >> 28 : I((words >> shifts) & 15);
  }
}

template <int width, bool is_signed>
struct IntegerRows {
  static constexpr int kBits = width;
  TORCHQ_INLINE explicit IntegerRows(const QType&) {}
  TORCHQ_INLINE F levels(const uint8_t* row, int64_t column) const {
    return __builtin_convertvector(codes_at<width, is_signed>(row, column), F);
  }
};

template <int width>
struct LevelRows {
  static constexpr int kBits = width;
  TORCHQ_INLINE explicit LevelRows(const QType& qtype) : codec(qtype) {}
  TORCHQ_INLINE F levels(const uint8_t* row, int64_t column) const {
    const I codes = codes_at<width, false>(row, column);
    return width == 8 ? codec.minifloat.value<F>(codes) : codec.table.value<F>(codes);
  }

  const AnyLevels<Memory> codec;
};

class Pooler {
 public:
  explicit Pooler(const PoolJob& job)
      : job_(job),
        table_(job.table),
        prefetcher_(job.table),
        groups_(table_.groups()),
        row_bytes_(table_.row_bytes()),
        steps_(ceil_div(table_.columns, kStep)),
        read_bytes_(steps_ * kStep * table_.parameters.qtype.bits / 8),
        readable_rows_(table_.rows - floor_div(read_bytes_ - 1, row_bytes_)),
        start_(job.pooling == Pooling::Max ? -__builtin_inff() : 0) {
    const int steps_in_block = ceil_div(table_.block_columns, kStep);
    for (int step = 0; step < steps_; ++step) block_of_step_[step] = step / steps_in_block;
  }

  bool run(int64_t bag, int64_t end_bag) {
    const auto add = choose_loop();
    const int64_t* const edges = job_.edges;
    const int64_t batch = lesser<int64_t>(kBatchRows, kMaxSlots / groups_);
    first_ = edges[bag], end_ = edges[end_bag];
    for (int64_t i = first_; i < lesser(first_ + kRowsAhead, end_); ++i)
      prefetcher_.prefetch_row(job_.indices[i]);
    fill(totals_, steps_ * kStep, start_);
    for (; first_ < end_; first_ += batch) {
      const int count = lesser(end_ - first_, batch);
      if (!read_batch(count)) return false;
      for (int begin = 0; begin < count;) {
        while (edges[bag + 1] == first_ + begin) finish(bag++);
        const int stop = lesser<int64_t>(edges[bag + 1] - first_, count);
        (this->*add)(begin, stop);
        begin = stop;
      }
    }
    while (bag < end_bag) finish(bag++);
    return true;
  }

 private:
  static constexpr int kBatchRows = 32, kRowsAhead = 48;
  // A *step* is this many columns of one block. The last may reach beyond the row's end.
  static constexpr int kStep = 16;
  using Loop = void (Pooler::*)(int, int);

  // Copies the batch's values of one parameter side by side, so that they convert as vectors.
  static void gather(Parameter& parameter, int64_t groups, const int64_t* bands, int count,
                     uint8_t* to) {
    const auto* const from = static_cast<const uint8_t*>(parameter.array.data);
    if (!from) return;
    const auto copy = [&](int64_t bytes) TORCHQ_INLINE_LAMBDA {
      for (int i = 0; i < count; ++i) memcpy(to + i * bytes, from + bands[i] * bytes, bytes);
    };
    // A copy of a known size is one move.
    const int64_t bytes = groups * element_size(parameter.array.dtype);
    bytes == 2    ? copy(2)
    : bytes == 4  ? copy(4)
    : bytes == 8  ? copy(8)
    : bytes == 16 ? copy(16)
                  : copy(bytes);
    parameter.array.data = to;
  }

  // Leaves each block of the batch with a scale and an offset that stand for all its parameters.
  bool read_batch(int count) {
    const int64_t* const indices = job_.indices + first_;
    const uint64_t available = table_.rows;
    for (int i = 0; i < count; ++i) {
      if (static_cast<uint64_t>(rows_[i] = indices[i]) >= available) return false;
    }
    const int64_t* bands = rows_;
    if (table_.block_rows > 1) {
      for (int i = 0; i < count; ++i) bands_[i] = floor_div(rows_[i], table_.block_rows);
      bands = bands_;
    }
    Parameters parameters = table_.parameters;
    const bool has_zero_points = parameters.zero_point.is_given;
    alignas(64) uint8_t gathered[2][kMaxSlots * sizeof(double)];
    gather(parameters.scale, groups_, bands, count, gathered[0]);
    gather(has_zero_points              ? parameters.zero_point
           : parameters.offset.is_given ? parameters.offset
                                        : parameters.tensor_scale,
           groups_, bands, count, gathered[1]);
    const int blocks = count * groups_;
    read_scales(parameters, 0, blocks, scales_);
    if (has_zero_points) {
      read_zero_points(parameters, 0, blocks, offsets_);
      for (int b = 0; b < blocks; ++b) offsets_[b] *= -scales_[b];
    } else {
      read_offsets(parameters, 0, blocks, offsets_);
    }
    for (int i = 0; job_.weights && i < count; ++i) {
      const float weight = job_.weights[first_ + i];
      for (int b = i * groups_; b < (i + 1) * groups_; ++b)
        scales_[b] *= weight, offsets_[b] *= weight;
    }
    return true;
  }

  // Adds some rows of the batch to a strip of the totals, which stays in registers meanwhile.
  template <class Rows, bool shifted, bool takes_max, int steps>
  TORCHQ_NOINLINE void add_strip(int begin, int stop, int first_step) {
    constexpr int kVectors = kStep / kWidth;
    const Rows rows(table_.parameters.qtype);
    const int64_t column = first_step * kStep, first_byte = column * Rows::kBits / 8;
    const bool is_last = first_step + steps == steps_;
    const bool has_middle = first_step <= (steps_ - 1) / 2 && (steps_ - 1) / 2 < first_step + steps;
    F totals[steps * kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < steps * kVectors; ++v) totals[v] = load(totals_ + column + v * kWidth);
    for (int64_t r = begin; r < stop; ++r) {
      // Each strip asks for its own part of a later row, so that the requests never pause.
      const uint64_t later = job_.indices[lesser(first_ + r + kRowsAhead, end_ - 1)];
      prefetcher_.prefetch_codes(later, first_byte);
      if (has_middle) prefetcher_.prefetch_parameters(later);
      if (is_last) prefetcher_.prefetch_end(later);
      const int64_t row = rows_[r];
      if (__builtin_expect(row == job_.padding_row, 0)) {
        members_ -= first_step == 0;
        continue;
      }
      const uint8_t* codes = table_.codes + row * row_bytes_;
      if (__builtin_expect(row >= readable_rows_, 0)) codes = padded_copy(codes);
#pragma GCC unroll 16
      for (int v = 0; v < steps * kVectors; ++v) {
        const int64_t block = r * groups_ + block_of_step_[first_step + v / kVectors];
        F value = rows.levels(codes + first_byte, v * kWidth) * splat(scales_[block]);
        if constexpr (shifted) value += splat(offsets_[block]);
        totals[v] = takes_max ? greater(totals[v], value) : totals[v] + value;
      }
    }
#pragma GCC unroll 16
    for (int v = 0; v < steps * kVectors; ++v) store(totals_ + column + v * kWidth, totals[v]);
  }

  template <class Rows, bool shifted, bool takes_max>
  void add_rows(int begin, int stop) {
    members_ += stop - begin;
    int step = 0;
    for (; step + 4 <= steps_; step += 4) add_strip<Rows, shifted, takes_max, 4>(begin, stop, step);
    if (steps_ & 2) add_strip<Rows, shifted, takes_max, 2>(begin, stop, step);
    if (steps_ & 1) add_strip<Rows, shifted, takes_max, 1>(begin, stop, steps_ - 1);
  }

  // Whole steps would reach beyond the table from its last rows, so those are read from a copy.
  TORCHQ_NOINLINE const uint8_t* padded_copy(const uint8_t* codes) {
    memset(spare_, 0, read_bytes_);
    memcpy(spare_, codes, row_bytes_);
    return spare_;
  }

  template <class Rows, bool shifted>
  Loop loop_for() const {
    return job_.pooling == Pooling::Max ? &Pooler::add_rows<Rows, shifted, true>
                                        : &Pooler::add_rows<Rows, shifted, false>;
  }

  Loop choose_loop() const {
    const QType& qtype = table_.parameters.qtype;
    if (qtype.bits == 4) {
      return !qtype.is_integer() ? loop_for<LevelRows<4>, false>()
             : qtype.is_signed   ? loop_for<IntegerRows<4, true>, true>()
                                 : loop_for<IntegerRows<4, false>, true>();
    }
    return !qtype.is_integer()   ? loop_for<LevelRows<8>, false>()
           : !qtype.is_signed    ? loop_for<IntegerRows<8, false>, true>()
           : table_.is_shifted() ? loop_for<IntegerRows<8, true>, true>()
                                 : loop_for<IntegerRows<8, true>, false>();
  }

  // Writes the totals, and starts them anew. As in torch, a bag with no members gives zeros.
  void finish(int64_t bag) {
    const bool is_empty = members_ == 0;
    const float share = job_.pooling == Pooling::Mean && !is_empty ? 1.0f / members_ : 1;
    const F start = splat(start_);
    const int columns = table_.columns;
    as_values(job_.output, [&](auto* output) TORCHQ_INLINE_LAMBDA {
      for_each_vector(0, columns, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        store(output + bag * columns + i, is_empty ? F{} : load(totals_ + i) * share, lanes);
        store(totals_ + i, start);
      });
    });
    members_ = 0;
  }

  const PoolJob job_;
  const WeightMatrix table_;
  const RowPrefetcher prefetcher_;
  const int64_t groups_, row_bytes_, steps_, read_bytes_, readable_rows_;
  const float start_;
  int64_t first_ = 0, end_ = 0;  // the positions of the batch's first index, and after the last
  int64_t members_ = 0;
  int64_t rows_[kBatchRows], bands_[kBatchRows];
  int64_t block_of_step_[kMostPooledColumns / kStep];
  alignas(64) float totals_[kMostPooledColumns];
  alignas(64) float scales_[kMaxSlots], offsets_[kMaxSlots];
  uint8_t spare_[kMostPooledColumns];
};

bool pool_rows(const PoolJob& job, int64_t first_bag, int64_t end_bag) {
  return Pooler(job).run(first_bag, end_bag);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
