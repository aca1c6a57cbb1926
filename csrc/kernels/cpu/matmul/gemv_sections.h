// Walks through a matrix for the kernels for few input rows, and hands them several rows at a time.
//
// One core gets more from memory when it reads a few distant streams than when it reads one. So the
// rows are cut into *sections*, and a task takes its share of each:
//
//   section 0   | task 0 | task 1 | ...
//   section 1   | task 0 | task 1 | ...
#pragma once

#include "kernels/cpu/matmul/operands.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// What a row's parameters are: floats for the whole row, for each run or for each group of runs, or
// the float16 of each run just as the matrix stores them.
enum class Scales { ForRow, ForRuns, ForGroups, Stored };

// Calls visit with the kind as a constant.
template <class Visit>
TORCHQ_INLINE void with_kind(Scales kind, Visit visit) {
  if (kind == Scales::Stored) return visit(std::integral_constant<Scales, Scales::Stored>{});
  if (kind == Scales::ForRow) return visit(std::integral_constant<Scales, Scales::ForRow>{});
  if (kind == Scales::ForRuns) return visit(std::integral_constant<Scales, Scales::ForRuns>{});
  visit(std::integral_constant<Scales, Scales::ForGroups>{});
}

// How a kernel reads a row. It may read `bytes` of codes and the parameters of `steps` whole steps.
struct RowReading {
  int64_t steps, bytes;
  int codes_in_run;
  float bias, unit;
};

template <int kSections>
class Sections {
 public:
  // One row of each section.
  struct RowSet {
    const uint8_t* codes[kSections];
    const void *scales[kSections], *offsets[kSections];
    Scales kind;
  };

  // Gives each row's product with one row of the input, in lanes that are still to be summed.
  using Dot = void (*)(const Sections&, const RowSet&, int input_row, F* results);

  // A task is kWidth rows in all. `step_bytes` is the size of one step of the arranged input.
  static LinearPlan plan(const LinearArgs& args, const RowReading& reading, int64_t step_bytes,
                         decltype(LinearPlan::arrange) arrange,
                         decltype(LinearPlan::multiply) multiply) {
    const int64_t vectors = 2 * kSections * parameter_vectors(args.weights) + reading.steps;
    return {arrange, multiply, ceil_div(args.weights.rows, kWidth),
            args.rows * reading.steps * step_bytes,
            vectors * int64_t{sizeof(F)} + kSections * reading.bytes};
  }

  TORCHQ_NOINLINE Sections(const LinearJob& job, const RowReading& reading, uint8_t* scratch)
      : job(job),
        reading(reading),
        reader(job.weights, reading.bias, reading.unit),
        group_of_run(reinterpret_cast<int32_t*>(scratch)),
        has_stored_offsets_(job.weights.parameters.offset.is_given),
        has_bias_(reading.bias != 0),
        row_bytes_(job.weights.row_bytes()),
        section_rows_(round_up(job.weights.rows, kWidth) / kSections),
        parameter_stride_(parameter_vectors(job.weights) * kWidth),
        parameters_(reinterpret_cast<float*>(group_of_run + reading.steps * kWidth)),
        spare_rows_(reinterpret_cast<uint8_t*>(parameters_ + 2 * kSections * parameter_stride_)) {
    const int64_t runs_in_group = ceil_div(job.weights.block_columns, reading.codes_in_run);
    kind_ = reader.groups == 1   ? Scales::ForRow
            : runs_in_group == 1 ? Scales::ForRuns
                                 : Scales::ForGroups;
    reads_stored_ = kind_ == Scales::ForRuns && reading.unit == 1 && has_plain_halves(job.weights);
    rows_read_at_once_ = reads_stored_ ? 1 : rows_read_at_once(job.weights);
    if (kind_ != Scales::ForGroups) return;
    for (int64_t run = 0, group = 0, left = runs_in_group; run < reading.steps * kWidth;
         ++run, --left) {
      if (left == 0) ++group, left = runs_in_group;
      group_of_run[run] = group;
    }
  }

  TORCHQ_NOINLINE void multiply(int64_t first_task, int64_t end_task, Dot dot) const {
    const int64_t end = end_task * kWidth / kSections;
    for (int64_t first = first_task * kWidth / kSections; first < end; first += kWidth) {
      const int count = lesser<int64_t>(end - first, kWidth);
      // Another core has usually read the outputs' lines last.
      for (int s = 0; s < kSections && s * section_rows_ + first < job.weights.rows; ++s)
        prefetch_outputs(job, 0, job.rows, s * section_rows_ + first, count);
      F lanes[kFewRows][kWidth][kSections];
      for (int r = 0; r < count; ++r) {
        const RowSet rows = row_set(first, r, count);
        for (int row = 0; row < job.rows; ++row) dot(*this, rows, row, lanes[row][r]);
      }
      for (int s = 0; s < kSections && s * section_rows_ + first < job.weights.rows; ++s) {
        F totals[kFewRows];
#pragma GCC unroll 1
        for (int row = 0; row < job.rows; ++row) {
          F each[kWidth];
          for (int r = 0; r < kWidth; ++r) each[r] = r < count ? lanes[row][r][s] : F{};
          totals[row] = sum_neighbours<kWidth>(each);
        }
        const int64_t output = s * section_rows_ + first;
        write_outputs(job, totals, 1, 0, job.rows, output,
                      lesser<int64_t>(count, job.weights.rows - output));
      }
    }
  }

