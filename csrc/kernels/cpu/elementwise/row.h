// The vector loops of quantize, dequantize and fake_quantize. A *step* is four vectors.
#pragma once

#include "kernels/cpu/elementwise/grid.h"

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

// `shifted` is false to spare the commonest loops an offset that changes nothing.
template <Op op, bool shifted, class In, class Out>
struct IntegerFormula {
  static constexpr bool kNarrows = sizeof(Out) == 1;
  static constexpr bool kIsCommon =
      op == Op::Dequantize ? sizeof(In) == 1 && kIsCommonFloat<Out>
                           : kIsCommonFloat<In> && (kNarrows || op == Op::FakeQuantize);

  const In* input;

  // What gets divided by the scale.
  template <class Count>
  TORCHQ_INLINE F dividend(int i, Count count, const Lanes& lanes) const {
    const F x = shifted ? load(input + i, count) - lanes.offset : load(input + i, count);
    return std::is_integral_v<In> ? x * lanes.source_scale : x;
  }

  template <class Count>
  TORCHQ_INLINE auto result(int i, Count count, const Lanes& lanes) const {
    if constexpr (op == Op::Dequantize) {
      return (load(input + i, count) - lanes.zero_point) * lanes.scale + lanes.offset;
    } else {
      const F ratio = bounded_ratio(dividend(i, count, lanes), lanes);
      if constexpr (op == Op::FakeQuantize) {
        const F value = round_half_even(ratio) * lanes.scale;
        return shifted ? value + lanes.offset : value;
      } else if constexpr (std::is_integral_v<Out>) {
        return I(U(nearest_int(ratio)) + U(lanes.integer_zero_point));
      } else {
        return round_half_even(ratio) + lanes.zero_point;
      }
    }
  }
};

// A Formula has the `input`, and its `result` is integers if Out is an integer type, else floats.
template <class Formula, class Out>
struct Row : Formula {
  Out* output;
  int64_t ahead;  // bytes from the input being read to the input that is fetched meanwhile

  template <class LanesAt>
  TORCHQ_INLINE void step(int i, LanesAt lanes_at) const {
    const auto vector = [&](int k) TORCHQ_INLINE_LAMBDA {
      return this->result(i + k * kWidth, Whole{}, lanes_at(k));
    };
    if constexpr (sizeof(Out) == 1) {
      const I bytes = low_bytes(vector(0), vector(1), vector(2), vector(3));
      store_raw(reinterpret_cast<int32_t*>(output + i), bytes, Whole{});
    } else {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) put(i + k * kWidth, vector(k), Whole{});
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
// Clamps steps by narrowing them, so that x needs no bounds. That is wrong for NaN and for huge
// values, which all narrow to the lowest word: the caller then does its run again.
class ByteNarrower {
 public:
  TORCHQ_INLINE ByteNarrower(int qmin, int qmax) : qmin_(qmin), levels_(qmax - qmin) {}

  // Both functions give the k-th of four vectors.
  template <class Steps, class ZeroPoints>
  TORCHQ_INLINE void store(uint8_t* to, Steps steps, ZeroPoints zero_points) {
    const Words front = saturated_words(steps(0), steps(1)),
                back = saturated_words(steps(2), steps(3));
    lowest_ = lesser(lowest_, lesser(front, back));
    const Bytes above_qmin = saturated_bytes(
        add_saturated(front, saturated_words(zero_points(0), zero_points(1)) - qmin_),
        add_saturated(back, saturated_words(zero_points(2), zero_points(3)) - qmin_));
    const Bytes codes = lesser(above_qmin, Bytes{} + levels_) + static_cast<uint8_t>(qmin_);
    store_raw(reinterpret_cast<int32_t*>(to), I(codes), Whole{});
  }

  TORCHQ_INLINE bool failed() const { return any(lowest_ == INT16_MIN); }

 private:
  int16_t qmin_;
  uint8_t levels_;
  Words lowest_{};
};

template <class Careful>
struct HopefulRow : Careful {
  ByteNarrower narrower;

  template <class LanesAt>
  TORCHQ_INLINE void step(int i, LanesAt lanes_at) {
    const auto steps = [&](int k) TORCHQ_INLINE_LAMBDA {
      const Lanes& lanes = lanes_at(k);
      return nearest_int(divide_for_bytes(this->dividend(i + k * kWidth, Whole{}, lanes),
                                          lanes.reciprocal, lanes.residual, fused_multiply_add));
    };
    narrower.store(this->output + i, steps,
                   [&](int k) TORCHQ_INLINE_LAMBDA { return lanes_at(k).integer_zero_point; });
  }
};
#endif

template <class AnyRow>
TORCHQ_INLINE void walk(AnyRow& row, const Grid& grid, const Strip& strip, int columns) {
  constexpr int kStep = 4 * kWidth;
  const auto step = [&](int i, auto lanes_at) TORCHQ_INLINE_LAMBDA {
    prefetch<kStep * sizeof(*row.input)>(row.input + i, row.ahead);
    row.step(i, lanes_at);
  };
  const auto run = [&](int i, int end, auto lanes_at) TORCHQ_INLINE_LAMBDA {
    for (; i + kStep <= end; i += kStep) {
      step(i,
           [&](int k) TORCHQ_INLINE_LAMBDA -> decltype(auto) { return lanes_at(i + k * kWidth); });
    }
    for_each_vector(i, end, [&](int at, auto count) TORCHQ_INLINE_LAMBDA {
      row.put(at, row.result(at, count, lanes_at(at)), count);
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
  } else if (size == 2 * kWidth && size % kWidestVector == 0) {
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

// The same results a vector at a time, from a fifth of the code.
template <class AnyRow>
TORCHQ_INLINE void walk_by_vectors(const AnyRow& row, const Grid& grid, const Strip& strip,
                                   int columns) {
  if (strip.spread) {
    return for_each_vector(0, columns, [&](int i, auto count) TORCHQ_INLINE_LAMBDA {
      row.put(i, row.result(i, count, grid.of_columns(i)), count);
    });
  }
  const int size = lesser<int64_t>(strip.block, columns);
  for (int first = 0, block = 0; first < columns; first += size, ++block) {
    Lanes lanes = grid.of_block(block);
    for_each_vector(first, lesser(first + size, columns),
                    [&](int i, auto count)
                        TORCHQ_INLINE_LAMBDA { row.put(i, row.result(i, count, lanes), count); });
  }
}

template <class AnyRow>
TORCHQ_NOINLINE void map_row(const AnyRow given, const Grid& grid, const Strip& strip, int columns,
                             [[maybe_unused]] const QType& qtype) {
  // clang assumes that a store may change a large argument, and would read it again after each.
  AnyRow row = given;
#ifdef TORCHQ_X86
  if constexpr (AnyRow::kNarrows) {
    HopefulRow<AnyRow> hopeful{row, ByteNarrower(qtype.qmin(), qtype.qmax())};
    walk(hopeful, grid, strip, columns);
    if (!hopeful.narrower.failed()) return;
  }
#endif
  if constexpr (kUnrollsRareCases || AnyRow::kIsCommon) {
    walk(row, grid, strip, columns);
  } else {
    walk_by_vectors(row, grid, strip, columns);
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
