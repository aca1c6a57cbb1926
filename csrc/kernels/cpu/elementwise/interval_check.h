// Validates scales and zero points before any output is written.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class T>
int64_t first_outside_in(const IntervalCheck& check, int64_t first, int64_t end) {
  const T low = check.low, high = check.high;
  for (; first < end; first += kMaxSlots) {
    const int count = lesser<int64_t>(end - first, kMaxSlots);
    T values[kMaxSlots];
    read(check.values + first, count, values);
    const auto inside = [&](int i) { return (values[i] >= low) & (values[i] <= high); };
    int passed = 0;
    for (int i = 0; i < count; ++i) passed += inside(i);
    if (passed == count) continue;
    int i = 0;
    while (inside(i)) ++i;
    return first + i;
  }
  return end;
}

int64_t first_outside(const IntervalCheck& check, int64_t first, int64_t end) {
  return (check.float64 ? first_outside_in<double> : first_outside_in<float>)(check, first, end);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
