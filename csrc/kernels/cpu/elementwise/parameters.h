// Reads the parameters of up to kMaxSlots blocks as numbers of type T.
#pragma once

#include "core/k_quants.h"
#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class T>
void read_or_share(const Parameter& parameter, int64_t first, int count, T* to) {
  if (!parameter.array.data) return fill(to, count, static_cast<T>(parameter.shared));
  read(parameter.array + first, count, to);
}

template <class T, T BlockScale<T>::* member>
TORCHQ_NOINLINE void read_block_scales(const Parameters& parameters, int64_t first, int count,
                                       T* __restrict to) {
  int32_t bytes[kMaxSlots];
  read_or_share(parameters.scale, first, count, bytes);
  read_or_share(parameters.tensor_scale, first, count, to);
  const auto decode = [&](Scaling scaling) TORCHQ_INLINE_LAMBDA {
    for (int i = 0; i < count; ++i) to[i] = BlockScale<T>(scaling, bytes[i], to[i]).*member;
  };
  parameters.qtype.scaling == Scaling::Float8 ? decode(Scaling::Float8)
                                              : decode(Scaling::PowerOfTwo);
}

template <class T>
constexpr auto read_multipliers = read_block_scales<T, &BlockScale<T>::multiplier>;

struct ScalesAndOffsets {
  F scale, offset;
};

// Gives the parameters of some blocks of a k-quant, counted through all its rows. The first is a
// whole number of vectors from the start of a super-block.
template <class Count>
TORCHQ_INLINE ScalesAndOffsets read_super_blocks(const Parameters& p, int64_t first, Count lanes) {
  const bool has_drops = p.qtype.scaling == Scaling::StepsAndDrops, is_short = p.qtype.block == 16;
  const uint16_t* const factors = static_cast<const uint16_t*>(p.tensor_scale.array.data) +
                                  (first >> (3 + is_short) << has_drops);
  const auto spread = [&](int index) TORCHQ_INLINE_LAMBDA {
    uint16_t copies[2 * kWidth];
    store_vector(copies, UnsignedWords{} + factors[index]);
    return load_float16(copies, Whole{});
  };
  const auto factor = [&](int which) TORCHQ_INLINE_LAMBDA {
    const F own = spread(which);
    if (kWidth <= 8 || is_short) return own;
    if constexpr (std::is_same_v<Count, int>) {
      if (lanes <= 8) return own;
    }
    return lane_indices() < 8 ? own : spread(which + 1 + has_drops);
  };
  const void* const counts = p.scale.array.data;
  if (!has_drops) return {load(static_cast<const int8_t*>(counts) + first, lanes) * factor(0), F{}};
  const I both = is_short ? load_raw(static_cast<const uint8_t*>(counts) + first, lanes)
                          : load_raw(static_cast<const int16_t*>(counts) + first, lanes);
  const int shift = drop_shift(p.qtype);
  return {__builtin_convertvector(both & ((1 << shift) - 1), F) * factor(0),
          -(__builtin_convertvector(both >> shift, F) * factor(1))};
}

template <F ScalesAndOffsets::* member, class T>
TORCHQ_NOINLINE void read_k_quant(const Parameters& given, int64_t first, int count, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    const Parameters parameters = given;
    for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(to + i, read_super_blocks(parameters, first + i, lanes).*member, lanes);
    });
  }
}

template <class T>
void read_scales(const Parameters& parameters, int64_t first, int count, T* to) {
  if (parameters.qtype.has_super_blocks()) {
    return read_k_quant<&ScalesAndOffsets::scale>(parameters, first, count, to);
  }
  if (parameters.qtype.is_block_format()) {
    return read_block_scales<T, &BlockScale<T>::scale>(parameters, first, count, to);
  }
  read_or_share(parameters.scale, first, count, to);
}

template <class T>
void read_offsets(const Parameters& parameters, int64_t first, int count, T* to) {
  if (parameters.qtype.scaling == Scaling::StepsAndDrops) {
    return read_k_quant<&ScalesAndOffsets::offset>(parameters, first, count, to);
  }
  read_or_share(parameters.offset, first, count, to);
}

// A floating zero point is rounded to the nearest code.
template <class T>
void read_zero_points(const Parameters& parameters, int64_t first, int count, T* to) {
  const Parameter& zero_point = parameters.zero_point;
  if (!zero_point.is_given) return fill(to, count, static_cast<T>(zero_point.shared));
  if (zero_point.array.data && !is_floating(zero_point.array.dtype)) {
    return read(zero_point.array + first, count, to);
  }
  const double qmin = parameters.qtype.qmin(), qmax = parameters.qtype.qmax();
  if (!zero_point.array.data) {
    return fill(to, count, static_cast<T>(steps_of(zero_point.shared, qmin, qmax)));
  }
  double unrounded[kMaxSlots];
  read(zero_point.array + first, count, unrounded);
  for (int i = 0; i < count; ++i) to[i] = static_cast<T>(steps_of(unrounded[i], qmin, qmax));
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
