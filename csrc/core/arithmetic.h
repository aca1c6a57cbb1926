// The quantization formulas. They give the same bits everywhere, provided that the compiler neither
// reorders them nor fuses a multiplication with an addition.
//
// A value's *steps* are its code less the zero point. V is float, double or a vector of floats.
// Floats hold the steps of up to 16 bits exactly; int32 needs doubles.
#pragma once

#include <type_traits>

#include "core/qtype.h"

namespace torchq {

enum class Op : uint8_t { Quantize, Dequantize, FakeQuantize };

// Adding this changes no value, not even the sign of a zero.
constexpr float kNoOffset = -0.0f;

// Exact below 2^22 (2^51 for double), and never -0. Larger values stay beyond every range.
template <class V>
TORCHQ_INLINE V round_half_even(V value) {
  if constexpr (std::is_same_v<V, double>) {
    return (value + 0x1.8p52) - 0x1.8p52;
  } else {
    return (value + 0x1.8p23f) - 0x1.8p23f;
  }
}

// NaN passes through.
template <class V>
TORCHQ_INLINE V clamp(V value, V low, V high) {
  return lesser(greater(value, low), high);
}

// `ratio` is x / scale; `low` and `high` are qmin and qmax less the zero point.
template <class V>
TORCHQ_INLINE V steps_of(V ratio, V low, V high) {
  return clamp(round_half_even(ratio), low, high);
}

template <class V>
TORCHQ_INLINE V random_steps_of(V ratio, V low, V high, V noise) {
  const V bounded = clamp(ratio, low, high);
  return either_neighbour(bounded, round_half_even(bounded), V{} + 1, noise);
}

// An integer type's grid, with the part of AnyLevels that gradients use.
template <class V>
struct Steps {
  V low, high;

  TORCHQ_INLINE V level(V ratio) const { return steps_of(ratio, low, high); }
  TORCHQ_INLINE auto inside(V ratio) const { return level(ratio) == round_half_even(ratio); }
};

template <bool integer, class V, class Levels>
TORCHQ_INLINE auto grid_of(const Levels& levels, V low, V high) {
  if constexpr (integer) {
    return Steps<V>{low, high};
  } else {
    return levels;
  }
}

template <class V>
struct Gradients {
  V input, scale, shift;  // the shift is the zero point or the offset
};

// One element's share of each straight-through gradient. `operand` is (x - offset) / scale, or for
// dequantize the steps. With `for_offset`, the last share is the offset's and not the zero point's.
template <Op op, class V, class Grid>
TORCHQ_INLINE Gradients<V> straight_through(V grad, V operand, V scale, const Grid& grid,
                                            bool for_offset) {
  if constexpr (op == Op::Dequantize) {
    return {grad * scale, grad * operand, for_offset ? grad : -(grad * scale)};
  } else {
    const V steps = grid.level(operand);
    const auto inside = grid.inside(operand);
    if constexpr (op == Op::Quantize) {
      const V input = grad / scale, shift = for_offset ? -input : grad;
      return {inside ? input : V{}, inside ? -(input * operand) : V{}, inside ? shift : V{}};
    } else {
      const V shift = for_offset ? grad : -(grad * scale);
      return {inside ? grad : V{}, grad * (inside ? steps - operand : steps), inside ? V{} : shift};
    }
  }
}

}  // namespace torchq
