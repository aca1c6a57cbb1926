// quantize, dequantize and fake_quantize: one pass over a tile.
#pragma once

#include "cpu/kernels/packed.h"
#include "cpu/kernels/row.h"
#include "cpu/kernels/wide.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Maps tiles, keeping their strip's parameters from one to the next.
class Mapper {
 public:
  explicit Mapper(const MapJob& job) : job_(job) {
    const bool decodes = job.op == Op::Dequantize;
    wide_ = job.parameters.float64 || !fits_float32(job.input.dtype) ||
            !fits_float32(job.output.dtype) || (!decodes && job.parameters.qtype.bits > 16);
    use_ = decodes ? Grid::Use::Decode : Grid::Use::Encode;
  }

  // `lead` is how many elements ahead to fetch the input.
  void run(Task& task, int64_t lead) {
    if (!wide_) grid_.prepare(job_.parameters, task.strip, use_);
    for (Tile tile; task.next(tile);) {
      if (job_.packing.columns == 0) {
        map(task.strip, tile, rows_of(job_.input, tile), rows_of(job_.output, tile), lead);
      } else {
        map_packed(task.strip, tile, lead);
      }
    }
  }

 private:
  void map_packed(const Strip& strip, const Tile& tile, int64_t lead) {
    alignas(64) uint8_t codes[kTileElements];
    const QType& qtype = job_.parameters.qtype;
    const Rows staged{{codes, qtype.storage()}, tile.columns};
    const bool unbroken = tile.row_stride == tile.columns;
    const int runs = unbroken ? 1 : tile.rows,
              count = unbroken ? tile.rows * tile.columns : tile.columns;
    if (job_.op == Op::Quantize) {
      map(strip, tile, rows_of(job_.input, tile), staged, lead);
      for (int r = 0; r < runs; ++r) {
        pack_run(qtype, job_.packing, codes + r * count, tile.offset + r * tile.row_stride, count,
                 static_cast<uint8_t*>(job_.output.data));
      }
    } else {
      for (int r = 0; r < runs; ++r) {
        unpack_run(qtype, job_.packing, static_cast<const uint8_t*>(job_.input.data),
                   tile.offset + r * tile.row_stride, count, codes + r * count);
      }
      map(strip, tile, staged, rows_of(job_.output, tile), 0);
    }
  }

  void map(const Strip& strip, const Tile& tile, Rows input, Rows output, int64_t lead) const {
    if (wide_ || !grid_.ordinary()) {
      const auto wide = job_.parameters.float64 ? map_wide<double> : map_wide<float>;
      return wide(job_.op, job_.parameters, strip, tile, input, output);
    }
    // Where a strip is narrower than its rows, what comes next is in the row below.
    const bool jumps = tile.rows > 1 && input.stride > tile.columns;
    const int64_t ahead = (jumps ? input.stride : lead) * element_size(input.first.dtype);
    const auto rows = [&](auto op, const auto* from, auto* to) {
      using In = std::decay_t<decltype(*from)>;
      using Out = std::decay_t<decltype(*to)>;
      for (int r = 0; r < tile.rows; ++r) {
        map_row(Row<op(), In, Out>{from + r * input.stride, to + r * output.stride, ahead}, grid_,
                strip, tile.columns, job_.parameters.qtype);
      }
    };
    if (job_.op == Op::Dequantize) {
      as_codes(input.first, [&](auto* from) {
        as_values(output.first, [&](auto* to) { rows(Constant<Op::Dequantize>{}, from, to); });
      });
      return;
    }
    as_values(input.first, [&](auto* from) {
      void* to = output.first.data;
      constexpr Constant<Op::Quantize> quantize;
      if (job_.op == Op::FakeQuantize) {
        rows(Constant<Op::FakeQuantize>{}, from, static_cast<decltype(from)>(to));
      } else if (is_floating(output.first.dtype)) {
        as_values(output.first, [&](auto* values) { rows(quantize, from, values); });
      } else if (element_size(output.first.dtype) == 1) {
        rows(quantize, from, static_cast<uint8_t*>(to));
      } else {
        rows(quantize, from, static_cast<uint16_t*>(to));
      }
    });
  }

  template <Op op>
  using Constant = std::integral_constant<Op, op>;

  const MapJob& job_;
  bool wide_;
  Grid::Use use_;
  Grid grid_;
};

void map(const MapJob& job, int64_t first, int64_t end) {
  Mapper mapper(job);
  for (int64_t index = first; index < end; ++index) {
    Task task(job.tiling, index);
    mapper.run(task, kPrefetchBytes / element_size(job.input.dtype));
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
