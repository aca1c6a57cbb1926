// quantize, dequantize and fake_quantize: one pass over a tile.
#pragma once

#include "cpu/kernels/grid.h"
#include "cpu/kernels/packed.h"
#include "cpu/kernels/wide.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// x / scale, within the range's steps. Clamping x to the end codes' values first gives the same
// codes as clamping last, and keeps infinities out of the division.
TORCHQ_INLINE F bounded_ratio(F x, const Lanes& lanes) {
  const F bounded = bound(x, lanes.low, lanes.high);
#ifdef TORCHQ_HAS_FMA
  return divide_by_reciprocal(bounded, lanes.scale, lanes.reciprocal, fused_multiply_add);
#else
  return bounded / lanes.scale;
#endif
}

// The result for one vector: integers if Out is an integer type, else floats.
template <Op op, class Out>
TORCHQ_INLINE auto apply(F input, const Lanes& lanes) {
  if constexpr (op == Op::Dequantize) {
    return (input - lanes.zero_point) * lanes.scale;
  } else if constexpr (op == Op::FakeQuantize) {
    return round_half_even(bounded_ratio(input, lanes)) * lanes.scale;
  } else if constexpr (std::is_integral_v<Out>) {
    return I(U(nearest_int(bounded_ratio(input, lanes))) + U(lanes.integer_zero_point));
  } else {
    return round_half_even(bounded_ratio(input, lanes)) + lanes.zero_point;
  }
}

template <Op op, class In, class Out>
struct Row {
  static constexpr int kStep = 4 * kWidth;

  const In* input;
  Out* output;
  int64_t ahead;  // bytes from the input being read to the input that is fetched meanwhile

  template <class LanesAt>
  TORCHQ_INLINE void step(int i, LanesAt lanes_at) const {
    prefetch<kStep * sizeof(In)>(input + i, ahead);
    const auto result = [&](int k) TORCHQ_INLINE_LAMBDA {
      return apply<op, Out>(load(input + i + k * kWidth), lanes_at(k));
    };
    if constexpr (sizeof(Out) == 1) {
      const I bytes = low_bytes(result(0), result(1), result(2), result(3));
      store_raw(reinterpret_cast<int32_t*>(output + i), bytes, Whole{});
    } else {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) put(i + k * kWidth, result(k), Whole{});
    }
  }

  template <class LanesAt>
  TORCHQ_INLINE void run(int i, int end, LanesAt lanes_at) const {
    for (; i + kStep <= end; i += kStep) {
      step(i, [&](int k) TORCHQ_INLINE_LAMBDA { return lanes_at(i + k * kWidth); });
    }
    for_each_vector(i, end, [&](int at, auto count) TORCHQ_INLINE_LAMBDA {
      put(at, apply<op, Out>(load(input + at, count), lanes_at(at)), count);
    });
  }

  // Blocks of one or two vectors, several to a step. Returns how many blocks it did.
  template <int vectors>
  TORCHQ_INLINE int short_blocks(const Grid& grid, int columns) const {
    int block = 0;
    for (int i = 0; i + kStep <= columns; i += kStep, block += 4 / vectors) {
      step(i, [&](int k) TORCHQ_INLINE_LAMBDA { return grid.of_block(block + k / vectors); });
    }
    return block;
  }

  template <class V, class Count>
  TORCHQ_INLINE void put(int i, V result, Count count) const {
    if constexpr (std::is_integral_v<Out>) {
      store_raw(output + i, result, count);
    } else {
      store(output + i, result, count);
    }
  }
};

template <Op op, class In, class Out>
__attribute__((noinline)) void map_row(const Row<op, In, Out> row, const Grid& grid,
                                       const Strip& strip, int columns) {
  if (strip.spread) {
    return row.run(0, columns, [&](int i) TORCHQ_INLINE_LAMBDA { return grid.of_columns(i); });
  }
  const int size = lesser<int64_t>(strip.block, columns);
  int block = 0;
  if (size == 2 * kWidth) {
    block = row.template short_blocks<2>(grid, columns);
  } else if (size == kWidestVector && kWidth == kWidestVector) {
    block = row.template short_blocks<1>(grid, columns);
  }
  for (int i = block * size; i < columns; i += size, ++block) {
    const Lanes lanes = grid.of_block(block);
    row.run(i, lesser(i + size, columns), [&](int) TORCHQ_INLINE_LAMBDA { return lanes; });
  }
}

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
                strip, tile.columns);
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
