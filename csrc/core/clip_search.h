// Searches for the parameters that give a block the least weighted squared error.
//
// A trial rounds the block on one grid, and then moves the grid to fit those codes by least
// squares.
#pragma once

#include "core/searches.h"

namespace torchq {

template <class V>
struct Fit {
  V scale, offset, error;
};

// For values of magnitude up to 1. `Grid` has level(ratio), and spans `top` steps or levels.
template <bool offsets, class V, class Grid>
class BlockSearch {
 public:
  TORCHQ_INLINE BlockSearch(const V* values, const float* importance, int64_t count,
                            const Grid& grid, float top)
      : values_(values), importance_(importance), count_(count), grid_(grid), top_(top) {
    for (int64_t i = 0; i < count; ++i) total_ += importance[i], mean_ += values[i] * importance[i];
    mean_ /= total_;
    best_ = {V{} + 1 / top, V{}, V{} + bit_cast<float>(0x7f800000u)};
  }

  // `nudge` is how far, as a share of the range, an end must move to change many codes.
  TORCHQ_INLINE Fit<V> run(float nudge) {
    constexpr int kCoarse = 8, kFine = 49, kRepeats = 3;
    Fit<V> coarse = best_;
    TORCHQ_KEEP_LOOP
    for (int i = -kCoarse; i < kFine + kRepeats; ++i) {
      Fit<V> trial = best_;
      if (i == 0) coarse = best_;
      if (i < 0) {
        const float kept = 1 - (i + kCoarse) * 0.08f;
        trial.scale = V{} + kept / top_, trial.offset = offsets ? mean_ * (1 - kept) : V{};
      } else if (i < kFine) {
        const float low = offsets ? (i / 7 - 3) * nudge : 0;
        const float high = offsets ? (i % 7 - 3) * nudge : (i - 24) * nudge / 5;
        trial.scale = coarse.scale * (1 + high - low);
        trial.offset = coarse.offset + coarse.scale * (top_ * low);
      }
      attempt(trial.scale, trial.offset);
    }
    return best_;
  }

 private:
  // Fits the residuals and not the values, about the mean, so that the sums don't cancel.
  TORCHQ_INLINE void attempt(V scale, V offset) {
    const V inverse = 1 / scale, centre = offsets ? (mean_ - offset) * inverse : V{};
    V q{}, qq{}, r{}, qr{}, rr{};
    for (int64_t i = 0; i < count_; ++i) {
      const V ratio = (values_[i] - offset) * inverse, level = grid_.level(ratio);
      const V residual = ratio - level, centred = level - centre;
      const V weighted = centred * importance_[i], missed = residual * importance_[i];
      qq += weighted * centred, qr += weighted * residual, rr += missed * residual;
      if constexpr (offsets) q += weighted, r += missed;
    }
    const V spread = qq - q * q / total_, slope = (qr - q * r / total_) / spread;
    const V stretch = ((spread > 0) & (magnitude_of(slope) < 0.5f)) ? slope : V{};
    const V shift = (r - stretch * q) / total_;
    const V error = (rr - stretch * qr - shift * r) * (scale * scale);
    const auto better = error < best_.error;
    best_.scale = better ? scale * (1 + stretch) : best_.scale;
    best_.offset = better ? offset + scale * (shift - stretch * centre) : best_.offset;
    best_.error = better ? error : best_.error;
  }

  const V* const values_;
  const float* const importance_;
  const int64_t count_;
  const Grid grid_;
  const float top_;
  float total_ = 0;
  V mean_{};
  Fit<V> best_;
};

// Scales the values in place. With offsets, the grid runs from 0 and the caller moves it to qmin.
template <class Memory, class V>
TORCHQ_INLINE Fit<V> search_block(const ClipSearchArgs& args, V* values, const float* importance,
                                  int64_t count) {
  V low = values[0], high = low;
  for (int64_t i = 0; i < count; ++i) low = lesser(low, values[i]), high = greater(high, values[i]);
  // Halves keep the widest range finite.
  const V origin = args.offsets ? low : V{};
  const V half = args.offsets ? high / 2 - low / 2 : greater(-low, high) / 2;
  for (int64_t i = 0; i < count; ++i)
    values[i] = half > 0 ? (values[i] / 2 - origin / 2) / half : V{};

  using Levels = AnyLevels<Memory>;
  const QType& qtype = args.qtype;
  const float top = args.offsets ? 2 * qtype.half_levels() - 1 : qtype.half_levels() - 1;
  const Steps<V> steps{args.offsets ? V{} : V{} - (top + 1), V{} + top};
  const float nudge = 0.25f / greater(top, 3.0f);
  // A k-quant's scale may be negative, which gives the other side the grid's longer end.
  const int signs = qtype.is_k_quant && !args.offsets ? 2 : 1;
  Fit<V> fit{};
  TORCHQ_KEEP_LOOP
  for (int sign = 0; sign < signs; ++sign) {
    for (int64_t i = 0; sign && i < count; ++i) values[i] = -values[i];
    const Fit<V> own =
        args.offsets
            ? BlockSearch<true, V, Steps<V>>(values, importance, count, steps, top).run(nudge)
        : qtype.is_integer()
            ? BlockSearch<false, V, Steps<V>>(values, importance, count, steps, top).run(nudge)
            : BlockSearch<false, V, Levels>(values, importance, count, Levels(qtype), qtype.largest)
                  .run(0.04f);
    if (sign) {
      fit.scale = own.error < fit.error ? -own.scale : fit.scale;
    } else {
      fit = own;
    }
  }
  return {fit.scale * 2 * half, origin + fit.offset * 2 * half, fit.error};
}

}  // namespace torchq
