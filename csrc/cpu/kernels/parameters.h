// Reads the parameters of up to kMaxSlots blocks as numbers of type T.
#pragma once

#include "cpu/kernels/memory.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class T>
void read_or_share(Array array, double shared, int64_t first, int count, T* to) {
  if (!array.data) return fill(to, count, static_cast<T>(shared));
  read(array + first, count, to);
}

template <class T, T BlockScale<T>::* member>
void read_block_scales(const Parameters& parameters, int64_t first, int count, T* __restrict to) {
  int32_t bytes[kMaxSlots];
  read_or_share(parameters.scale, parameters.shared_scale, first, count, bytes);
  read_or_share(parameters.zero_point, parameters.shared_zero_point, first, count, to);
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
  read_or_share(parameters.scale, parameters.shared_scale, first, count, to);
}

template <class T>
void read_offsets(const Parameters& parameters, int64_t first, int count, T* to) {
  if (!parameters.offsets) return fill<T>(to, count, kNoOffset);
  read_or_share(parameters.zero_point, parameters.shared_zero_point, first, count, to);
}

template <class T>
void read_zero_points(const Parameters& parameters, int64_t first, int count, T* to) {
  if (parameters.offsets || !parameters.qtype.is_integer()) return fill(to, count, T{});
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

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
