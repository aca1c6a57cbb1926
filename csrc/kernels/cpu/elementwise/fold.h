// Reductions accumulate in an array of lanes, which is folded to one value a block at the end.
//
//   spread strip   one lane a column      | 0 0 0 1 1 1 2 | 0 0 0 1 1 1 2 |  (block 3, 2 repeats)
//   other strips   `width` lanes a block  | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 |
//
// Every lane starts at zero, which is neutral for all of them. The order of folding does not depend
// on the instruction set.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kLaneCapacity = kMaxBlocks * kWidestVector + 2 * kWidestVector;

template <class T>
struct Accumulator {
  alignas(64) T lanes[kLaneCapacity];

  TORCHQ_INLINE void clear(const Strip& strip, int width) {
    const int used = strip.spread ? greater<int>(strip.slots(), strip.blocks * strip.block)
                                  : strip.blocks * width;
    memset(lanes, 0, (used + 2 * kWidestVector) * sizeof(T));
  }

  // `combine` takes two scalars or two vectors of type V.
  template <class V, class Combine>
  TORCHQ_INLINE void add(int lane, V value, Combine combine) {
    store_raw(lanes + lane, I(combine(V(load_raw(lanes + lane, Whole{})), value)), Whole{});
  }

  // Leaves block b's result in lanes[b].
  template <class V, class Combine>
  TORCHQ_INLINE void fold(const Strip& strip, int width, Combine combine) {
    if (strip.spread) {
      width = strip.block;
      for (int r = 1; r < strip.repeats; ++r) {
        for (int c = 0; c < strip.columns; ++c)
          lanes[c] = combine(lanes[c], lanes[r * strip.columns + c]);
      }
      fill(lanes + strip.columns, static_cast<int>(strip.blocks * width - strip.columns), T{});
    }
    for (; width % 2 == 0; width /= 2) {
      for (int i = 0; 2 * i < strip.blocks * width; i += kWidth) {
        const I a = load_raw(lanes + 2 * i, Whole{}), b = load_raw(lanes + 2 * i + kWidth, Whole{});
        store_raw(lanes + i, I(combine(V(evens(a, b)), V(odds(a, b)))), Whole{});
      }
    }
    if (width == 1) return;
    for (int b = 0; b < strip.blocks; ++b) {
      T result = lanes[b * width];
      for (int i = 1; i < width; ++i) result = combine(result, lanes[b * width + i]);
      lanes[b] = result;
    }
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
