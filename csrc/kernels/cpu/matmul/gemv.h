// For few input rows, where the weights' bytes set the time: dot products along the stored rows.
//
// A *step* is as many runs as a vector has lanes. Its products are summed to one lane a run, and
// that vector meets the runs' scales:
//
//   stored row   | run 0 | run 1 | ... | run 7 |   x   arranged input
//   sums             0       1     ...     7       ->  input scale * (scale * sum + offset * Σx)
//
// Codes that must be spread are loaded a quad at a time. Each quad of a step's vectors then takes
// four whole runs, so that no sum leaves its quad.
#pragma once

#include "kernels/cpu/matmul/gemv_sections.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class Fields>
class FewRows {
  using Element = typename Fields::Element;
  using Field = typename Fields::Field;
  using Sum = typename Fields::Sum;
  // With more sections, the sums would not fit the registers.
  using Pairs = Sections<2>;
  static constexpr bool kInteger = !std::is_same_v<Element, float>;
  static constexpr int kCodesInRun = Fields::kCodesInRun, kCodesInStep = kCodesInRun * kWidth;
  static constexpr int kCodesInVector = Fields::kCodesInVector, kStoredBytes = Fields::kStoredBytes;
  static constexpr int kVectorsInStep = kCodesInStep / kCodesInVector;
  static constexpr int kBytesInStep = kVectorsInStep * kStoredBytes;
  static constexpr bool kSpreads = Fields::kSpreads;
  // Spreading is quick only for many vectors at once, and a step of short runs has too few.
  static constexpr int kStepsAtOnce = kSpreads ? kRun / kCodesInRun : 1;

  struct InputStep {
    Element elements[kCodesInStep];
    F scales, sums;  // of each run
  };

 public:
  static LinearPlan plan(const LinearArgs& args) {
    return Pairs::plan(args, reading_of(args.weights), sizeof(InputStep), arrange, multiply);
  }

 private:
  static int64_t steps_in(const WeightMatrix& weights) {
    return round_up(ceil_div(weights.columns, kCodesInStep), kStepsAtOnce);
  }

  static RowReading reading_of(const WeightMatrix& weights) {
    const int64_t steps = steps_in(weights);
    return {steps,
            kSpreads ? steps * kBytesInStep + Fields::kBytesBeyond
                     : round_up(weights.row_bytes(), sizeof(I)),
            kCodesInRun, Fields(weights.parameters.qtype).bias, Fields::kUnit};
  }

  // `split(v, fields)` gives the v-th vector's fields.
  template <class Split>
  static TORCHQ_INLINE Sum sum_runs(const InputStep& input, int vectors, Split split) {
    // Spread vectors that hold the same runs share a sum.
    constexpr int kSums = kSpreads && kVectorsInStep > 4 ? 4 : kVectorsInStep;
    Sum sums[kSums] = {};
#pragma GCC unroll 8
    for (int v = 0; v < kVectorsInStep; ++v) {
      if (v >= vectors) continue;
      Field fields[Fields::kFields];
      split(v, fields);
      const Element* elements = input.elements + v * kCodesInVector;
      Sum& sum = sums[v * kSums / kVectorsInStep];
#pragma GCC unroll 16
      for (int f = 0; f < Fields::kFields; ++f) {
        const Element* partners = elements + f * (kCodesInVector / Fields::kFields);
        sum = add_products(sum, fields[f], load_vector<Field>(partners));
      }
    }
    if constexpr (Fields::kOverflows) {
#pragma GCC unroll 4
      for (Sum& sum : sums) sum = finished<Field>(sum);
      return sum_in_quads<kSums>(sums);
    } else {
      return join_runs<Field, kSums, kSpreads>(sums);
    }
  }

  static TORCHQ_INLINE F finish_runs(Sum sums) {
    return to_floats(Fields::kOverflows ? sums : finished<Field>(sums));
  }

  static TORCHQ_INLINE void arrange_step(Array from, int count, Element* to) {
    constexpr int kFields = Fields::kFields, kQuads = kWidth / 4, kInQuad = 16 / sizeof(Element);
    if constexpr (kSpreads) {
      Element quads[kCodesInStep];
      arrange_input<kFields, kFields * kInQuad>(from, count, kCodesInStep, quads);
      constexpr int kVectors = kVectorsInStep * kFields;
#pragma GCC unroll 1
      for (int v = 0; v < kVectors; ++v) {
        for (int q = 0; q < kQuads; ++q) {
          memcpy(to + (v * kQuads + q) * kInQuad, quads + (q * kVectors + v) * kInQuad, 16);
        }
      }
    } else {
      arrange_input<kFields, kCodesInVector>(from, count, kCodesInStep, to);
    }
  }

