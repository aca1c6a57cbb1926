// The layers that carry a state from token to token. A job is some tokens of one sequence, for the
// part of the state that one task owns. It changes that part in place.
#pragma once

#include "core/dtype.h"

namespace torchq::cpu {

// A line of floats for each token.
struct TokenRows {
  float* data;
  int64_t stride;

  TORCHQ_INLINE float* operator[](int64_t token) const { return data + token * stride; }
};

constexpr int kMostTaps = 16;

// A causal depthwise convolution.
struct ShortConvolutionJob {
  TokenRows input, output;
  TokenRows filters;  // a line for each tap, the oldest first
  Array state;        // the latest inputs, as [channels][kept], the oldest first; absent for zeros
  int64_t tokens, channels, taps, kept;
};

// For some columns of one head's state S, which is [key_width][state_stride]:
//
//   S = decay * S;   S += key ⊗ rate * (value - keyᵀ S);   output = queryᵀ S
struct DeltaRuleJob {
  TokenRows query, key, value, decay, rate, output;
  float* state;
  int64_t tokens, key_width, columns, state_stride;
  bool has_one_decay;  // for all of the key's channels
};

// For some lines of one head's state S, which is [lines][size]:
//
//   S = exp(step * rates) * S + (step * input) ⊗ writing;   output = S reading
struct StateSpaceJob {
  TokenRows input, step, writing, reading, output;
  const float* rates;
  float* state;
  int64_t tokens, lines, size;
  bool has_one_rate;  // for all of a line
};

}  // namespace torchq::cpu
