// GPTQ's inner loop: rounds a column at a time, and moves the later ones to make up for it.
#pragma once

#include "core/searches.h"

namespace torchq {

template <class Memory, class Rows>
TORCHQ_INLINE void round_columns_of(const ColumnArgs& args, Rows rows) {
  using V = typename Rows::Value;
  using T = typename Ieee<V>::Scalar;
  const auto line = [&](Array array, int index) TORCHQ_INLINE_LAMBDA {
    return static_cast<T*>(array.data) + index * args.rows;
  };
  const QType& qtype = args.qtype;
  const int64_t zero_point = args.offset.data ? 0 : symmetric_zero_point(qtype);
  const Steps<V> steps{V{} + static_cast<T>(qtype.qmin() - zero_point),
                       V{} + static_cast<T>(qtype.qmax() - zero_point)};
  const AnyLevels<Memory, T> levels(qtype);
  V targets[kMostRoundedColumns];
  for (int i = 0; i < args.count; ++i) targets[i] = rows.read(line(args.targets, i));
  for (int i = 0; i < args.count; ++i) {
    const V scale = rows.read(line(args.scale, i));
    const V offset = args.offset.data ? rows.read(line(args.offset, i)) : V{};
    const V ratio = (targets[i] - offset) / scale;
    const V level = qtype.is_integer() ? steps.level(ratio) : levels.level(ratio);
    const V rounded = magnitude_of(scale) > 0 ? level * scale + offset : V{};
    rows.write(line(args.rounded, i), rounded);
    const V error = rows.read(line(args.columns, i)) - rounded;
    const T* const shares = static_cast<const T*>(args.shares.data) + i * args.count;
    for (int later = i + 1; later < args.count; ++later) targets[later] += error * shares[later];
  }
}

}  // namespace torchq
