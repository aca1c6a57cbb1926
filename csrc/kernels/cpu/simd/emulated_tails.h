// Partial loads and stores through a buffer, for instruction sets that have no masks.
#pragma once

namespace torchq::cpu::TORCHQ_ISA {

// Copies less than a vector of T in fixed-size moves: a call would spill every vector register.
template <class T, unsigned piece = kWidth / 2>
TORCHQ_INLINE void copy_short(void* to, const void* from, unsigned count) {
  const unsigned done = (count & (kWidth - 2 * piece)) * sizeof(T);
  if (count & piece) {
    memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece * sizeof(T));
  }
  if constexpr (piece > 1) copy_short<T, piece / 2>(to, from, count);
}

template <class T>
TORCHQ_INLINE auto load_raw(const T* from, int count) {
  T buffer[kWidth] = {};
  copy_short<T>(buffer, from, count);
  return load_raw(buffer, Whole{});
}

template <class T>
TORCHQ_INLINE void store_raw(T* to, I value, int count) {
  T buffer[kWidth];
  store_raw(buffer, value, Whole{});
  copy_short<T>(to, buffer, count);
}

}  // namespace torchq::cpu::TORCHQ_ISA
