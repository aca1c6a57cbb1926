// A strip's parameters, laid out for the vector loops.
#pragma once

#include "cpu/kernels/memory.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Spreading writes whole vectors, which may overshoot the last slot.
constexpr int kSlotCapacity = kMaxSlots + 5 * kWidestVector;

template <class T>
void read_zero_points(const Parameters& parameters, int64_t first, int count, T* to) {
  if (parameters.zero_point.data && !is_floating(parameters.zero_point.dtype)) {
    return read(parameters.zero_point + first, count, to);
  }
  const double qmin = parameters.qtype.qmin(), qmax = parameters.qtype.qmax();
  if (!parameters.zero_point.data) {
    return fill(to, count, static_cast<T>(steps_of(parameters.shared_zero_point, qmin, qmax)));
  }
  double unrounded[kMaxSlots];
  read(parameters.zero_point + first, count, unrounded);
  for (int i = 0; i < count; ++i) to[i] = static_cast<T>(steps_of(unrounded[i], qmin, qmax));
}

// One vector's parameters. `low` and `high` are the values of the end codes.
struct Lanes {
  F scale, reciprocal, residual, zero_point, low, high;
  I integer_zero_point;
};

class Grid {
 public:
  enum class Use { Encode, Decode };

  // Tasks that follow one another often share their strip, and then share this work too.
  void prepare(const Parameters& parameters, const Strip& strip, Use use) {
    if (strip.first == prepared_) return;
    prepared_ = strip.first;
    if (strip.spread && strip.block > 1) {
      float blocks[kMaxSlots];
      read(parameters.scale + strip.first, strip.blocks, blocks);
      spread(strip, blocks, scale_);
      read_zero_points(parameters, strip.first, strip.blocks, blocks);
      spread(strip, blocks, zero_point_);
    } else {
      read(parameters.scale + strip.first, strip.blocks, scale_);
      read_zero_points(parameters, strip.first, strip.blocks, zero_point_);
    }
    const int slots = strip.slots();
    if (strip.repeats > 1) {
      for (int i = strip.columns; i < slots; ++i) {
        scale_[i] = scale_[i - strip.columns];
        zero_point_[i] = zero_point_[i - strip.columns];
      }
    }
    fill(scale_ + slots, kWidestVector, 1.0f);
    fill(zero_point_ + slots, kWidestVector, 0.0f);
    ordinary_ = use == Use::Encode ? derive(parameters.qtype, slots) : zero_points_fit(slots);
  }

  // Whether the vector loops are exact for these parameters.
  bool ordinary() const { return ordinary_; }

  TORCHQ_INLINE Lanes of_block(int block) const {
    return {splat(scale_[block]),
            splat(reciprocal_[block]),
            splat(residual_[block]),
            splat(zero_point_[block]),
            splat(low_[block]),
            splat(high_[block]),
            splat(integer_zero_point_[block])};
  }

  TORCHQ_INLINE Lanes of_columns(int first) const {
    return {load(scale_ + first),
            load(reciprocal_ + first),
            load(residual_ + first),
            load(zero_point_ + first),
            load(low_ + first),
            load(high_ + first),
            load_raw(integer_zero_point_ + first, Whole{})};
  }

 private:
  static void spread(const Strip& strip, const float* blocks, float* columns) {
    const int block = strip.block;
    for (int b = 0; b < strip.blocks; ++b) {
      for (int i = 0; i < block; i += kWidth) store(columns + b * block + i, splat(blocks[b]));
    }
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

  bool zero_points_fit(int slots) const {
    I fit = splat(-1);
    for (int i = 0; i < slots; i += kWidth) {
      fit &= (load(zero_point_ + i) > -0x1p24f) & (load(zero_point_ + i) < 0x1p24f);
    }
    return all(fit);
  }

  alignas(64) float scale_[kSlotCapacity], reciprocal_[kSlotCapacity], residual_[kSlotCapacity],
      zero_point_[kSlotCapacity], low_[kSlotCapacity], high_[kSlotCapacity];
  alignas(64) int32_t integer_zero_point_[kSlotCapacity];
  int64_t prepared_ = -1;
  bool ordinary_ = false;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
