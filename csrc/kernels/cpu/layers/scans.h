// The jobs of kernels/cpu/scans.h. Each takes all its tokens through a piece of the state that
// stays in the first cache, in their order. So a result doesn't depend on how a text was cut up.
#pragma once

#include "kernels/cpu/layers/activations.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

void short_convolution(const ShortConvolutionJob& job) {
  constexpr int kChannels = 64;
  for (int64_t first = 0; first < job.channels; first += kChannels) {
    const int count = lesser<int64_t>(job.channels - first, kChannels), kept = job.kept;
    float state[kChannels * kMostTaps + kWidth], earlier[kMostTaps][kChannels];
    const Array held = job.state + (job.state.data ? first * kept : 0);
    held.data ? read(held, count * kept, state) : void(memset(state, 0, sizeof(state)));
    for (int k = 0; k < kept; ++k) {
      for (int c = 0; c < count; ++c) earlier[k][c] = state[c * kept + k];
    }
    const auto line = [&](int64_t token) TORCHQ_INLINE_LAMBDA {
      return token < 0 ? earlier[kept + token] : job.input[token] + first;
    };
    // A token must count the same whether it comes from the state or from this call.
    const auto as_held = [dtype = held.dtype](F x)
                             TORCHQ_INLINE_LAMBDA { return rounded_to(x, dtype); };
    for (int64_t token = 0; token < job.tokens; ++token) {
      for_each_vector(0, count, [&](int c, auto lanes) TORCHQ_INLINE_LAMBDA {
        F sum{};
        for (int tap = 0; tap < job.taps; ++tap) {
          sum = multiply_add(as_held(load(line(token + tap + 1 - job.taps) + c, lanes)),
                             load(job.filters[tap] + first + c, lanes), sum);
        }
        store(job.output[token] + first + c, sum, lanes);
      });
    }
    if (!held.data) continue;
    for (int k = 0; k < kept; ++k) {
      const float* latest = line(job.tokens - kept + k);
      for (int c = 0; c < count; ++c) state[c * kept + k] = latest[c];
    }
    as_values(held, [&](auto* to) {
      for_each_vector(0, count * kept, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        store(to + i, load(state + i, lanes), lanes);
      });
    });
  }
}

// A decayed state would end as subnormal numbers, which are slow.
TORCHQ_INLINE F flushed(F x) { return magnitude_of(x) < 1e-30f ? F{} : x; }

template <int vectors, class Count>
TORCHQ_NOINLINE void delta_rule_columns(const DeltaRuleJob job, int64_t column, Count lanes) {
  const int64_t decay_mask = job.has_one_decay ? 0 : -1;
  for (int64_t token = 0; token < job.tokens; ++token) {
    const float *query = job.query[token], *key = job.key[token], *decay = job.decay[token];
    F change[vectors] = {}, output[vectors] = {};
    float* line = job.state + column;
    for (int64_t k = 0; k < job.key_width; ++k, line += job.state_stride) {
      const F weight = splat(key[k] * decay[k & decay_mask]);
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v)
        change[v] = multiply_add(load(line + v * kWidth, lanes), weight, change[v]);
    }
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      const F value = load(job.value[token] + column + v * kWidth, lanes);
      change[v] = (value - change[v]) * *job.rate[token];
    }
    line = job.state + column;
    for (int64_t k = 0; k < job.key_width; ++k, line += job.state_stride) {
      const F keyed = splat(key[k]), asked = splat(query[k]), kept = splat(decay[k & decay_mask]);
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) {
        const F state = multiply_add(change[v], keyed, load(line + v * kWidth, lanes) * kept);
        store(line + v * kWidth, state, lanes);
        output[v] = multiply_add(state, asked, output[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v)
      store(job.output[token] + column + v * kWidth, output[v], lanes);
  }
}

void delta_rule(const DeltaRuleJob& job) {
  int64_t column = 0;
  for (; column + 4 * kWidth <= job.columns; column += 4 * kWidth)
    delta_rule_columns<4>(job, column, Whole{});
  for_each_vector(column, job.columns, [&](int first, auto lanes) TORCHQ_INLINE_LAMBDA {
    delta_rule_columns<1>(job, first, lanes);
  });
}

void state_space(const StateSpaceJob& given) {
  const StateSpaceJob job = given;
  for_each_vector(0, job.lines, [&](int first, auto lines) TORCHQ_INLINE_LAMBDA {
    const int count = lesser<int64_t>(job.lines - first, kWidth);
    for (int64_t token = 0; token < job.tokens; ++token) {
      const float step = *job.step[token], *writing = job.writing[token];
      const float* reading = job.reading[token];
      const F one_decay = flushed(exponential(splat(step * *job.rates)));
      F sums[kWidth] = {};
      for (int line = 0; line < count; ++line) {
        float* const state = job.state + (first + line) * job.size;
        const F input = splat(step * job.input[token][first + line]);
        F sum{};
        for_each_vector(0, job.size, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
          const F decay = job.has_one_rate
                              ? one_decay
                              : flushed(exponential(load(job.rates + i, lanes) * step));
          const F next =
              multiply_add(load(writing + i, lanes), input, load(state + i, lanes) * decay);
          store(state + i, next, lanes);
          sum = multiply_add(next, load(reading + i, lanes), sum);
        });
        sums[line] = sum;
      }
      store(job.output[token] + first,
            count == 1 ? across_lanes(sums[0], Add{}) : across_each(sums, Add{}), lines);
    }
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
