// core/arithmetic.h, arranged for the map kernels. T is the precision, and V holds steps exactly.
//
// A formula's `prepare` reads one block's parameters. `exact` is right for any of them; `fast`
// gives the same bits if the block is `ordinary`.
#pragma once

#include "core/division.h"
#include "kernels/cuda/elements.cuh"

namespace torchq::cuda {

template <class V>
TORCHQ_DEVICE V greater_or_nan(V a, V b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return b == b ? greater(a, b) : b;
}

template <class V>
TORCHQ_DEVICE V lesser_or_nan(V a, V b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<V, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return b == b ? lesser(a, b) : b;
}

// Whether float32 holds the steps of these codes exactly.
inline bool steps_fit_float32(Op op, const Parameters& parameters, Dtype input) {
  if (parameters.float64 || input == Dtype::F64 || input == Dtype::I32) return false;
  if (parameters.qtype.bits <= 16) return true;
  if (op != Op::Dequantize) return false;
  const Array zero_point = parameters.zero_point.array;
  if (!zero_point.data) return std::abs(parameters.zero_point.shared) < 0x1p22;
  return !is_floating(zero_point.dtype) && element_size(zero_point.dtype) <= 2;
}

template <class T, class V>
struct Affine {
  T scale;
  V zero_point;
  T offset = kNoOffset;
};

// A parameter of each block: an array's element, its only element, or a number if there is no
// array.
template <class T>
struct PerBlock {
  explicit PerBlock(const Parameter& p)
      : array(p.array), mask(p.has_one_element ? 0 : -1), shared(p.shared) {}

  TORCHQ_DEVICE T operator[](int64_t block) const {
    return array.data ? read<T>(array, block & mask) : shared;
  }

  Array array;
  int64_t mask;
  T shared;
};

// Device tensors are not checked, so a zero point is clamped here, and a NaN moves to the scale.
template <class T, class V>
struct ParameterReader {
  explicit ParameterReader(const Parameters& p)
      : scales(p.scale),
        offsets(p.offset),
        zero_points(p.zero_point),
        qmin(p.qtype.qmin()),
        qmax(p.qtype.qmax()),
        has_offset(p.offset.is_given) {
    zero_points.shared = steps_of<double>(p.zero_point.shared, qmin, qmax);
  }

  TORCHQ_DEVICE Affine<T, V> operator[](int64_t block) const {
    const T scale = scales[block];
    const Array array = zero_points.array;
    if (!array.data) return {scale, zero_points.shared, offsets[block]};
    block &= zero_points.mask;
    const V rounded = array.dtype == Dtype::F64
                          ? static_cast<V>(round_half_even(read<double>(array, block)))
                          : round_half_even(read<V>(array, block));
    if (rounded != rounded) return {static_cast<T>(rounded), 0};
    return {scale, clamp(rounded, qmin, qmax)};
  }

  TORCHQ_DEVICE Steps<V> steps(V zero_point) const {
    return {qmin - zero_point, qmax - zero_point};
  }

  PerBlock<T> scales, offsets;
  PerBlock<V> zero_points;
  V qmin, qmax;
  bool has_offset;
};

enum class Encoded { Integer, Floating, Decoded };

template <Encoded form, class T, class V>
struct Encode {
  using Result = std::conditional_t<form == Encoded::Integer, int32_t, V>;

  struct Block : Affine<T, V> {
    T reciprocal, least, greatest;  // the last two are the values of the end codes
    bool ordinary;
  };

  explicit Encode(const Parameters& p) : parameters(p) {}

  TORCHQ_DEVICE Block prepare(int64_t block) const { return derive(parameters[block]); }

  TORCHQ_DEVICE Block derive(Affine<T, V> affine) const {
    const T scale = affine.scale;
    const V zero_point = affine.zero_point;
    if constexpr (std::is_same_v<V, double>) {
      return {affine, 0, 0, 0, true};
    } else {
      return {affine, __frcp_rn(scale), (parameters.qmin - zero_point) * scale,
              (parameters.qmax - zero_point) * scale,
              scale >= kLeastOrdinaryScale && scale <= kGreatestOrdinaryScale};
    }
  }

  TORCHQ_DEVICE Result exact(T x, const Block& block) const {
    return finish(parameters.steps(block.zero_point).level((x - block.offset) / block.scale),
                  block);
  }

  static TORCHQ_DEVICE Result finish(V steps, const Block& block) {
    if constexpr (form == Encoded::Integer) {
      return static_cast<int32_t>((steps == steps ? steps : V{}) + block.zero_point);
    } else {
      return floating(steps, block);
    }
  }

  TORCHQ_DEVICE Result fast(T x, const Block& block) const {
    if constexpr (std::is_same_v<V, double>) {
      return exact(x, block);
    } else {
      const float inside =
          lesser_or_nan(greater_or_nan(x - block.offset, block.least), block.greatest);
      const float ratio =
          divide_by_reciprocal(inside, block.scale, block.reciprocal,
                               [](float a, float b, float c) { return fmaf(a, b, c); });
      if constexpr (form == Encoded::Integer) {
        return __float2int_rn(ratio) + static_cast<int32_t>(block.zero_point);  // NaN converts to 0
      } else {
        return floating(round_half_even(ratio), block);
      }
    }
  }

  static TORCHQ_DEVICE V floating(V steps, const Block& block) {
    return form == Encoded::Floating ? steps + block.zero_point
                                     : static_cast<T>(steps) * block.scale + block.offset;
  }

  ParameterReader<T, V> parameters;
};

template <class T, class V>
struct Decode {
  using Result = T;

  struct Block : Affine<T, V> {
    static constexpr bool ordinary = true;
  };

  explicit Decode(const Parameters& p) : parameters(p) {}

  TORCHQ_DEVICE Block prepare(int64_t block) const { return {parameters[block]}; }

  TORCHQ_DEVICE T exact(V code, const Block& block) const {
    return static_cast<T>(code - block.zero_point) * block.scale + block.offset;
  }

  TORCHQ_DEVICE T fast(V code, const Block& block) const { return exact(code, block); }

  ParameterReader<T, V> parameters;
};

}  // namespace torchq::cuda
