// Dequantizes chosen rows of a matrix whose codes have 8 bits or fewer.
#pragma once

#include "kernels/cpu/elementwise/packing.h"
#include "kernels/cpu/elementwise/parameters.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Chosen rows are far apart, so no hardware prefetcher finds the next. A row's codes and each of
// its parameters lie in separate arrays.
class RowPrefetcher {
 public:
  explicit RowPrefetcher(const WeightMatrix& table)
      : codes_{table.codes, static_cast<uint64_t>(table.row_bytes())},
        scales_(rows_in(table, table.parameters.scale)),
        shifts_(rows_in(table, table.parameters.offset.is_given ? table.parameters.offset
                                                                : table.parameters.zero_point)),
        last_byte_(lesser(table.row_bytes(), kPrefetchBytes) - 1) {}

  // The row need not exist. Its codes may start anywhere in a line, and so end in one more.
  TORCHQ_INLINE void prefetch_row(uint64_t row) const {
    for (int64_t byte = 0; byte < last_byte_; byte += 64) prefetch_codes(row, byte);
    prefetch_end(row);
    prefetch_parameters(row);
  }

  TORCHQ_INLINE void prefetch_codes(uint64_t row, int64_t byte) const {
    prefetch<64>(codes_.data, row * codes_.bytes + byte);
  }

  TORCHQ_INLINE void prefetch_end(uint64_t row) const { prefetch_codes(row, last_byte_); }

  TORCHQ_INLINE void prefetch_parameters(uint64_t row) const {
    prefetch<64>(scales_.data, row * scales_.bytes);
    prefetch<64>(shifts_.data, row * shifts_.bytes);
  }

 private:
  struct ByteRows {
    const void* data;
    uint64_t bytes;
  };

  // A parameter that rows share stays in cache. Prefetching one place in its stead saves a branch.
  static ByteRows rows_in(const WeightMatrix& table, const Parameter& parameter) {
    if (!parameter.array.data || table.block_rows > 1) return {table.codes, 0};
    const uint64_t bytes = table.groups() * element_size(parameter.array.dtype);
    return {parameter.array.data, bytes};
  }

  const ByteRows codes_, scales_, shifts_;
  const int64_t last_byte_;
};

class RowDecoder {
 public:
  explicit RowDecoder(const WeightMatrix& table)
      : table_(table),
        qtype_(table.parameters.qtype),
        groups_(table.groups()),
        row_bytes_(table.row_bytes()),
        shifted_(table.is_shifted() || table.parameters.offset.is_given) {}

  template <class Out>
  void decode(int64_t row, Out* output) {
    for (int64_t first = 0; first < table_.columns; first += kMaxSlots) {
      const int count = lesser<int64_t>(table_.columns - first, kMaxSlots);
      const uint8_t* codes = table_.codes + row * row_bytes_;
      if (qtype_.bits < 8) {
        unpack_run(qtype_, {table_.columns, table_.columns}, codes, first, count, unpacked_);
      }
      codes = qtype_.bits < 8 ? unpacked_ : codes + first;
      const int64_t group = floor_div(first, table_.block_columns);
      read_groups(first_group(row) + group, ceil_div(first + count, table_.block_columns) - group);
      decode_slice(codes, (group + 1) * table_.block_columns - first, count, output + first);
    }
  }

 private:
  TORCHQ_INLINE int64_t first_group(int64_t row) const {
    return floor_div(row, table_.block_rows) * groups_;
  }

  void read_groups(int64_t first, int count) {
    read_scales(table_.parameters, first, count, scales_);
    if (!shifted_) return;
    read_zero_points(table_.parameters, first, count, zero_points_);
    read_offsets(table_.parameters, first, count, offsets_);
  }

  template <class Out>
  TORCHQ_INLINE void decode_slice(const uint8_t* codes, int64_t first_end, int count,
                                  Out* output) const {
    const auto run = [&](auto value) TORCHQ_INLINE_LAMBDA {
      int64_t end = first_end;
      for (int begin = 0, g = 0; begin < count; ++g, end += table_.block_columns) {
        const int stop = lesser<int64_t>(end, count);
        const auto of_group = value(g);
        for_each_vector(begin, stop, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
          store(output + i, of_group(i, lanes), lanes);
        });
        begin = stop;
      }
    };
    const auto unshifted = [&](auto level) TORCHQ_INLINE_LAMBDA {
      run([&](int g) TORCHQ_INLINE_LAMBDA {
        return [&, scale = scales_[g]](int i, auto lanes)
                   TORCHQ_INLINE_LAMBDA { return level(i, lanes) * scale; };
      });
    };
    const auto integers = [&](const auto* steps) TORCHQ_INLINE_LAMBDA {
      const auto level = [&](int i, auto lanes)
                             TORCHQ_INLINE_LAMBDA { return load(steps + i, lanes); };
      if (!shifted_) return unshifted(level);
      run([&](int g) TORCHQ_INLINE_LAMBDA {
        return [&, scale = scales_[g], zero_point = zero_points_[g], offset = offsets_[g]](
                   int i, auto lanes)
                   TORCHQ_INLINE_LAMBDA { return (level(i, lanes) - zero_point) * scale + offset; };
      });
    };
    if (qtype_.is_signed) return integers(reinterpret_cast<const int8_t*>(codes));
    if (qtype_.is_integer()) return integers(codes);
    const AnyLevels<Memory> levels(qtype_);
    unshifted([&](int i, auto lanes)
                  TORCHQ_INLINE_LAMBDA { return levels.value<F>(load_raw(codes + i, lanes)); });
  }

  const WeightMatrix& table_;
  const QType& qtype_;
  const int64_t groups_, row_bytes_;
  const bool shifted_;
  float scales_[kMaxSlots], zero_points_[kMaxSlots], offsets_[kMaxSlots];
  uint8_t unpacked_[kMaxSlots];
};

void look_up_rows(const LookUpJob& job, int64_t first, int64_t end) {
  constexpr int kRowsAhead = 3;
  const RowPrefetcher prefetcher(job.table);
  RowDecoder decoder(job.table);
  as_values(job.output, [&](auto* output) {
    for (int64_t i = first; i < end; ++i) {
      if (i + kRowsAhead < end) prefetcher.prefetch_row(job.rows[i + kRowsAhead]);
      decoder.decode(job.rows[i], output + i * job.table.columns);
    }
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
