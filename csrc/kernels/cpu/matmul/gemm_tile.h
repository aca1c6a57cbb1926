// The inner loops for many input rows: a few rows of input times a decoded tile of weights.
//
// A tile has an output in each lane, so an input's lane is broadcast and no sum crosses lanes:
//
//                     kTileVectors
//   input row 0   x   |  line 0  |        a line is one field of each output's codes
//   input row 1       |  line 1  |
//        :            |    :     |        down to the end of a *chunk* of columns
//
// Integer sums become floating after each *segment*, in which no scale changes.
//
// Without kFullBytes, a lane's sum is two 16-bit halves, which codes of 5 or 6 bits could overflow.
// Such sums are *centred*: each half starts at -centre * Σx and wraps around, to end as
// Σ (code - centre) * x. That always fits for a run of 5-bit codes, or a short run of 6-bit ones.
#pragma once

#include "kernels/cpu/matmul/operands.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kTileOutputs = kTileVectors * kWidth, kLongestChunk = 512;

// Longer chunks save calls, but other tiles would outgrow the first cache or gain nothing.
template <class Element>
constexpr int kChunkOf = sizeof(Element) == 2 ? kLongestChunk : 256;

// Sums in 16-bit halves have room for only one run. Short runs are used only where a segment can't
// be longer.
template <class Field, int run>
constexpr bool kSegmentIsOneRun = run == kShortRun || (std::is_same_v<Field, Bytes> && !kFullBytes);

template <class Element, int run, bool centred>
struct IntegerChunk {
  static constexpr int kCodesInRun = run, kRuns = kChunkOf<Element> / run;
  static constexpr bool kCentred = false;

  Element elements[kChunkOf<Element>];
  // Of each segment. A plain tile needs the sum only to undo its codes' bias, as it starts.
  float scales[kRuns];
  union {
    float sums[kRuns];
    int32_t starts[kRuns];
  };
};

template <class Element, int run>
struct IntegerChunk<Element, run, true> : IntegerChunk<Element, run, false> {
  static constexpr bool kCentred = true;

  int32_t centred_starts[IntegerChunk::kRuns];
};

struct FloatChunk {
  float elements[kChunkOf<float>];
};

// Fetches the next task's codes a little at a time, so that memory works while the products do.
struct Lookahead {
  const uint8_t *next, *end;
  int bytes_in_run;

  TORCHQ_INLINE void advance() {
    if (next >= end) return;
    for (int i = 0; i < bytes_in_run; i += 64) __builtin_prefetch(next + i, 0, 2);
    next += bytes_in_run;
  }
};

struct WeightTile {
  const void* lines;
  int columns, runs_in_segment;
  // For each segment, kTileVectors of each. A plain tile leaves scaling to its caller.
  const F *scales[kLongestChunk / kShortRun], *offsets[kLongestChunk / kShortRun];
  Lookahead lookahead;
};

template <int rows, class Field, class Sum, class Chunk>
TORCHQ_INLINE void add_line(Sum (&sums)[rows][kTileVectors], const Field* line, const Chunk* input,
                            int column) {
  Field weights[kTileVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kTileVectors; ++v) weights[v] = line[v];
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
    using Lane = std::conditional_t<std::is_same_v<Field, F>, float, int32_t>;
    const Field inputs = Field(splat(load_vector<Lane>(input[r].elements + column)));
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v)
      sums[r][v] = add_products(sums[r][v], weights[v], inputs);
  }
}

template <int rows, class Visit>
TORCHQ_INLINE void for_each_sum(Visit visit) {
#pragma GCC unroll 8
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) visit(r, v);
  }
}

template <int rows>
TORCHQ_NOINLINE void add_floats(WeightTile& tile, const FloatChunk* input, F* totals) {
  F sums[rows][kTileVectors];
  for_each_sum<rows>([&](int r, int v) TORCHQ_INLINE_LAMBDA { sums[r][v] = F{}; });
  const F* line = static_cast<const F*>(tile.lines);
  for (int first = 0; first < tile.columns; first += kRun) {
    tile.lookahead.advance();
    const int end = lesser(first + kRun, tile.columns);
#pragma GCC unroll 2
    for (int column = first; column < end; ++column, line += kTileVectors) {
      add_line(sums, line, input, column);
    }
  }
  for_each_sum<rows>([&](int r, int v)
                         TORCHQ_INLINE_LAMBDA { totals[r * kTileVectors + v] += sums[r][v]; });
}

template <int rows, class Field, bool plain, class Chunk>
TORCHQ_NOINLINE void add_integers(WeightTile& tile, const Chunk* input, F* totals) {
  constexpr int kColumnsInLine = 4 / sizeof(input->elements[0]), kCodesInRun = Chunk::kCodesInRun;
  constexpr bool kOneRun = kSegmentIsOneRun<Field, kCodesInRun>;
  constexpr bool kStartsFromBias = plain && kFullBytes && !kSignedBytes;
  const Field* line = static_cast<const Field*>(tile.lines);
  const int columns = tile.columns, segment_size = tile.runs_in_segment * kCodesInRun;
  for (int segment = 0, column = 0; column < columns; ++segment) {
    I sums[rows][kTileVectors];
    for_each_sum<rows>([&](int r, int v) TORCHQ_INLINE_LAMBDA {
      if constexpr (Chunk::kCentred) {
        sums[r][v] = splat(input[r].centred_starts[segment]);
      } else {
        sums[r][v] = kStartsFromBias ? splat(input[r].starts[segment]) : I{};
      }
    });
    const int end = lesser(column + segment_size, columns);
    do {
      tile.lookahead.advance();
#pragma GCC unroll 16
      for (int i = 0; i < kCodesInRun; i += kColumnsInLine, line += kTileVectors) {
        add_line(sums, line, input, column + i);
      }
      column += kCodesInRun;
    } while (!kOneRun && column < end);

    // Or GCC keeps a second copy of the totals on the stack, and stores to both.
    asm volatile("" ::: "memory");
    const F *scales = tile.scales[segment], *offsets = tile.offsets[segment];
    for_each_sum<rows>([&](int r, int v) TORCHQ_INLINE_LAMBDA {
      F sum = to_floats(finished<Field>(sums[r][v]));
      if (!plain) sum = multiply_add(offsets[v], splat(input[r].sums[segment]), sum * scales[v]);
      F& total = totals[r * kTileVectors + v];
      total = multiply_add(sum, splat(input[r].scales[segment]), total);
    });
  }
}

// Adds the tile's products to totals[rows][kTileVectors].
template <class Field, bool plain, class Chunk>
void add_tile(WeightTile& tile, const Chunk* input, int rows, F* totals) {
  // Two rows alone keep too few sums in flight, so eight go as two fours.
  const auto in_steps_of = [&](auto step) TORCHQ_INLINE_LAMBDA {
    for (; rows >= step && !(step == 6 && rows == 8);
         rows -= step, input += step, totals += step * kTileVectors) {
      if constexpr (std::is_same_v<Field, F>) {
        add_floats<step>(tile, input, totals);
      } else {
        add_integers<step, Field, plain>(tile, input, totals);
      }
    }
  };
  in_steps_of(std::integral_constant<int, kTileRows>{});
  in_steps_of(std::integral_constant<int, 4>{});
  in_steps_of(std::integral_constant<int, 2>{});
  in_steps_of(std::integral_constant<int, 1>{});
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
