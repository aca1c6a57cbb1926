// Runs the searches of core/searches.h, with a row in each lane.
#pragma once

#include "core/clip_search.h"
#include "core/column_rounding.h"
#include "core/trellis_search.h"
#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// As OneRow. Count is int or Whole.
template <class Count>
struct VectorOfRows {
  using Value = F;

  TORCHQ_INLINE F read(const float* line) const { return load(line + first, lanes); }
  TORCHQ_INLINE I read(const uint8_t* line) const { return load_raw(line + first, lanes); }
  TORCHQ_INLINE void write(float* line, F value) const { store(line + first, value, lanes); }
  TORCHQ_INLINE void write(uint8_t* line, I value) const { store_raw(line + first, value, lanes); }

  int64_t first;
  Count lanes;
};

template <class Visit>
TORCHQ_INLINE void for_each_vector_of_rows(int64_t row, int64_t end, Visit visit) {
  for (; row + kWidth <= end; row += kWidth) visit(VectorOfRows<Whole>{row, {}});
  if (row < end) visit(VectorOfRows<int>{row, static_cast<int>(end - row)});
}

void search_clips(const ClipSearchArgs& args, int64_t first_row, int64_t end_row,
                  uint8_t* scratch) {
  F* values = reinterpret_cast<F*>(scratch);
  const int64_t groups = ceil_div(args.columns, args.block);
  for (int64_t row = first_row; row < end_row; row += kWidth) {
    const int lanes = lesser<int64_t>(end_row - row, kWidth);
    for (int64_t group = 0, column = 0; group < groups; ++group, column += args.block) {
      const int64_t count = lesser(args.columns - column, args.block);
      for (int lane = 0; lane < kWidth; ++lane) {
        const float* source = args.matrix + (row + lesser(lane, lanes - 1)) * args.columns + column;
        for (int64_t i = 0; i < count; ++i) values[i][lane] = source[i];
      }
      const Fit<F> fit = search_block<Memory>(args, values, args.importance + column, count);
      for (int lane = 0; lane < lanes; ++lane) {
        args.scale[(row + lane) * groups + group] = fit.scale[lane];
        args.bottom[(row + lane) * groups + group] = fit.offset[lane];
      }
    }
  }
}

void round_columns(const ColumnArgs& given, int64_t row, int64_t end) {
  const ColumnArgs args = given;
  if (args.targets.dtype == Dtype::F64) {
    for (; row < end; ++row) round_columns_of<Memory>(args, OneRow<double>{row});
  }
  for_each_vector_of_rows(
      row, end, [&](auto rows) TORCHQ_INLINE_LAMBDA { round_columns_of<Memory>(args, rows); });
}

void search_trellis(const TrellisArgs& given, int64_t row, int64_t end) {
  const TrellisArgs args = given;
  for_each_vector_of_rows(row, end,
                          [&](auto rows) TORCHQ_INLINE_LAMBDA { search_trellis_of(args, rows); });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
