// Products with packed int8 weights. A panel has an output in each lane, and is read in order:
//
//                    up to kPanelVectors
//   input row 0   x  |  line 0  |       a line has four columns of each output, or two where
//   input row 1      |  line 1  |       the products need 16-bit elements
//        :           |    :     |
//
// With codes as the input, the sums stay in registers from the first column to the last. With
// blocks, they become floating at the end of each block.
#pragma once

#include "kernels/cpu/matmul/gemm_tile.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kColumnsInLane = kFullBytes ? 4 : 2, kLineBytes = kColumnsInLane * kWidth;
// x86 multiplies an unsigned byte by a signed one. Against int8 blocks, the weights are the former.
constexpr bool kMixesSigns = kFullBytes && !kSignedBytes;

const uint8_t* adapt(const uint8_t* __restrict input, int64_t count, PackedFor kind,
                     uint8_t* __restrict scratch) {
  if (kMixesSigns || (kFullBytes && kind == PackedFor::Blocks)) return input;
  const uint8_t flip = kind == PackedFor::Codes ? 0x80 : 0;
  auto* elements = reinterpret_cast<IntegerFields<8>::Element*>(scratch);
  for (int64_t i = 0; i < count; ++i) elements[i] = static_cast<int8_t>(input[i] ^ flip);
  return scratch;
}

// Both buffers have slack for a whole vector of channels. Each store may spill into later taps, so
// those are written afterwards.
TORCHQ_NOINLINE void to_tap_order(const uint8_t* from, int64_t channels, int64_t taps,
                                  uint8_t* to) {
  constexpr int64_t kStep = sizeof(Bytes);
  for (int64_t tap = 0; tap < taps; tap += 16) {
    for (int64_t channel = (channels - 1) / kStep * kStep; channel >= 0; channel -= kStep) {
      Bytes v[16];
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i)
        v[i] = Bytes(load_quads(from + (channel + i) * taps + tap, 16 * taps));
      transpose_bytes(v);
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        if (tap + i < taps) store_vector(to + (tap + i) * channels + channel, v[i]);
      }
    }
  }
}

template <class Field>
TORCHQ_INLINE I add_lane_sums(I sums, I codes) {
  if constexpr (kFullBytes) {
    return add_products(sums, Field{} + 1, Field(codes));
  } else {
    const Field evens = Field(UnsignedWords(codes) << 8) >> 8, odds = Field(codes) >> 8;
    return add_products(sums, evens + odds, Field{} + 1);
  }
}

void pack(const PackJob& job, uint8_t* scratch) {
  const int64_t columns = job.channels * job.taps, padded = round_up(columns, 4);
  // An odd multiple of 64, so that the rows don't evict one another.
  const int64_t stride = round_up(columns + 64, 128) + 64;
  const int vectors = ceil_div(job.outputs, kWidth), line_stride = vectors * kLineBytes;
  const bool flips = kMixesSigns && job.input == PackedFor::Blocks;
  const I flip = splat(flips ? static_cast<int32_t>(0x80808080) : 0);
  uint8_t* const unordered = scratch + kWidth * stride;
  for (int v = 0; v < vectors; ++v) {
    for (int r = 0; r < kWidth; ++r) {
      uint8_t* row = scratch + r * stride;
      const int output = v * kWidth + r;
      const int8_t* stored = job.codes + lesser(output, job.outputs - 1) * columns;
      memcpy(job.taps == 1 ? row : unordered, stored, columns);
      if (job.taps > 1) to_tap_order(unordered, job.channels, job.taps, row);
      // The padding must be zero once it is flipped.
      store_vector(row + columns, flip);
    }
    I sums{};
    uint8_t* line = job.panel + v * kLineBytes;
    for (int64_t column = 0; column < padded; column += 16) {
      I lanes[4];
      load_transposed(scratch + column, stride, lanes);
#pragma GCC unroll 4
      for (int c = 0; c < 4; ++c) {
        if (column + 4 * c >= padded) break;
        sums = add_lane_sums<IntegerFields<8>::Field>(sums, lanes[c]);
        if constexpr (kFullBytes) {
          store_vector(line, lanes[c] ^ flip);
        } else {
          store_raw(reinterpret_cast<uint16_t*>(line), lanes[c], Whole{});
          store_raw(reinterpret_cast<uint16_t*>(line += line_stride), lanes[c] >> 16, Whole{});
        }
        line += line_stride;
      }
    }
    store_vector(job.sums + v * kWidth, sums);
  }
}

