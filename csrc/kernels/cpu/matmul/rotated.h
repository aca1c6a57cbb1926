// Products of a rotated matrix with int8 rows that have been rotated, and have one scale each.
//
// No scale changes along a row, so its whole sum is one exact integer, whatever its order. The
// kernels thus take dot products along the stored rows, and transpose nothing:
//
//   output = (2 * Σ element * x - top * Σx) * the input's scale * the row's scale
//
// A task is a vector of outputs for a band of rows. A single row meets the elements as they are
// decoded. For more, they go to a *panel* first, which a few rows at a time then multiply.
#pragma once

#include "kernels/cpu/matmul/gemv.h"
#include "kernels/cpu/matmul/trellis.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Without kFullBytes, this many vectors' products fit 16 bits.
template <int top>
constexpr int kVectorsInSum = !kFullBytes && top <= 63 ? 2 : 1;

template <int top>
TORCHQ_INLINE I add_elements(I sums, const Bytes* elements, const Bytes* inputs) {
  if constexpr (kFullBytes) {
    return add_products(sums, *elements, *inputs);
  } else if constexpr (top <= 127) {
    I halves = add_products(I{}, elements[0], inputs[0]);
    if (kVectorsInSum<top> == 2) halves = add_products(halves, elements[1], inputs[1]);
    return in_order(sums + finish_sums(halves));
  } else {
    const Bytes half = *elements >> 1, rest = *elements - half;
    return add_elements<127>(add_elements<127>(sums, &half, inputs), &rest, inputs);
  }
}

// An input row is its vectors of codes, and then this in the place of one more.
struct RowSummary {
  int32_t sum;
  float scale;
};

struct Panel {
  const Bytes* elements;
  int64_t stride;       // of the panel's rows and of the input's, in vectors
  const uint8_t* next;  // codes to prefetch
  int64_t pace;
};

// Adds the products of the vectors from `first` to `end`, with an output in each lane of a total.
template <int top, int rows, bool prefetches>
TORCHQ_NOINLINE void add_panel(Panel& panel, const Bytes* input, int64_t first, int64_t end,
                               I* totals) {
  constexpr int kOutputs = kPanelVectors, kStep = kVectorsInSum<top>;
  const int64_t stride = panel.stride, pace = panel.pace;
  const uint8_t* next = panel.next;
  I lanes[rows][kWidth];
  for (int output = 0; output < kWidth; output += kOutputs) {
    const Bytes* const elements = panel.elements + output * stride;
    I sums[rows][kOutputs] = {};
    for (int64_t v = first; v < end; v += kStep) {
      if constexpr (prefetches) {
        unrolled<(kOutputs * kStep * sizeof(Bytes) * 3 / 4 + 63) / 64>(
            [&](int line) TORCHQ_INLINE_LAMBDA { prefetch_in_order(next + 64 * line); });
        next += pace;
      }
      Bytes weights[kOutputs][kStep];
      unrolled<kOutputs * kStep>([&](int i) TORCHQ_INLINE_LAMBDA {
        weights[i / kStep][i % kStep] =
            Bytes(in_order(I(elements[i / kStep * stride + v + i % kStep])));
      });
      unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA {
        Bytes x[kStep];
        unrolled<kStep>([&](int i) TORCHQ_INLINE_LAMBDA {
          x[i] = Bytes(in_order(I(input[r * stride + v + i])));
        });
        unrolled<kOutputs>([&](int o) TORCHQ_INLINE_LAMBDA {
          sums[r][o] = add_elements<top>(sums[r][o], weights[o], x);
        });
      });
    }
    unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA {
      unrolled<kOutputs>([&](int o) TORCHQ_INLINE_LAMBDA { lanes[r][output + o] = sums[r][o]; });
    });
  }
  for (int r = 0; r < rows; ++r) totals[r] += sum_neighbours<kWidth>(lanes[r]);
  panel.next = next;
}

constexpr int kRowsAtOnce = kPanelVectors == 4 ? 6 : kFullBytes ? 5 : 3;

template <int top, int rows = kRowsAtOnce>
TORCHQ_INLINE auto first_panel_kernel(int64_t wanted) {
  if constexpr (rows > 1) {
    if (wanted < rows) return first_panel_kernel<top, rows - 1>(wanted);
  }
  return &add_panel<top, rows, true>;
}

