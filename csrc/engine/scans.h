// Adds the layers of kernels/cpu/scans.h to a schedule. Each state has a part for each sequence,
// and each output is dense.
#pragma once

#include "engine/kv_cache.h"

namespace torchq::cpu {

struct ShortConvolution {
  Heads input;           // one head
  const float* filters;  // [taps][channels]
  Array state;           // [sequences][channels][kept], or absent
  int64_t channels, taps, kept;
};

// Adjacent heads share a head of the queries and keys.
struct DeltaRule {
  Heads query, key, value, decay, rate;
  float* state;  // [sequences][heads][key_width][value_width]
  int64_t heads, key_heads, key_width, value_width;
  bool has_one_decay;
};

// Adjacent heads share a group of `writing` and `reading`.
struct StateSpace {
  Heads input, step, writing, reading;
  const float* rates;  // [heads], or [heads][size]
  float* state;        // [sequences][heads][width][size]
  int64_t heads, groups, width, size;
  bool has_one_rate;
};

// The segments must last until the schedule has run.
TORCHQ_EXPORT void add_scan(Schedule&, std::span<const Segment>, const ShortConvolution&,
                            float* output);
TORCHQ_EXPORT void add_scan(Schedule&, std::span<const Segment>, const DeltaRule&, float* output);
TORCHQ_EXPORT void add_scan(Schedule&, std::span<const Segment>, const StateSpace&, float* output);

}  // namespace torchq::cpu
