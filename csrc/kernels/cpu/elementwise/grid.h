// A strip's parameters, laid out for the vector loops.
#pragma once

#include "kernels/cpu/elementwise/parameters.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Spreading writes whole vectors, which may overshoot the last slot.
constexpr int kSlotCapacity = kMaxSlots + 5 * kWidestVector;

// One vector's parameters. `low` and `high` are the values of the end codes. For requantize,
// `offset` and `source_scale` are the input's zero point and scale. For a block format,
// `reciprocal` is the multiplier.
struct Lanes {
  F scale, reciprocal, residual, zero_point, offset, source_scale, low, high;
  I integer_zero_point;
};

class Grid {
 public:
  enum class Use { Encode, Decode };

  // `source` is null except for requantize.
  Grid(const Parameters& parameters, const Parameters* source, Dtype input, Use use)
      : parameters_(parameters),
        source_(source),
        use_(use),
        // float32 rounds an int32 code, and must not round its difference again.
        zero_point_limit_(input == Dtype::I32 ? 1 : 0x1p24f) {}

  // Tasks that follow one another often share their strip, and then share this work too.
  TORCHQ_INLINE void prepare(const Strip& strip) {
    if (strip.first != prepared_) read_strip(strip);
  }

  // Whether the vector loops are exact for these parameters.
  bool ordinary() const { return ordinary_; }

  TORCHQ_INLINE Lanes of_block(int block) const {
    return {
        splat(scale_[block]),      splat(reciprocal_[block]), splat(residual_[block]),
        splat(zero_point_[block]), splat(offset_[block]),     splat(source_scale_[block]),
        splat(low_[block]),        splat(high_[block]),       splat(integer_zero_point_[block])};
  }

  TORCHQ_INLINE Lanes of_columns(int first) const {
    return {load(scale_ + first),
            load(reciprocal_ + first),
            load(residual_ + first),
            load(zero_point_ + first),
            load(offset_ + first),
            load(source_scale_ + first),
            load(low_ + first),
            load(high_ + first),
            load_raw(integer_zero_point_ + first, Whole{})};
  }

 private:
  TORCHQ_NOINLINE void read_strip(const Strip& strip) {
    prepared_ = strip.first;
    const int slots = strip.slots();
    lay_out(read_scales<float>, parameters_, strip, scale_, 1);
    const QType& qtype = parameters_.qtype;
    if (qtype.is_integer() || slots > cleared_) {
      lay_out(read_zero_points<float>, parameters_, strip, zero_point_, 0);
    }
    if (source_) {
      lay_out(read_scales<float>, *source_, strip, source_scale_, 1);
      lay_out(read_zero_points<float>, *source_, strip, offset_, 0);
    } else if (parameters_.offset.is_given || slots > cleared_) {
      lay_out(read_offsets<float>, parameters_, strip, offset_, kNoOffset);
      cleared_ = slots;
    }
    if (qtype.is_integer()) {
      ordinary_ = use_ == Use::Decode ? fit(zero_point_, slots)
                                      : derive(qtype, slots) && (!source_ || fit(offset_, slots));
    } else if (qtype.is_block_format() && use_ == Use::Encode) {
      lay_out(read_multipliers<float>, parameters_, strip, reciprocal_, 1);
    }
  }

  // `padding` fills the vector after the last slot.
  template <class Read>
  static TORCHQ_INLINE void lay_out(Read read, const Parameters& parameters, const Strip& strip,
                                    float* slots, float padding) {
    if (strip.spread && strip.block > 1) {
      float blocks[kMaxSlots];
      read(parameters, strip.first, strip.blocks, blocks);
      const int block = strip.block;
      for (int b = 0; b < strip.blocks; ++b) {
        for (int i = 0; i < block; i += kWidth) store(slots + b * block + i, splat(blocks[b]));
      }
    } else {
      read(parameters, strip.first, strip.blocks, slots);
    }
    if (strip.repeats > 1) {
      for (int i = strip.columns; i < strip.slots(); ++i) slots[i] = slots[i - strip.columns];
    }
    fill(slots + strip.slots(), kWidestVector, padding);
  }

  static TORCHQ_INLINE bool all(I condition) {
    int32_t result = -1;
    for (int lane = 0; lane < kWidth; ++lane) result &= condition[lane];
    return result != 0;
  }

  bool derive(const QType& qtype, int slots) {
    const float qmin = qtype.qmin(), qmax = qtype.qmax();
    I ordinary = splat(-1);
    for (int i = 0; i < slots; i += kWidth) {
      const F scale = load(scale_ + i), zero_point = load(zero_point_ + i);
      ordinary &= (scale >= kLeastOrdinaryScale) & (scale <= kGreatestOrdinaryScale);
      store(reciprocal_ + i, 1.0f / scale);
#ifdef TORCHQ_X86
      store(residual_ + i, reciprocal_residual(scale, 1.0f / scale, fused_multiply_add));
#endif
      store(low_ + i, (qmin - zero_point) * scale);
      store(high_ + i, (qmax - zero_point) * scale);
      store_raw(integer_zero_point_ + i, nearest_int(zero_point), Whole{});
    }
    return all(ordinary);
  }

  bool fit(const float* zero_points, int slots) const {
    I fit = splat(-1);
    for (int i = 0; i < slots; i += kWidth) {
      fit &= (load(zero_points + i) > -zero_point_limit_) &
             (load(zero_points + i) < zero_point_limit_);
    }
    return all(fit);
  }

  const Parameters& parameters_;
  const Parameters* const source_;
  const Use use_;
  const float zero_point_limit_;
  alignas(64) float scale_[kSlotCapacity], reciprocal_[kSlotCapacity], residual_[kSlotCapacity],
      zero_point_[kSlotCapacity], offset_[kSlotCapacity],
      source_scale_[kSlotCapacity], low_[kSlotCapacity], high_[kSlotCapacity];
  alignas(64) int32_t integer_zero_point_[kSlotCapacity];
  int64_t prepared_ = -1;
  int cleared_ = 0;  // slots that hold the stand-ins for absent parameters
  bool ordinary_ = true;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