  static void arrange(const LinearJob& job, int64_t first_row, int64_t end_row) {
    const int64_t columns = job.weights.columns, steps = steps_in(job.weights);
    InputStep* step = reinterpret_cast<InputStep*>(job.arranged) + first_row * steps;
    for (int64_t row = first_row; row < end_row; ++row) {
      InputScaleCursor scales(job, row);
      for (int64_t s = 0; s < steps; ++s, ++step) {
        const int64_t column = lesser(s * kCodesInStep, columns);
        const int count = lesser<int64_t>(columns - column, kCodesInStep);
        arrange_step(job.input + (row * columns + column), count, step->elements);
        // Summed as the products are, so that a block at its zero point gives exactly zero.
        step->sums = finish_runs(
            sum_runs(*step, kVectorsInStep, [&](int, auto& fields) TORCHQ_INLINE_LAMBDA {
              for (Field& field : fields) field = Fields::ones();
            }));
        step->scales = F{};
        for (int run = 0; kInteger && run * kCodesInRun < count; ++run) {
          step->scales[run] = scales.take(kCodesInRun);
        }
      }
    }
  }

  static void multiply(const LinearJob& job, int64_t first_task, int64_t end_task,
                       uint8_t* scratch) {
    Pairs(job, reading_of(job.weights), scratch).multiply(first_task, end_task, dot);
  }

  // A *turn* sums the next steps of both rows, and only then scales those sums, so that their long
  // chains overlap.
  static void dot(const Pairs& pairs, const Pairs::RowSet& rows, int input_row, F* results) {
    const WeightMatrix& weights = pairs.job.weights;
    const Fields fields(weights.parameters.qtype);
    const int64_t steps = pairs.reading.steps, whole_steps = weights.columns / kCodesInStep;
    const InputStep* const input =
        reinterpret_cast<InputStep*>(pairs.job.arranged) + input_row * steps;
    F totals[2] = {};
    const auto turn = [&](int64_t first, auto is_last) TORCHQ_INLINE_LAMBDA {
      const int columns = is_last ? weights.columns - first * kCodesInStep : 0;
      Sum sums[2][kStepsAtOnce];
      Pairs::for_each([&](int s) TORCHQ_INLINE_LAMBDA {
        sum_steps<is_last>(fields, rows.codes[s] + first * kBytesInStep, input + first, columns,
                           sums[s]);
      });
#pragma GCC unroll 2
      for (int k = 0; k < kStepsAtOnce; ++k) {
        F values[2] = {finish_runs(sums[0][k]), finish_runs(sums[1][k])};
        pairs.scale(rows, first + k, input[first + k].sums, values);
        Pairs::for_each([&](int s) TORCHQ_INLINE_LAMBDA {
          const F sum = is_last
                            ? first_lanes(values[s], ceil_div(columns, kCodesInRun) - k * kWidth)
                            : values[s];
          totals[s] =
              kInteger ? multiply_add(sum, input[first + k].scales, totals[s]) : totals[s] + sum;
        });
      }
    };
    int64_t step = 0;
    for (; step + kStepsAtOnce <= whole_steps; step += kStepsAtOnce) turn(step, std::false_type{});
    if (step < steps) turn(step, std::true_type{});
    results[0] = totals[0], results[1] = totals[1];
  }

  template <bool is_last>
  static TORCHQ_INLINE void sum_steps(const Fields& fields, const uint8_t* codes,
                                      const InputStep* input, int last_columns, Sum* sums) {
    Pairs::prefetch_codes<kStepsAtOnce * kBytesInStep>(codes);
    if constexpr (kSpreads) {
      I vectors[kStepsAtOnce * kVectorsInStep];
      Fields::template spread<kVectorsInStep>(codes, vectors);
#pragma GCC unroll 2
      for (int k = 0; k < kStepsAtOnce; ++k) {
        sums[k] = sum_runs(input[k], kVectorsInStep, [&](int v, auto& out) TORCHQ_INLINE_LAMBDA {
          fields.split(vectors[k * kVectorsInStep + v], out);
        });
      }
    } else {
      const int bytes = is_last ? packed_bytes(last_columns, Fields::kBits) : kBytesInStep;
      *sums =
          sum_runs(*input, ceil_div(bytes, sizeof(I)), [&](int v, auto& out) TORCHQ_INLINE_LAMBDA {
            I vector = load_vector<I>(codes + v * sizeof(I));
            if constexpr (is_last && Fields::kHasNan) {
              const Bytes position = Bytes(lane_indices() * 0x04040404 + 0x03020100);
              vector &=
                  I(position < static_cast<uint8_t>(lesser<int>(bytes - v * sizeof(I), sizeof(I))));
            }
            fields.split(vector, out);
          });
    }
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
