// Reads the parameters of up to kMaxSlots blocks as numbers of type T.
#pragma once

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

template <class T>
void read_scales(const Parameters& parameters, int64_t first, int count, T* to) {
  if (parameters.qtype.is_block_format()) {
    return read_block_scales<T, &BlockScale<T>::scale>(parameters, first, count, to);
  }
  read_or_share(parameters.scale, first, count, to);
}

template <class T>
void read_offsets(const Parameters& parameters, int64_t first, int count, T* to) {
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