template <int bits>
class RotatedProduct {
  using Decoder = TrellisDecoder<bits>;
  static constexpr int kTop = Decoder::kTop, kChains = Decoder::kChains;
  static constexpr int64_t kStep = Decoder::kStep, kStepBytes = kStep * Decoder::kPlanes;
  static constexpr int kMostBandRows = 256;
  // A panel's share of this many vectors stays in the first cache.
  static constexpr int kChunk = 2048 / sizeof(Bytes);

 public:
  static LinearPlan plan(const LinearArgs& args) {
    const int64_t row_bytes = stride_of(args) * sizeof(Bytes);
    return {arrange, multiply,
            ceil_div(args.rows, band_rows(args)) * ceil_div(args.weights.rows, kWidth),
            args.rows * row_bytes, kWidth * row_bytes};
  }

 private:
  // A single row has a vector for each chain in each step. The others are in order.
  static TORCHQ_INLINE int64_t vectors_of(const LinearArgs& args) {
    const int64_t length = Decoder(args.weights).length;
    return args.rows == 1 ? round_up(length, kStep) / kStep * kChains
                          : round_up(length * kChains, kVectorsInSum<kTop> * kStep) / kStep;
  }

  // An odd number of cache lines, so that rows don't evict one another.
  static TORCHQ_INLINE int64_t stride_of(const LinearArgs& args) {
    constexpr int kInLine = 64 / sizeof(Bytes);
    return ((vectors_of(args) / kInLine + 1) | 1) * kInLine;
  }

  static TORCHQ_INLINE int64_t band_rows(const LinearArgs& args) {
    return ceil_div(args.rows, ceil_div(args.rows, kMostBandRows));
  }

  static void arrange(const LinearJob& job, int64_t first_row, int64_t end_row) {
    const int64_t columns = job.weights.columns, vectors = vectors_of(job);
    const int64_t length = Decoder(job.weights).length;
    for (int64_t row = first_row; row < end_row; ++row) {
      Bytes* const to = reinterpret_cast<Bytes*>(job.arranged) + row * stride_of(job);
      const int8_t* const input = static_cast<const int8_t*>(job.input.data) + row * columns;
      memset(to, 0, vectors * kStep);
      if (job.rows > 1) memcpy(to, input, columns);
      for (int64_t v = 0; job.rows == 1 && v < vectors; ++v) {
        const int64_t place = v / kChains * kStep, first = v % kChains * length + place;
        const int64_t count = lesser(length - place, columns - first);
        if (count >= kStep) to[v] = load_vector<Bytes>(input + first);
        if (0 < count && count < kStep) memcpy(to + v, input + first, count);
      }
      I sums{};
      for (int64_t v = 0; v < vectors; ++v)
        sums += finish_sums(add_products(I{}, Bytes{} + 1, to[v]));
      const RowSummary summary{across_lanes(sums, Add{})[0], job.input_scales[row]};
      memcpy(to + vectors, &summary, sizeof(summary));
    }
  }

  static void multiply(const LinearJob& job, int64_t task, int64_t end_task, uint8_t* scratch) {
    const WeightMatrix& weights = job.weights;
    const int64_t tiles = ceil_div(weights.rows, kWidth), band = band_rows(job);
    const int64_t stride = stride_of(job), vectors = vectors_of(job);
    I totals[kMostBandRows];
    for (; task < end_task; ++task) {
      const int64_t first_row = floor_div(task, tiles) * band;
      const int64_t first = (task - floor_div(task, tiles) * tiles) * kWidth;
      const int rows = lesser(job.rows - first_row, band);
      const int count = lesser<int64_t>(weights.rows - first, kWidth);
      const Bytes* const input = reinterpret_cast<Bytes*>(job.arranged) + first_row * stride;
      prefetch_outputs(job, first_row, rows, first, count);
      F scales{};
      read_or_share(weights.parameters.scale, first, count, reinterpret_cast<float*>(&scales));
      if (const Array all = weights.parameters.scale.array; all.data)
        prefetch<64>((all + first).data, 128);
      if (job.rows == 1) {
        totals[0] = multiply_row(weights, first, count, input);
      } else {
        multiply_rows(job, first, count, input, rows, reinterpret_cast<Bytes*>(scratch), totals);
      }
      for (int r = 0; r < rows; ++r) {
        const auto [sum, scale] = load_vector<RowSummary>(input + r * stride + vectors);
        // Only the result is sure to fit, so the terms wrap around.
        const U exact =
            2 * U(totals[r]) - (kTop - 2 * Decoder::kShift) * static_cast<uint32_t>(sum);
        totals[r] = I(to_floats(I(exact)) * scale * scales);
      }
      write_outputs(job, reinterpret_cast<F*>(totals), 1, first_row, rows, first, count);
    }
  }

