// For few input rows and int8 weights with no zero point or offset, as a language model's head has.
//
// The codes are widened as they load, so the input keeps its order. A run then fills whole vectors,
// and its sums are scaled in their own lanes:
//
//   total += (codes[0..7] * x[0..7] + ... + codes[24..31] * x[24..31]) * scale of the run
#pragma once

#include "kernels/cpu/matmul/gemv_sections.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// The elements are floats, or int16 for an int8 input.
template <class Element>
class PlainBytes {
  static constexpr bool kInteger = !std::is_same_v<Element, float>;
  static constexpr int kCodesInStep = kRun * kWidth, kInVector = sizeof(I) / sizeof(Element);
  using Field = std::conditional_t<kInteger, Words, F>;
  using Fours = Sections<4>;

  struct InputStep {
    Element elements[kCodesInStep];
    F scales;  // of each run
  };

 public:
  static bool serves(const LinearArgs& args) {
    return args.rows <= kFewRows && args.weights.parameters.qtype.is_signed &&
           !args.weights.is_shifted();
  }

  static LinearPlan plan(const LinearArgs& args) {
    return Fours::plan(args, reading_of(args.weights), sizeof(InputStep), arrange, multiply);
  }

 private:
  static RowReading reading_of(const WeightMatrix& weights) {
    return {ceil_div(weights.columns, kCodesInStep), round_up(weights.columns, kRun), kRun, 0, 1};
  }

  static void arrange(const LinearJob& job, int64_t first_row, int64_t end_row) {
    const int64_t columns = job.weights.columns;
    InputStep* step =
        reinterpret_cast<InputStep*>(job.arranged) + first_row * ceil_div(columns, kCodesInStep);
    for (int64_t row = first_row; row < end_row; ++row) {
      InputScaleCursor scales(job, row);
      for (int64_t column = 0; column < columns; column += kCodesInStep, ++step) {
        const int count = lesser<int64_t>(columns - column, kCodesInStep);
        arrange_input<1, kRun>(job.input + (row * columns + column), count, 0, step->elements);
        step->scales = F{};
        for (int run = 0; kInteger && run * kRun < count; ++run)
          step->scales[run] = scales.take(kRun);
      }
    }
  }

  static void multiply(const LinearJob& job, int64_t first_task, int64_t end_task,
                       uint8_t* scratch) {
    Fours(job, reading_of(job.weights), scratch).multiply(first_task, end_task, dot);
  }

  template <class Code>
  static TORCHQ_INLINE Field widened(const Code* codes) {
    if constexpr (kInteger) {
      return load_widened(codes);
    } else {
      return load(reinterpret_cast<const int8_t*>(codes));
    }
  }

  static void dot(const Fours& fours, const Fours::RowSet& rows, int input_row, F* results) {
    const InputStep* input =
        reinterpret_cast<InputStep*>(fours.job.arranged) + input_row * fours.reading.steps;
    const int64_t runs = ceil_div(fours.job.weights.columns, kRun);
    F totals[4] = {};
    for (int64_t step = 0; step * kWidth < runs; ++step, ++input) {
      float factors[4][kWidth];
      with_kind(rows.kind, [&](auto kind) TORCHQ_INLINE_LAMBDA {
        Fours::for_each([&](int s) TORCHQ_INLINE_LAMBDA {
          const F scales = fours.for_runs<kind>(rows.scales[s], step);
          store(factors[s], kInteger ? scales * input->scales : scales);
        });
      });
      const auto add_run = [&](int run, bool prefetches) TORCHQ_INLINE_LAMBDA {
        Field elements[kRun / kInVector];
#pragma GCC unroll 4
        for (int v = 0; v < kRun / kInVector; ++v)
          elements[v] = load_vector<Field>(input->elements + run * kRun + v * kInVector);
        Fours::for_each([&](int s) TORCHQ_INLINE_LAMBDA {
          const uint8_t* codes = rows.codes[s] + step * kCodesInStep + run * kRun;
          if (prefetches) Fours::prefetch_codes<64>(codes);
          std::conditional_t<kInteger, I, F> sum{};
#pragma GCC unroll 4
          for (int v = 0; v < kRun / kInVector; ++v)
            sum = add_products(sum, widened(codes + v * kInVector), elements[v]);
          totals[s] = multiply_add(to_floats(sum), splat(factors[s][run]), totals[s]);
        });
      };
      const int count = lesser<int64_t>(runs - step * kWidth, kWidth);
#pragma GCC unroll 1
      for (int run = 0; run < count; run += 2) {
        add_run(run, true);
        if (run + 1 < count) add_run(run + 1, false);
      }
    }
    Fours::for_each([&](int s) TORCHQ_INLINE_LAMBDA { results[s] = totals[s]; });
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