void unpack_panel(const PackJob& job) {
  const int64_t line_stride = ceil_div(job.outputs, kWidth) * kLineBytes;
  const uint8_t flip = kMixesSigns && job.input == PackedFor::Blocks ? 0x80 : 0;
  int8_t* row = job.codes;
  for (int output = 0; output < job.outputs; ++output, row += job.channels * job.taps) {
    const uint8_t* const lane = job.panel + output * kColumnsInLane;
    for (int64_t tap = 0, column = 0; tap < job.taps; ++tap) {
      for (int64_t channel = 0; channel < job.channels; ++channel, ++column) {
        row[channel * job.taps + tap] =
            lane[column / kColumnsInLane * line_stride + column % kColumnsInLane] ^ flip;
      }
    }
  }
}

template <class Field, class Code>
TORCHQ_INLINE Field load_line(const Code* line) {
  if constexpr (std::is_same_v<Field, Bytes>) {
    return load_vector<Bytes>(line);
  } else {
    return load_widened(line);
  }
}

// Some of the next panel is prefetched after each this many columns.
constexpr int kColumnsInFetch = 64;

constexpr int kElementBytes = 4 / kColumnsInLane;

// Sums for some rows and some vectors of a panel, which stay in registers.
template <int rows, int vectors, PackedFor kind>
struct Sums {
  TORCHQ_INLINE Sums(const PanelJob& job, int first_row, int first_vector, int panel_vectors)
      : line(job.panel + first_vector * kLineBytes), line_stride(panel_vectors * kLineBytes) {
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
      const int64_t start =
          job.row_starts ? job.row_starts[first_row + r] : (first_row + r) * job.columns;
      input[r] = job.input + start * kElementBytes;
    }
  }

  template <class Visit>
  static TORCHQ_INLINE void for_each(Visit visit) {
#pragma GCC unroll 8
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) visit(r, v);
    }
  }

  // Adds `count` lines, and moves on past them.
  TORCHQ_INLINE void add_lines(int count, Lookahead& lookahead) {
    using Field = IntegerFields<8>::Field;
    constexpr int kLines = kColumnsInFetch / kColumnsInLane;
    do {
      lookahead.advance();
      const int64_t end = offset + 4 * lesser(count, kLines);
#pragma GCC unroll 1
      do {
        Field weights[vectors], inputs;
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) weights[v] = load_line<Field>(line + v * kLineBytes);
        for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA {
          if (v == 0) inputs = Field(splat(load_vector<int32_t>(input[r] + offset)));
          at[r][v] = kMixesSigns && kind == PackedFor::Codes
                         ? add_products(at[r][v], inputs, weights[v])
                         : add_products(at[r][v], weights[v], inputs);
        });
        line += line_stride, offset += 4;
      } while (offset != end);
    } while ((count -= kLines) > 0);
  }

  const uint8_t *input[rows], *line;
  int64_t offset = 0;  // into each row
  const int64_t line_stride;
  I at[rows][vectors];
};

template <int rows, int vectors>
TORCHQ_INLINE void multiply_codes(const PanelJob& job, int first, Lookahead& lookahead, F* totals) {
  Sums<rows, vectors, PackedFor::Codes> sums(job, first, 0, vectors);
  const int32_t zero_point = job.zero_point - (kMixesSigns ? 0 : 128);
  sums.for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA {
    sums.at[r][v] = r > 0 ? sums.at[0][v] : load_vector<I>(job.sums + v * kWidth) * -zero_point;
  });
  const int lines = ceil_div(job.run_columns, kColumnsInLane);
  for (int run = 0; run < job.runs; ++run) {
    sums.offset = run * job.run_stride * kElementBytes;
    sums.add_lines(lines, lookahead);
  }
  sums.for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA {
    totals[r * kPanelVectors + v] = to_floats(sums.at[r][v]);
  });
}

