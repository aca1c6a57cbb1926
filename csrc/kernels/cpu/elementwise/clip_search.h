// Searches for the parameters that give each block of a matrix the least weighted squared error.
//
// Each lane works on a row of its own, so every instruction set sums in the same order. A trial
// rounds the block on one grid, and then moves the grid to fit those codes by least squares.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

struct Fit {
  F scale, offset, error;
};

// For values of magnitude up to 1. `Grid` has level(ratio), and spans `top` steps or levels.
template <bool offsets, class Grid>
class BlockSearch {
 public:
  BlockSearch(const F* values, const float* importance, int64_t count, const Grid& grid, float top)
      : values_(values), importance_(importance), count_(count), grid_(grid), top_(top) {
    for (int64_t i = 0; i < count; ++i) total_ += importance[i], mean_ += values[i] * importance[i];
    mean_ /= total_;
    best_ = {splat(1 / top), F{}, splat(__builtin_inff())};
  }

  // `nudge` is how far, as a share of the range, an end must move to change many codes.
  Fit run(float nudge) {
    for (int i = 0; i < 8; ++i) {
      const float kept = 1 - i * 0.08f;
      attempt(splat(kept / top_), offsets ? mean_ * (1 - kept) : F{});
    }
    const Fit coarse = best_;
    for (int i = 0; i < 49; ++i) {
      const float low = offsets ? (i / 7 - 3) * nudge : 0;
      const float high = offsets ? (i % 7 - 3) * nudge : (i - 24) * nudge / 5;
      attempt(coarse.scale * (1 + high - low), coarse.offset + coarse.scale * (top_ * low));
    }
    for (int i = 0; i < 3; ++i) attempt(best_.scale, best_.offset);
    return best_;
  }

 private:
  // Fits the residuals and not the values, about the mean, so that the sums don't cancel.
  TORCHQ_NOINLINE void attempt(F scale, F offset) {
    const F inverse = 1 / scale, centre = offsets ? (mean_ - offset) * inverse : F{};
    F q{}, qq{}, r{}, qr{}, rr{};
    for (int64_t i = 0; i < count_; ++i) {
      const F ratio = (values_[i] - offset) * inverse, level = grid_.level(ratio);
      const F residual = ratio - level, centred = level - centre;
      const F weighted = centred * importance_[i], missed = residual * importance_[i];
      qq += weighted * centred, qr += weighted * residual, rr += missed * residual;
      if constexpr (offsets) q += weighted, r += missed;
    }
    const F spread = qq - q * q / total_, slope = (qr - q * r / total_) / spread;
    const F stretch = ((spread > 0) & (magnitude_of(slope) < 0.5f)) ? slope : F{};
    const F shift = (r - stretch * q) / total_;
    const F error = (rr - stretch * qr - shift * r) * (scale * scale);
    const I better = error < best_.error;
    best_.scale = better ? scale * (1 + stretch) : best_.scale;
    best_.offset = better ? offset + scale * (shift - stretch * centre) : best_.offset;
    best_.error = better ? error : best_.error;
  }

  const F* const values_;
  const float* const importance_;
  const int64_t count_;
  const Grid grid_;
  const float top_;
  float total_ = 0;
  F mean_{};
  Fit best_;
};

// Scales the values in place. With offsets, the grid runs from 0 and the caller moves it to qmin.
Fit search_block(const SearchJob& job, F* values, const float* importance, int64_t count) {
  F low = values[0], high = low;
  for (int64_t i = 0; i < count; ++i) low = lesser(low, values[i]), high = greater(high, values[i]);
  // Halves keep the widest range finite.
  const F origin = job.offsets ? low : F{};
  const F half = job.offsets ? high / 2 - low / 2 : greater(-low, high) / 2;
  for (int64_t i = 0; i < count; ++i)
    values[i] = half > 0 ? (values[i] / 2 - origin / 2) / half : F{};

  const QType& qtype = job.qtype;
  const float top = job.offsets ? 2 * qtype.half_levels() - 1 : qtype.half_levels() - 1;
  const Steps<F> steps{job.offsets ? F{} : splat(-top - 1), splat(top)};
  const float nudge = 0.25f / greater(top, 3.0f);
  const Fit fit =
      job.offsets ? BlockSearch<true, Steps<F>>(values, importance, count, steps, top).run(nudge)
      : qtype.is_integer()
          ? BlockSearch<false, Steps<F>>(values, importance, count, steps, top).run(nudge)
          : BlockSearch<false, AnyLevels<Memory>>(values, importance, count,
                                                  AnyLevels<Memory>(qtype), qtype.largest)
                .run(0.04f);
  return {fit.scale * 2 * half, origin + fit.offset * 2 * half, fit.error};
}

void search_rows(const SearchJob& job, int64_t first_row, int64_t end_row, uint8_t* scratch) {
  F* values = reinterpret_cast<F*>(scratch);
  const int64_t groups = ceil_div(job.columns, job.block);
  for (int64_t row = first_row; row < end_row; row += kWidth) {
    const int lanes = lesser<int64_t>(end_row - row, kWidth);
    for (int64_t group = 0, column = 0; group < groups; ++group, column += job.block) {
      const int64_t count = lesser(job.columns - column, job.block);
      for (int lane = 0; lane < kWidth; ++lane) {
        const float* source = job.matrix + (row + lesser(lane, lanes - 1)) * job.columns + column;
        for (int64_t i = 0; i < count; ++i) values[i][lane] = source[i];
      }
      const Fit fit = search_block(job, values, job.importance + column, count);
      for (int lane = 0; lane < lanes; ++lane) {
        job.scale[(row + lane) * groups + group] = fit.scale[lane];
        job.bottom[(row + lane) * groups + group] = fit.offset[lane];
      }
    }
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
