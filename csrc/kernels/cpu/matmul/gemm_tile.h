// The inner loops for many input rows: a few rows of input times a decoded tile of weights.
//
//                     kTileVectors
//   input row 0   x   |  line 0  |        a line is one field of each output's codes
//   input row 1       |  line 1  |
//        :            |    :     |        down to the end of a *chunk* of columns
//
// kernels/cpu/matmul/segments.h has the order of the sums.
#pragma once

#include "kernels/cpu/matmul/segments.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kTileOutputs = kTileVectors * kWidth;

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
  int columns, segment_size;
  // For each segment, kTileVectors of each.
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
    const Field inputs = broadcast<Field>(input[r], column);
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

#ifdef TORCHQ_I8MM

// Arm's smmla multiplies two rows by two outputs, over eight columns. So each two lines are zipped,
// and the sums of two rows lie crosswise until their segment ends:
//
//   lines   a0 b0 c0 d0 | a1 b1 c1 d1   ->   a0 a1 b0 b1 | c0 c1 d0 d1
//   sums    Ra Rb Sa Sb | Rc Rd Sc Sd   ->   Ra Rb Rc Rd | Sa Sb Sc Sd      for the rows R and S
TORCHQ_INLINE void pair_lines(Bytes (*lines)[kTileVectors], int count) {
  for (int i = 0; i < count; i += 2) {
    for (int v = 0; v < kTileVectors; ++v) {
      const Bytes first = lines[i][v], second = lines[i + 1][v];
      lines[i][v] = zip<0>(first, second), lines[i + 1][v] = zip<1>(first, second);
    }
  }
}

// Writes the sums of some columns, and moves on past them. A last, odd row is paired with itself.
template <int rows, class Chunk>
TORCHQ_INLINE void sum_by_pairs(I (&sums)[rows][kTileVectors], WeightTile& tile, const Bytes*& line,
                                const Chunk* input, int& column, int end) {
  constexpr int kPairs = (rows + 1) / 2;
  I crossed[2 * kPairs][kTileVectors] = {};
  for (; column < end; column += 8, line += 2 * kTileVectors) {
    if (column % Chunk::kCodesInRun == 0) tile.lookahead.advance();
    int8x16_t inputs[kPairs];
#pragma GCC unroll 4
    for (int r = 0; r < rows; r += 2) {
      inputs[r / 2] = vcombine_s8(vld1_s8(input[r].elements + column),
                                  vld1_s8(input[lesser(r + 1, rows - 1)].elements + column));
    }
    for_each_sum<2 * kPairs>([&](int r, int v) TORCHQ_INLINE_LAMBDA {
      crossed[r][v] =
          vmmlaq_s32(crossed[r][v], inputs[r / 2], int8x16_t(line[r % 2 * kTileVectors + v]));
    });
  }
  for_each_sum<rows>([&](int r, int v) TORCHQ_INLINE_LAMBDA {
    const int64x2_t left = int64x2_t(crossed[r & ~1][v]), right = int64x2_t(crossed[r | 1][v]);
    sums[r][v] = I(r % 2 == 0 ? vzip1q_s64(left, right) : vzip2q_s64(left, right));
  });
}

#endif

template <int rows, class Field, bool plain, class Chunk>
TORCHQ_NOINLINE void add_segments(WeightTile& tile, const Chunk* input, F* totals) {
  const Field* line = static_cast<const Field*>(tile.lines);
  const int columns = tile.columns, segment_size = tile.segment_size;
  for (int segment = 0, column = 0; column < columns; ++segment) {
    decltype(start_segment<Field, plain>(*input, 0)) sums[rows][kTileVectors];
    for_each_sum<rows>([&](int r, int v) TORCHQ_INLINE_LAMBDA {
      sums[r][v] = start_segment<Field, plain>(input[r], segment);
    });
    const int end = lesser(column + segment_size, columns);
    if constexpr (std::is_same_v<Field, F>) {
      tile.lookahead.advance();
#pragma GCC unroll 2
      for (; column < end; ++column, line += kTileVectors) add_line(sums, line, input, column);
    } else {
#ifdef TORCHQ_I8MM
      sum_by_pairs(sums, tile, line, input, column, round_up(end, Chunk::kCodesInRun));
#else
      constexpr int kColumnsInLine = 4 / sizeof(input->elements[0]);
      do {
        tile.lookahead.advance();
#pragma GCC unroll 16
        for (int i = 0; i < Chunk::kCodesInRun; i += kColumnsInLine, line += kTileVectors) {
          add_line(sums, line, input, column + i);
        }
        column += Chunk::kCodesInRun;
      } while (!kSegmentIsOneRun<Field, Chunk::kCodesInRun> && column < end);
#endif
    }

    // Or GCC keeps a second copy of the totals on the stack, and stores to both.
    asm volatile("" ::: "memory");
    const F *scales = tile.scales[segment], *offsets = tile.offsets[segment];
    for_each_sum<rows>([&](int r, int v) TORCHQ_INLINE_LAMBDA {
      F& total = totals[r * kTileVectors + v];
      total =
          add_segment<Field, plain>(total, sums[r][v], scales[v], offsets[v], input[r], segment);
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
      add_segments<step, Field, plain>(tile, input, totals);
    }
  };
  in_steps_of(std::integral_constant<int, kTileRows>{});
  in_steps_of(std::integral_constant<int, 4>{});
  in_steps_of(std::integral_constant<int, 2>{});
  in_steps_of(std::integral_constant<int, 1>{});
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
