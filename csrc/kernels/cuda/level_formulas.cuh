// The formulas of the types that aren't integers, in the form that formulas.cuh describes.
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/formulas.cuh"

namespace torchq::cuda {

// In global memory a table is one cache line. Constant memory would serve its entries one by one.
static __device__ const LevelTables kDeviceTables = kLevelTables;

struct Memory {
  static TORCHQ_INLINE const LevelTables& tables() {
#ifdef __CUDA_ARCH__
    return kDeviceTables;
#else
    return kLevelTables;
#endif
  }

  static TORCHQ_INLINE float look_up(const float* sixteen, int index) { return sixteen[index]; }
};

// The codecs that a kernel can be specialized to. Each is made from a QType, as AnyLevels is.
struct Table : Tabulated<Memory> {
  explicit Table(const QType& qtype) : Tabulated<Memory>{qtype.table} {}
};

struct Float4 : Minifloat {
  explicit Float4(const QType& qtype) : Minifloat(qtype.minifloat) {}
};

// Newer GPUs have an instruction for the same conversion.
struct Float8 : Minifloat {
  explicit Float8(const QType& qtype) : Minifloat(qtype.minifloat), dtype(qtype.float8) {}

#if __CUDA_ARCH__ >= 890
  TORCHQ_DEVICE int32_t code(float ratio) const {
    return dtype == Float8Dtype::E4M3Fn ? __nv_cvt_float_to_fp8(ratio, __NV_SATFINITE, __NV_E4M3)
                                        : __nv_cvt_float_to_fp8(ratio, __NV_SATFINITE, __NV_E5M2);
  }
#endif

  Float8Dtype dtype;
};

template <class T>
struct Scale {
  T scale, multiplier;  // the second is a block format's
};

template <class T>
struct ScaleReader {
  explicit ScaleReader(const Parameters& p)
      : scales(p.scale), tensor_scales(p.tensor_scale), scaling(p.qtype.scaling) {}

  TORCHQ_DEVICE Scale<T> of_byte(int byte, T tensor_scale) const {
    const BlockScale<T> decoded(scaling, byte, tensor_scale);
    return {decoded.scale, decoded.multiplier};
  }

  TORCHQ_DEVICE Scale<T> operator[](int64_t block) const {
    if (scaling == Scaling::Real) return {scales[block], 0};
    const auto* bytes = static_cast<const uint8_t*>(scales.array.data);
    return of_byte(bytes ? bytes[block & scales.mask] : static_cast<int>(scales.shared),
                   tensor_scales[block]);
  }

  PerBlock<T> scales, tensor_scales;
  Scaling scaling;
};

// A kernel that serves only block formats, or none, says so and spares itself a branch.
enum class Formats { Any, Block, Plain };

template <Encoded form, class T, class Levels, Formats formats = Formats::Any>
struct EncodeLevels {
  using Result = std::conditional_t<form == Encoded::Integer, int32_t, T>;

  struct Block : Scale<T> {
    bool ordinary;
  };

  explicit EncodeLevels(const Parameters& p)
      : scales(p), levels(p.qtype), largest(p.qtype.largest) {}

  TORCHQ_DEVICE bool multiplies() const {
    return formats == Formats::Any ? scales.scaling != Scaling::Real : formats == Formats::Block;
  }

  TORCHQ_DEVICE Block prepare(int64_t block) const { return derive(scales[block]); }

  TORCHQ_DEVICE Block derive(Scale<T> given) const {
    if (multiplies() || std::is_same_v<T, double>) return {given, true};
    const T scale = given.scale;
    return {{scale, __frcp_rn(scale)},
            scale >= kLeastOrdinaryScale && scale <= kGreatestOrdinaryScale};
  }

  TORCHQ_DEVICE T ratio(T x, const Block& block) const {
    return multiplies() ? x * block.multiplier : x / block.scale;
  }

  TORCHQ_DEVICE Result exact(T x, const Block& block) const {
    return finish(ratio(x, block), block);
  }

  TORCHQ_DEVICE Result fast(T x, const Block& block) const {
    if constexpr (std::is_same_v<T, double>) {
      return exact(x, block);
    } else {
      if (multiplies()) return finish(x * block.multiplier, block);
      // The correction would lose the sign of a zero, and turn an infinity into NaN.
      const float magnitude = lesser_or_nan(magnitude_of(x), largest * block.scale);
      const float ratio =
          divide_by_reciprocal(magnitude, block.scale, block.multiplier,
                               [](float a, float b, float c) { return fmaf(a, b, c); });
      return finish(with_sign_of(x, ratio), block);
    }
  }

  TORCHQ_DEVICE Result finish(T ratio, const Block& block) const {
    if constexpr (form == Encoded::Integer) {
      return levels.code(ratio);
    } else {
      return form == Encoded::Floating ? levels.level(ratio) : levels.level(ratio) * block.scale;
    }
  }

  ScaleReader<T> scales;
  Levels levels;
  float largest;
};

// In place of a codec, for codes that are levels already.
struct FloatingLevels {
  explicit FloatingLevels(const QType&) {}
};

template <class T, class Levels>
struct DecodeLevels {
  using Result = T;

  struct Block {
    static constexpr bool ordinary = true;
    T scale;
  };

  explicit DecodeLevels(const Parameters& p) : scales(p), levels(p.qtype) {}

  TORCHQ_DEVICE Block prepare(int64_t block) const { return {scales[block].scale}; }

  template <class Code>
  TORCHQ_DEVICE T exact(Code code, const Block& block) const {
    if constexpr (std::is_same_v<Levels, FloatingLevels>) {
      return static_cast<T>(code) * block.scale;
    } else {
      return levels.template value<float>(code) * block.scale;
    }
  }

  template <class Code>
  TORCHQ_DEVICE T fast(Code code, const Block& block) const {
    return exact(code, block);
  }

  ScaleReader<T> scales;
  Levels levels;
};

}  // namespace torchq::cuda