  // The second cache takes more misses at once than the first, but on AVX2 the first is quicker.
  template <int bytes>
  static TORCHQ_INLINE void prefetch_codes(const uint8_t* codes) {
    kFullBytes ? prefetch<bytes, Cache::Second>(codes, 8192 / kSections)
               : prefetch<bytes>(codes, 1024);
  }

  template <class Visit>
  static TORCHQ_INLINE void for_each(Visit visit) {
#pragma GCC unroll 4
    for (int s = 0; s < kSections; ++s) visit(s);
  }

  // One step's scales or offsets, with a run in each lane.
  template <Scales kind>
  TORCHQ_INLINE F for_runs(const void* row, int64_t step) const {
    const float* floats = static_cast<const float*>(row);
    if constexpr (kind == Scales::ForRow) return splat(*floats);
    if constexpr (kind == Scales::ForRuns) return load(floats + step * kWidth);
    if constexpr (kind == Scales::Stored)
      return load(static_cast<const Float16*>(row) + step * kWidth);
    const int32_t* groups = group_of_run + step * kWidth;
    return look_up(floats + groups[0], load_raw(groups, Whole{}) - groups[0]);
  }

  // Turns each row's sums of one step into scale * sum + offset * Σx.
  TORCHQ_INLINE void scale(const RowSet& rows, int64_t step, F input_sums, F* sums) const {
    with_kind(rows.kind, [&](auto kind) TORCHQ_INLINE_LAMBDA {
      F scales[kSections], offsets[kSections] = {};
      for_each([&](int s) TORCHQ_INLINE_LAMBDA {
        sums[s] *= scales[s] = for_runs<kind>(rows.scales[s], step);
      });
      if (!reader.has_offsets) return;
      if (kind != Scales::Stored || has_stored_offsets_)
        for_each([&](int s)
                     TORCHQ_INLINE_LAMBDA { offsets[s] = for_runs<kind>(rows.offsets[s], step); });
      if (kind == Scales::Stored && has_bias_) {
        for_each([&](int s) TORCHQ_INLINE_LAMBDA {
          offsets[s] = multiply_add(scales[s], splat(reading.bias), offsets[s]);
        });
      }
      for_each([&](int s) TORCHQ_INLINE_LAMBDA {
        sums[s] = multiply_add(offsets[s], input_sums, sums[s]);
      });
    });
  }

  const LinearJob& job;
  const RowReading reading;
  const GroupReader reader;
  int32_t* const group_of_run;

 private:
  static bool has_plain_halves(const WeightMatrix& weights) {
    const Parameters& p = weights.parameters;
    const auto is_half = [](Array array) { return array.data && array.dtype == Dtype::F16; };
    return weights.block_rows == 1 && is_half(p.scale.array) && !p.zero_point.may_be_nonzero() &&
           (!p.offset.is_given || is_half(p.offset.array));
  }

  // Too many parameters would leave the first cache before they were used.
  static int rows_read_at_once(const WeightMatrix& weights) {
    return weights.groups() * kWidth <= 512 ? kWidth : 1;
  }

  // For one section: its rows, the 16 entries that `look_up` reads, and a step of padding.
  static int64_t parameter_vectors(const WeightMatrix& weights) {
    return ceil_div(weights.groups() * rows_read_at_once(weights), kWidth) + 16 / kWidth + 1;
  }

  // Takes row `first + r` of each section. The matrix's last row stands in for any that is missing.
  TORCHQ_INLINE RowSet row_set(int64_t first, int r, int count) const {
    const WeightMatrix& weights = job.weights;
    const int64_t groups = reader.groups, last = (kSections - 1) * section_rows_ + first + r;
    const bool is_stored =
        reads_stored_ && (weights.rows - last) * groups >= reading.steps * kWidth;
    const int among_read = r & (rows_read_at_once_ - 1);
    RowSet set;
    set.kind = is_stored ? Scales::Stored : kind_;
    for (int s = 0; s < kSections; ++s) {
      const int64_t row = lesser(s * section_rows_ + first + r, weights.rows - 1);
      set.codes[s] = weights.codes + row * row_bytes_;
      // What follows a row meets zeros, but must be there to read.
      if ((weights.rows - row) * row_bytes_ < reading.bytes) {
        set.codes[s] = static_cast<uint8_t*>(
            memcpy(spare_rows_ + s * reading.bytes, set.codes[s], row_bytes_));
      }
      if (is_stored) {
        const Parameters& p = weights.parameters;
        set.scales[s] = static_cast<const Float16*>(p.scale.array.data) + row * groups;
        set.offsets[s] = has_stored_offsets_
                             ? static_cast<const Float16*>(p.offset.array.data) + row * groups
                             : nullptr;
        continue;
      }
      float *const scales = parameters_ + 2 * s * parameter_stride_, *const offsets =
                                                                         scales + parameter_stride_;
      set.scales[s] = scales + among_read * groups, set.offsets[s] = offsets + among_read * groups;
      if (among_read != 0) continue;
      const int rows = lesser<int64_t>(lesser(rows_read_at_once_, count), weights.rows - row);
      reader.read_rows(row, rows, scales, offsets);
      reader.prefetch_rows(row + rows_read_at_once_, rows_read_at_once_);
    }
    return set;
  }

  const bool has_stored_offsets_, has_bias_;
  const int64_t row_bytes_, section_rows_, parameter_stride_;
  float* const parameters_;
  uint8_t* const spare_rows_;
  Scales kind_;
  bool reads_stored_;
  int rows_read_at_once_;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
