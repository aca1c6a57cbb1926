// The vector loops of quantize, dequantize and fake_quantize. A *step* is four vectors.
#pragma once

#include "cpu/kernels/grid.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// x / scale, within the range's steps. Clamping x to the end codes' values first gives the same
// codes as clamping last, and keeps infinities out of the division.
TORCHQ_INLINE F bounded_ratio(F x, const Lanes& lanes) {
  const F bounded = bound(x, lanes.low, lanes.high);
#ifdef TORCHQ_X86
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
  const In* input;
  Out* output;
  int64_t ahead;  // bytes from the input being read to the input that is fetched meanwhile

  template <class LanesAt>
  TORCHQ_INLINE void step(int i, LanesAt lanes_at) const {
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

  template <class V, class Count>
  TORCHQ_INLINE void put(int i, V result, Count count) const {
    if constexpr (std::is_integral_v<Out>) {
      store_raw(output + i, result, count);
    } else {
      store(output + i, result, count);
    }
  }
};

#ifdef TORCHQ_X86
// Quantizes to bytes without bounding x: narrowing saturates instead. That is wrong for NaN and for
// huge values, which all narrow to the lowest word, so a row that has one is done again.
template <class In>
struct HopefulRow : Row<Op::Quantize, In, uint8_t> {
  int16_t qmin;
  uint8_t levels;
  Words lowest{};

  template <class LanesAt>
  TORCHQ_INLINE void step(int i, LanesAt lanes_at) {
    const auto rounded = [&](int k) TORCHQ_INLINE_LAMBDA {
      const Lanes& lanes = lanes_at(k);
      return nearest_int(divide_for_bytes(load(this->input + i + k * kWidth), lanes.reciprocal,
                                          lanes.residual, fused_multiply_add));
    };
    const auto above_qmin = [&](Words steps, int k) TORCHQ_INLINE_LAMBDA {
      const Words zero_points =
          saturated_words(lanes_at(k).integer_zero_point, lanes_at(k + 1).integer_zero_point);
      return add_saturated(steps, zero_points - qmin);
    };
    const Words front = saturated_words(rounded(0), rounded(1));
    const Words back = saturated_words(rounded(2), rounded(3));
    lowest = lesser(lowest, lesser(front, back));
    const Bytes bytes = saturated_bytes(above_qmin(front, 0), above_qmin(back, 2));
    const Bytes codes = lesser(bytes, Bytes{} + levels) + static_cast<uint8_t>(qmin);
    store_raw(reinterpret_cast<int32_t*>(this->output + i), I(codes), Whole{});
  }
};
#endif

template <Op op, class In, class Out, class AnyRow>
TORCHQ_INLINE void walk(AnyRow& row, const Grid& grid, const Strip& strip, int columns) {
  constexpr int kStep = 4 * kWidth;
  const auto step = [&](int i, auto lanes_at) TORCHQ_INLINE_LAMBDA {
    prefetch<kStep * sizeof(In)>(row.input + i, row.ahead);
    row.step(i, lanes_at);
  };
  const auto run = [&](int i, int end, auto lanes_at) TORCHQ_INLINE_LAMBDA {
    for (; i + kStep <= end; i += kStep) {
      step(i,
           [&](int k) TORCHQ_INLINE_LAMBDA -> decltype(auto) { return lanes_at(i + k * kWidth); });
    }
    for_each_vector(i, end, [&](int at, auto count) TORCHQ_INLINE_LAMBDA {
      row.put(at, apply<op, Out>(load(row.input + at, count), lanes_at(at)), count);
    });
  };
  if (strip.spread) {
    return run(0, columns, [&](int i) TORCHQ_INLINE_LAMBDA { return grid.of_columns(i); });
  }
  int block = 0;
  const auto short_blocks = [&](int vectors) TORCHQ_INLINE_LAMBDA {
    for (int i = 0; i + kStep <= columns; i += kStep, block += 4 / vectors) {
      step(i, [&](int k) TORCHQ_INLINE_LAMBDA { return grid.of_block(block + k / vectors); });
    }
  };
  const int size = lesser<int64_t>(strip.block, columns);
  if (size == kStep) {
    short_blocks(4);
  } else if (size == 2 * kWidth) {
    short_blocks(2);
  } else if (size == kWidestVector && kWidth == kWidestVector) {
    short_blocks(1);
  }
  for (int i = block * size; i < columns; i += size, ++block) {
    // By reference and not const: otherwise GCC keeps a struct this large in memory.
    Lanes lanes = grid.of_block(block);
    run(i, lesser(i + size, columns),
        [&](int) TORCHQ_INLINE_LAMBDA -> const Lanes& { return lanes; });
  }
}

template <Op op, class In, class Out>
__attribute__((noinline)) void map_row(const Row<op, In, Out> row, const Grid& grid,
                                       const Strip& strip, int columns,
                                       [[maybe_unused]] const QType& qtype) {
#ifdef TORCHQ_X86
  if constexpr (sizeof(Out) == 1) {
    HopefulRow<In> hopeful{row, static_cast<int16_t>(qtype.qmin()),
                           static_cast<uint8_t>(qtype.qmax() - qtype.qmin())};
    walk<op, In, Out>(hopeful, grid, strip, columns);
    if (!any(hopeful.lowest == INT16_MIN)) return;
  }
#endif
  walk<op, In, Out>(row, grid, strip, columns);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
