// The pieces of a softmax that is summed in parts, with scores in units of ln 2.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr float kLog2E = 1.44269504f, kHidden = -__builtin_inff();

// 2^x for x <= 0, within 3e-7, or if it is coarse within 4e-6. It is exactly 1 at 0. Very small
// weights change nothing, and their products would be subnormal, which is slow, so they are 0.
template <bool is_coarse = false>
TORCHQ_INLINE F power_of_two(F x) {
#if TORCHQ_VECTOR_BYTES == 64
  const F fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  // The sum's last place is 1, so its low bits are the floor.
  const F shifted = (x - 0.5f) + 0x1.8p23f, fraction = x - (shifted - 0x1.8p23f);
#endif
  F series;
  if constexpr (is_coarse) {
    series = multiply_add(splat(0.0134266844f), fraction, splat(0.0522424728f));
    series = multiply_add(series, fraction, splat(0.241280213f));
    series = multiply_add(series, fraction, splat(0.693044841f));
  } else {
    series = multiply_add(splat(0.00186713007f), fraction, splat(0.00901703071f));
    series = multiply_add(series, fraction, splat(0.0557999127f));
    series = multiply_add(series, fraction, splat(0.240164444f));
    series = multiply_add(series, fraction, splat(0.693151295f));
  }
  series = multiply_add(series, fraction, splat(1.0f));
#if TORCHQ_VECTOR_BYTES == 64
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-64.0f), _CMP_NLT_UQ), series, x);
#else
  return x < -64 ? F{} : series * F((U(shifted) + 127) << 23);
#endif
}

// What turns weighted values into attention. As in torch, a query that sees no key gives zeros.
TORCHQ_INLINE F normalizer(F greatest, F sum, F sink) {
  sink *= kLog2E;
  const F top = Greater{}(greatest, sink), kept = power_of_two(greatest - top);
  sum = multiply_add(sum, kept, power_of_two(sink - top));
  return sum == 0 ? F{} : kept / sum;
}

// A view of a part.
struct Part {
  const float* values;
  float greatest, sum;
};

TORCHQ_INLINE Part part_at(const float* data, int width) {
  return {data, data[width], data[width + 1]};
}

// `values` may be those of `a`.
TORCHQ_INLINE Part merge_parts(const Part& a, const Part& b, int width, float* values) {
  const F lower = power_of_two(splat(-__builtin_fabsf(a.greatest - b.greatest))), one = splat(1.0f);
  const bool rises = b.greatest > a.greatest;
  const F for_a = rises ? lower : one, for_b = rises ? one : lower;
  for_each_vector(0, width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    const F term = load(b.values + i, lanes) * for_b;
    store(values + i, multiply_add(load(a.values + i, lanes), for_a, term), lanes);
  });
  return {values, rises ? b.greatest : a.greatest, a.sum * for_a[0] + b.sum * for_b[0]};
}

TORCHQ_INLINE void scale_row(const float* from, float factor, int width, float* to) {
  for_each_vector(0, width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(to + i, load(from + i, lanes) * factor, lanes);
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
