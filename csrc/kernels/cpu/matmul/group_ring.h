// The scales and offsets of one vector of outputs, for the kernels for few input rows.
#pragma once

#include "kernels/cpu/matmul/segments.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Has an output in each lane. The groups are transposed a little
// before they are needed, so that no long pause leaves memory idle.
class GroupRing {
 public:
  static int64_t scratch_bytes(const WeightMatrix& weights) {
    return 2 * (weights.groups() + 1) * sizeof(F);
  }

  GroupRing(const GroupReader& reader, uint8_t* scratch)
      : reader_(reader),
        by_row_(reinterpret_cast<float*>(scratch)),
        stride_((reader.groups + 1) * kWidth),
        can_read_stored_(reader.groups > 1 && reader.has_plain_halves()) {
    if (!reader.has_offsets) memset(offsets_, 0, lesser<int64_t>(reader.groups, kSize) * sizeof(F));
  }

  TORCHQ_NOINLINE void start(int64_t first_row, int count) {
    first_row_ = first_row, ready_ = 0;
    reads_stored_ = can_read_stored_ && count == kWidth;
    if (reads_stored_) return;
    if (count < kWidth) memset(by_row_, 0, 2 * stride_ * sizeof(float));
    reader_.read_rows(first_row, count, by_row_, by_row_ + stride_);
    reader_.prefetch_rows(first_row + (reader_.groups == 1 ? 4 : 1) * kWidth, kWidth);
  }

  TORCHQ_INLINE void read_up_to(int64_t end) {
    for (end = lesser(end, reader_.groups); ready_ < end; ready_ += kWidth) read_more();
  }

  TORCHQ_INLINE const F& scale(uint64_t group) const { return scales_[group % kSize]; }
  TORCHQ_INLINE const F& offset(uint64_t group) const { return offsets_[group % kSize]; }

 private:
  static constexpr int kSize = 2 * kLongestChunk / kShortRun;

  TORCHQ_NOINLINE void read_more() {
    const int64_t groups = reader_.groups;
    F *const scales = scales_ + ready_ % kSize, *const offsets = offsets_ + ready_ % kSize;
    if (reads_stored_) return reader_.read_stored(first_row_, ready_, scales, offsets);
    for (int kind = 0; kind < 1 + reader_.has_offsets; ++kind) {
      const float* const from = by_row_ + kind * stride_ + ready_;
      F* const to = kind == 0 ? scales : offsets;
      if (groups == 1) *to = load(from);
      for (int g = 0; groups > 1 && g < lesser<int64_t>(groups - ready_, kWidth); g += 4)
        load_transposed(from + g, groups * sizeof(float), *reinterpret_cast<F(*)[4]>(to + g));
    }
  }

  F scales_[kSize], offsets_[kSize];
  const GroupReader& reader_;
  float* const by_row_;
  const int64_t stride_;
  const bool can_read_stored_;
  bool reads_stored_ = false;
  int64_t first_row_ = 0, ready_ = 0;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
