// quantize, dequantize, fake_quantize and requantize: one pass over a tile.
#pragma once

#include "kernels/cpu/elementwise/float64.h"
#include "kernels/cpu/elementwise/level_rows.h"
#include "kernels/cpu/elementwise/packing.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Maps tiles, keeping their strip's parameters from one to the next.
class Mapper {
 public:
  explicit Mapper(const MapJob& job)
      : job_(job),
        wide_(job.parameters.float64 || job.input.dtype == Dtype::F64 ||
              job.input.dtype == Dtype::I64 || !fits_float32(job.output.dtype) ||
              (job.op != Op::Dequantize && job.parameters.qtype.bits > 16)),
        grid_(job.parameters, job.requantizes() ? &job.source : nullptr, job.input.dtype,
              job.op == Op::Dequantize ? Grid::Use::Decode : Grid::Use::Encode) {}

  // `lead` is how many elements ahead to fetch the input.
  void run(Task& task, int64_t lead) {
    if (!wide_) grid_.prepare(task.strip);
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

  void map_slowly(const Strip& strip, const Tile& tile, Rows input, Rows output) const {
    const auto wide = job_.parameters.float64 ? map_wide<double> : map_wide<float>;
    float values[kTileElements];
    if (job_.requantizes()) {
      const Rows decoded{{values, Dtype::F32}, tile.columns};
      wide(Op::Dequantize, job_.source, nullptr, strip, tile, input, decoded);
      input = decoded;
    }
    wide(job_.op, job_.parameters, job_.seed, strip, tile, input, output);
  }

  void map(const Strip& strip, const Tile& tile, Rows input, Rows output, int64_t lead) const {
    if (wide_ || !grid_.ordinary()) return map_slowly(strip, tile, input, output);
    // Where a strip is narrower than its rows, what comes next is in the row below.
    const bool jumps = tile.rows > 1 && input.stride > tile.columns;
    const int64_t ahead = (jumps ? input.stride : lead) * element_size(input.first.dtype);
    if (LevelRun::applies(job_)) {
      for (int r = 0; r < tile.rows; ++r) {
        const LevelRun run{job_,  grid_,       strip, tile.offset + r * tile.row_stride,
                           ahead, tile.columns};
        run.map(input[r], output[r]);
      }
      return;
    }
    const auto rows = [&](auto op, auto shifted, const auto* from, auto* to) {
      using Out = std::decay_t<decltype(*to)>;
      using Typed = Row<IntegerFormula<op(), shifted(), std::decay_t<decltype(*from)>, Out>, Out>;
      for (int r = 0; r < tile.rows; ++r) {
        map_row(Typed{{from + r * input.stride}, to + r * output.stride, ahead}, grid_, strip,
                tile.columns, job_.parameters.qtype);
      }
    };
    const auto common_rows = [&](auto op, const auto* from, auto* to) {
      if (job_.parameters.offset.is_given) return rows(op, std::true_type{}, from, to);
      rows(op, std::false_type{}, from, to);
    };
    constexpr std::true_type shifted;
    constexpr Constant<Op::Quantize> quantize;
    void* const to = output.first.data;
    const bool to_bytes = element_size(output.first.dtype) == 1;

    if (job_.op == Op::Dequantize) {
      const auto decode = [&](auto* from) {
        as_values(output.first,
                  [&](auto* values) { rows(Constant<Op::Dequantize>{}, shifted, from, values); });
      };
      as_codes(input.first, decode);
    } else if (job_.requantizes()) {
      const bool centred = !job_.source.zero_point.may_be_nonzero();
      if (centred && to_bytes && input.first.dtype == Dtype::I32) {
        return rows(quantize, std::false_type{}, static_cast<const int32_t*>(input.first.data),
                    static_cast<uint8_t*>(to));
      }
      as_integers(input.first, [&](auto* from) {
        if (to_bytes) return rows(quantize, shifted, from, static_cast<uint8_t*>(to));
        rows(quantize, shifted, from, static_cast<uint16_t*>(to));
      });
    } else {
      as_values(input.first, [&](auto* from) {
        if (job_.op == Op::FakeQuantize) {
          common_rows(Constant<Op::FakeQuantize>{}, from, static_cast<decltype(from)>(to));
        } else if (is_floating(output.first.dtype)) {
          as_values(output.first, [&](auto* values) { rows(quantize, shifted, from, values); });
        } else if (to_bytes) {
          common_rows(quantize, from, static_cast<uint8_t*>(to));
        } else {
          rows(quantize, shifted, from, static_cast<uint16_t*>(to));
        }
      });
    }
  }

  template <Op op>
  using Constant = std::integral_constant<Op, op>;

  const MapJob& job_;
  const bool wide_;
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