template <int rows, int vectors, int panel_vectors>
TORCHQ_INLINE void multiply_blocks(const PanelJob& job, int first, int first_vector,
                                   Lookahead& lookahead, F* totals) {
  const int64_t blocks = ceil_div(job.columns, job.block);
  Sums<rows, vectors, PackedFor::Blocks> sums(job, first, first_vector, panel_vectors);
  const int lines = ceil_div(job.block, kColumnsInLane);
  const float* scales = job.scales + first * blocks;
  F running[rows][vectors];
  sums.for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA {
    running[r][v] = kMixesSigns ? splat(-128 * job.row_sums[first + r]) : F{};
  });
  for (int left = ceil_div(job.columns, kColumnsInLane); left > 0; left -= lines, ++scales) {
    sums.for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA { sums.at[r][v] = I{}; });
    sums.add_lines(lesser(left, lines), lookahead);
    sums.for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA {
      running[r][v] =
          multiply_add(to_floats(sums.at[r][v]), splat(scales[r * blocks]), running[r][v]);
    });
  }
  sums.for_each([&](int r, int v) TORCHQ_INLINE_LAMBDA {
    totals[r * kPanelVectors + first_vector + v] = running[r][v];
  });
}

// Multiplies `rows` rows, from the job's `first`, and writes totals[rows][kPanelVectors].
template <int rows, int vectors, PackedFor kind>
TORCHQ_NOINLINE void multiply_block(const PanelJob& job, int first, Lookahead& shared_lookahead,
                                    F* totals) {
  Lookahead lookahead = shared_lookahead;
  if constexpr (kind == PackedFor::Codes) {
    multiply_codes<rows, vectors>(job, first, lookahead, totals);
  } else if constexpr (rows > 3 && vectors == 4) {
    // Half a panel at a time, so that the floating totals fit the registers too.
    for (int v = 0; v < 4; v += 2)
      multiply_blocks<rows, 2, vectors>(job, first, v, lookahead, totals);
  } else {
    multiply_blocks<rows, vectors, vectors>(job, first, 0, lookahead, totals);
  }
  shared_lookahead = lookahead;
}

// Takes the rows in the fewest blocks, none of which is so short that it waits on its own sums.
template <int vectors, PackedFor kind>
void multiply_rows(const PanelJob& job, const Epilogue& epilogue, int first, int end,
                   Lookahead& lookahead, F* totals) {
  while (first < end) {
    const int left = end - first;
    const auto take = [&](auto rows) TORCHQ_INLINE_LAMBDA {
      prefetch_rows(epilogue, first, rows, vectors * kWidth);
      multiply_block<rows, vectors, kind>(job, first, lookahead, totals);
      first += rows, totals += rows * kPanelVectors;
    };
    if (left >= kPanelRows && left != kPanelRows + 1 && left != kPanelRows + 2) {
      take(std::integral_constant<int, kPanelRows>{});
    } else if (left >= 4) {
      take(std::integral_constant<int, 4>{});
    } else if (left == 3) {
      take(std::integral_constant<int, 3>{});
    } else {
      take(std::integral_constant<int, 1>{});
    }
  }
}

template <PackedFor kind, int most = kPanelVectors>
auto kernel_for(int vectors) {
  if constexpr (most > 1) {
    if (vectors < most) return kernel_for<kind, most - 1>(vectors);
  }
  return &multiply_rows<most, kind>;
}

void multiply_panel(const PanelJob& job, const Epilogue& epilogue) {
  // Whole blocks of sums, and whole vectors of a plane.
  constexpr int kRowsToFinish = 48;
  const int vectors = ceil_div(job.outputs, kWidth);
  const auto multiply = job.kind == PackedFor::Codes ? kernel_for<PackedFor::Codes>(vectors)
                                                     : kernel_for<PackedFor::Blocks>(vectors);
  // One block of rows reads a panel as fast as memory can, and leaves no time to fetch another.
  Lookahead lookahead{};
  if (job.next_panel && job.rows > kPanelRows) {
    const bool by_halves = job.kind == PackedFor::Blocks && vectors == 4;
    const int64_t columns = job.kind == PackedFor::Blocks
                                ? lesser<int64_t>(job.block, kColumnsInFetch)
                                : kColumnsInFetch;
    const int in_run =
        ceil_div(columns * vectors * kWidth, ceil_div(job.rows, kPanelRows) << by_halves);
    lookahead = {job.next_panel, job.next_panel + job.columns * vectors * kWidth,
                 static_cast<int>(round_up(in_run, 64))};
  }
  F totals[(kRowsToFinish + kPanelRows) * kPanelVectors];
  for (int first = 0, end; first < job.rows; first = end) {
    end = job.rows - first < kRowsToFinish + kPanelRows ? job.rows : first + kRowsToFinish;
    multiply(job, epilogue, first, end, lookahead, totals);
    finish(epilogue, {totals, kPanelVectors, end - first, job.outputs}, first, 0);
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
