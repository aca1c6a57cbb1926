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

#include "cpu/linear/operands.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Into the second cache, which takes more misses at once than the first.
template <int bytes>
TORCHQ_INLINE void prefetch_codes(const uint8_t* codes) {
  prefetch<bytes, Cache::Second>(codes, 8192);
}

template <class Fields>
class FewRows {
  using Element = typename Fields::Element;
  using Field = typename Fields::Field;
  using Sum = typename Fields::Sum;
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
    const int64_t steps = steps_in(args.weights);
    return {
        arrange, multiply, ceil_div(args.weights.rows, kWidth),
        args.rows * steps * int64_t{sizeof(InputStep)},
        (2 * parameter_vectors(args.weights) + steps * (1 + kVectorsInStep)) * int64_t{sizeof(F)}};
  }

 private:
  static int64_t steps_in(const WeightMatrix& weights) {
    return round_up(ceil_div(weights.columns, kCodesInStep), kStepsAtOnce);
  }

  // A task's rows, the 16 entries that `look_up` reads, and those of a step that is all padding.
  static int64_t parameter_vectors(const WeightMatrix& weights) {
    return weights.groups() + 16 / kWidth + kStepsAtOnce - 1;
  }

  // `split(v, fields)` gives the v-th vector's fields.
  template <class Split>
  static TORCHQ_INLINE F sum_runs(const InputStep& input, int vectors, Split split) {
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
      return to_floats(sum_in_quads<kSums>(sums));
    } else {
      return to_floats(finished<Field>(join_runs<Field, kSums, kSpreads>(sums)));
    }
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
        step->sums = sum_runs(*step, kVectorsInStep, [&](int, auto& fields) TORCHQ_INLINE_LAMBDA {
          for (Field& field : fields) field = Fields::ones();
        });
        step->scales = F{};
        for (int run = 0; kInteger && run * kCodesInRun < count; ++run) {
          step->scales[run] = scales.take(kCodesInRun);
        }
      }
    }
  }

  static void multiply(const LinearJob& job, int64_t first_task, int64_t end_task,
                       uint8_t* scratch) {
    const FewRows kernel(job, scratch);
    for (int64_t task = first_task; task < end_task; ++task) kernel.run(task * kWidth);
  }

  enum class Scales { ForRow, ForRuns, ForGroups };

  FewRows(const LinearJob& job, uint8_t* scratch)
      : job_(job),
        fields_(job.weights.parameters.qtype),
        reader_(job.weights, fields_.bias, Fields::kUnit),
        row_bytes_(job.weights.row_bytes()),
        steps_(steps_in(job.weights)),
        read_bytes_(kSpreads ? steps_ * kBytesInStep + Fields::kBytesBeyond
                             : round_up(row_bytes_, sizeof(I))),
        whole_steps_(job.weights.columns / kCodesInStep),
        last_runs_(ceil_div(job.weights.columns % kCodesInStep, kCodesInRun)),
        scales_(reinterpret_cast<float*>(scratch)),
        offsets_(scales_ + parameter_vectors(job.weights) * kWidth),
        group_of_run_(reinterpret_cast<int32_t*>(offsets_ + (offsets_ - scales_))),
        spare_row_(reinterpret_cast<uint8_t*>(group_of_run_ + steps_ * kWidth)) {
    const int64_t runs_in_group = ceil_div(job.weights.block_columns, kCodesInRun);
    dot_ = runs_in_group == 1 ? &FewRows::dot_rows<Scales::ForRuns>
                              : &FewRows::dot_rows<Scales::ForGroups>;
    // Whole rows never call for short runs of integers.
    if constexpr (kCodesInRun == kRun || std::is_same_v<Fields, TableFields>) {
      if (reader_.groups == 1) dot_ = &FewRows::dot_rows<Scales::ForRow>;
    }
    if (reader_.groups == 1 || runs_in_group == 1) return;
    for (int64_t run = 0, group = 0, left = runs_in_group; run < steps_ * kWidth; ++run, --left) {
      if (left == 0) ++group, left = runs_in_group;
      group_of_run_[run] = group;
    }
  }

  // So many parameters for a whole task would leave the first cache before they were used.
  bool reads_each_row() const { return reader_.groups >= 128; }

  void run(int64_t first) const {
    const int count = lesser<int64_t>(job_.weights.rows - first, kWidth);
    if (!reads_each_row()) reader_.read_rows(first, count, scales_, offsets_);
    F totals[kFewRows];
    (this->*dot_)(first, count, totals);
    write_outputs(job_, totals, 1, 0, job_.rows, first, count);
  }

  // A row is read in whole vectors, or whole steps if it is spread. What follows it meets zeros,
  // but must be there to read.
  TORCHQ_INLINE const uint8_t* readable_row(int64_t row) const {
    const uint8_t* codes = job_.weights.codes + row * row_bytes_;
    if ((job_.weights.rows - row) * row_bytes_ >= read_bytes_) return codes;
    return static_cast<const uint8_t*>(memcpy(spare_row_, codes, row_bytes_));
  }

  template <Scales kind>
  void dot_rows(int64_t first, int count, F* totals) const {
    const InputStep* input = reinterpret_cast<const InputStep*>(job_.arranged);
    const int rows = job_.rows;
    const bool each_row = kind != Scales::ForRow && reads_each_row();
    F lanes[kFewRows][kWidth];
    for (int r = 0; r < count; ++r) {
      if (kind != Scales::ForRow) reader_.prefetch_row(first + kWidth + r);
      if (each_row) reader_.read_rows(first + r, 1, scales_, offsets_);
      const uint8_t* codes = readable_row(first + r);
#pragma GCC unroll 1
      for (int row = 0; row < rows; ++row) {
        lanes[row][r] = dot<kind>(codes, input + row * steps_, each_row ? 0 : r * reader_.groups);
      }
    }
    for (int row = 0; row < rows; ++row) {
      for (int r = count; r < kWidth; ++r) lanes[row][r] = F{};
      totals[row] = sum_neighbours<kWidth>(lanes[row]);
    }
  }

  template <Scales kind>
  TORCHQ_INLINE F dot(const uint8_t* codes, const InputStep* input, int64_t first_group) const {
    const bool has_offsets = reader_.has_offsets;
    const auto scaled = [&](int64_t step, F sums) TORCHQ_INLINE_LAMBDA {
      const auto for_runs = [&](const float* row) TORCHQ_INLINE_LAMBDA {
        if constexpr (kind == Scales::ForRow) return splat(*row);
        if constexpr (kind == Scales::ForRuns) return load(row + step * kWidth);
        const int32_t* groups = group_of_run_ + step * kWidth;
        return look_up(row + groups[0], load_raw(groups, Whole{}) - groups[0]);
      };
      sums *= for_runs(scales_ + first_group);
      if (has_offsets)
        sums = multiply_add(for_runs(offsets_ + first_group), input[step].sums, sums);
      return kInteger ? sums * input[step].scales : sums;
    };

    if constexpr (kSpreads) {
      return sum_spread_steps(codes, input, scaled);
    } else {
      return sum_steps(codes, input, scaled);
    }
  }

  template <class Scaled>
  TORCHQ_INLINE F sum_spread_steps(const uint8_t* codes, const InputStep* input,
                                   Scaled scaled) const {
    const Fields fields = fields_;
    F total{}, sums[kStepsAtOnce] = {};
    for (int64_t first = 0;; first += kStepsAtOnce) {
      prefetch_codes<kStepsAtOnce * kBytesInStep>(codes + first * kBytesInStep);
      I vectors[kStepsAtOnce * kVectorsInStep];
      Fields::template spread<kVectorsInStep>(codes + first * kBytesInStep, vectors);
      // Sums are scaled one turn late, when they are ready, so that nothing queues behind them.
#pragma GCC unroll 2
      for (int s = 0; s < kStepsAtOnce; ++s) {
        if (first > 0) total += scaled(first - kStepsAtOnce + s, sums[s]);
        sums[s] =
            sum_runs(input[first + s], kVectorsInStep, [&](int v, auto& out) TORCHQ_INLINE_LAMBDA {
              fields.split(vectors[s * kVectorsInStep + v], out);
            });
      }
      if (first + kStepsAtOnce == steps_) break;
    }
#pragma GCC unroll 2
    for (int s = 0; s < kStepsAtOnce; ++s) {
      const int64_t step = steps_ - kStepsAtOnce + s;
      total += first_lanes(scaled(step, sums[s]), (whole_steps_ - step) * kWidth + last_runs_);
    }
    return total;
  }

  template <class Scaled>
  TORCHQ_INLINE F sum_steps(const uint8_t* codes, const InputStep* input, Scaled scaled) const {
    const Fields fields = fields_;
    F total{};
    for (int64_t step = 0; step < whole_steps_; ++step, codes += kBytesInStep) {
      prefetch_codes<kBytesInStep>(codes);
      total += scaled(
          step, sum_runs(input[step], kVectorsInStep, [&](int v, auto& out) TORCHQ_INLINE_LAMBDA {
            fields.split(load_vector<I>(codes + v * sizeof(I)), out);
          }));
    }
    if (last_runs_ == 0) return total;

    const int bytes = row_bytes_ - whole_steps_ * kBytesInStep;
    const auto split = [&](int v, auto& out) TORCHQ_INLINE_LAMBDA {
      prefetch_codes<sizeof(I)>(codes + v * sizeof(I));
      I vector = load_vector<I>(codes + v * sizeof(I));
      if constexpr (Fields::kHasNan) {
        const Bytes position = Bytes(lane_indices() * 0x04040404 + 0x03020100);
        vector &= I(position < static_cast<uint8_t>(lesser<int>(bytes - v * sizeof(I), sizeof(I))));
      }
      fields.split(vector, out);
    };
    const F sums = sum_runs(input[whole_steps_], ceil_div(bytes, sizeof(I)), split);
    return total + first_lanes(scaled(whole_steps_, sums), last_runs_);
  }

  const LinearJob& job_;
  const Fields fields_;
  const GroupReader reader_;
  const int64_t row_bytes_, steps_, read_bytes_, whole_steps_;
  const int last_runs_;
  float *const scales_, *const offsets_;
  int32_t* const group_of_run_;
  uint8_t* const spare_row_;
  void (FewRows::*dot_)(int64_t, int, F*) const;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