  static TORCHQ_INLINE I multiply_row(const WeightMatrix& weights, int64_t first, int count,
                                      const Bytes* input) {
    constexpr int kAhead = 8192, kSums = kFullBytes && kChains >= 4 ? 4 : 2;
    const Decoder decoder(weights);
    I lanes[kWidth];
    for (int output = 0; output < kWidth; ++output) {
      const uint8_t* const ahead =
          weights.codes + (first + output) * decoder.length * Decoder::kPlanes + kAhead;
      // A product with VNNI takes several cycles, so there are several sums.
      I sums[kSums] = {};
      const auto add = [&](int64_t place, const Bytes* elements) TORCHQ_INLINE_LAMBDA {
        unrolled<(kStepBytes + 63) / 64>([&](int line) TORCHQ_INLINE_LAMBDA {
          prefetch_in_order(ahead + place * Decoder::kPlanes + 64 * line);
        });
        const Bytes* const x = reinterpret_cast<const Bytes*>(
            reinterpret_cast<const uint8_t*>(input) + place * kChains);
        unrolled<kChains / kVectorsInSum<kTop>>([&](int i) TORCHQ_INLINE_LAMBDA {
          const int c = i * kVectorsInSum<kTop>;
          sums[i % kSums] = add_elements<kTop>(sums[i % kSums], elements + c, x + c);
        });
      };
      if (output < count) decoder.decode(first + output, add);
      lanes[output] = sums[0];
      for (int i = 1; i < kSums; ++i) lanes[output] += sums[i];
    }
    return sum_neighbours<kWidth>(lanes);
  }

  static TORCHQ_NOINLINE void multiply_rows(const LinearJob& job, int64_t first, int count,
                                            const Bytes* input, int rows, Bytes* elements,
                                            I* totals) {
    const WeightMatrix& weights = job.weights;
    const int64_t stride = stride_of(job), vectors = vectors_of(job);
    // The decoding prefetches the first half of the next task's codes, and the products the rest.
    const int64_t half = weights.row_bytes() * kWidth / 2;
    const uint8_t* const next = weights.codes + (first + kWidth) * weights.row_bytes();
    Panel panel{elements, stride, next + half,
                kPanelVectors * kVectorsInSum<kTop> * kStepBytes / kChains / 2};
    const Decoder decoder(weights);
    for (int output = 0; output < count; ++output) {
      Bytes* const to = elements + output * stride;
      const uint8_t* ahead = next + output * (half / kWidth);
      // The input has zeros where the row has ended, so any bytes will do there.
      decoder.write(first + output, reinterpret_cast<uint8_t*>(to), [&]() TORCHQ_INLINE_LAMBDA {
        unrolled<(kStepBytes / 2 + 63) / 64>(
            [&](int line) TORCHQ_INLINE_LAMBDA { prefetch_in_order(ahead + 64 * line); });
        ahead += kStepBytes / 2;
      });
    }
    if (count < kWidth)
      memset(elements + count * stride, 0, (kWidth - count) * stride * sizeof(Bytes));
    memset(totals, 0, rows * sizeof(I));
    // The odd rows go first, so that all the others take one kernel.
    const int odd = (rows - 1) % kRowsAtOnce + 1;
    for (int64_t start = 0; start < vectors; start += kChunk) {
      const int64_t end = lesser<int64_t>(start + kChunk, vectors);
      first_panel_kernel<kTop>(odd)(panel, input, start, end, totals);
      for (int r = odd; r < rows; r += kRowsAtOnce)
        add_panel<kTop, kRowsAtOnce, false>(panel, input + r * stride, start, end, totals + r);
    }
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
