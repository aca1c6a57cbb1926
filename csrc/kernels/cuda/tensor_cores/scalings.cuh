// Reads each block's parameters. The usual forms have their types fixed at compile time, because
// choosing between types in the loop would cost more than decoding the codes does. A scaling has:
//
//   suits(weights)    whether it can read these parameters
//   load(block)       starts to read those of a piece, a stage before they are needed
//   factors(raw)      turns them into what the piece's levels are multiplied by
//   of_sums(block)    what a row's sums are multiplied by at the end, given its first block
#pragma once

#include "kernels/cuda/tensor_cores/codecs.cuh"
#include "kernels/cuda/weights.cuh"

namespace torchq::cuda {

// A weight is level * scale + offset, in pairs. The two halves of a piece may have their own
// scales.
struct Factors {
  float zero_point;
  uint32_t scales[2], offset;
};

template <class T, class Codec>
TORCHQ_DEVICE Factors factors_of(Group group) {
  const uint32_t scale = twice<T>(group.scale * (1 / Codec::kUnit));
  return {group.zero_point, {scale, scale}, twice<T>(group.offset)};
}

// An integer type's range of codes.
struct CodeRange {
  explicit CodeRange(const QType& qtype)
      : qmin(qtype.qmin()),
        qmax(qtype.qmax()),
        steps(qmax - qmin),
        step(1 / steps),
        zero(-qmin * step) {}

  // Counts from the code that is nearest to zero. The offset that remains is no larger than any
  // weight, so rounding it and the scale to 16 bits leaves no error that is large beside a weight.
  TORCHQ_DEVICE Group from_nearest_zero(float scale, float offset) const {
    constexpr float kRounder = 0x1.8p23f;
    const float share = __saturatef(fmaf(-offset * rough_reciprocal(scale), step, zero));
    const float code = fmaf(share, steps, qmin + kRounder) - kRounder;
    return {scale, code, fmaf(code, scale, offset)};
  }

  float qmin, qmax, steps;
  float step, zero;  // one step, and the place of code 0, as shares of the range
};

template <class Element>
constexpr Dtype kDtypeOf = std::is_same_v<Element, float>     ? Dtype::F32
                           : std::is_same_v<Element, Float16> ? Dtype::F16
                           : kIsBFloat16<Element>             ? Dtype::BF16
                                                              : Dtype::U8;

inline bool has_each_block(const Parameter& parameter, Dtype dtype) {
  return parameter.array.data && !parameter.has_one_element && parameter.array.dtype == dtype;
}

// Any parameters that GroupSource can read.
struct AnyScaling {
  static constexpr bool kScalesWeights = true;
  using Raw = GroupSource::Raw;

  static bool suits(const WeightMatrix&) { return true; }

  explicit AnyScaling(const WeightMatrix& weights)
      : source(weights),
        range(weights.parameters.qtype),
        has_offset(weights.parameters.offset.is_given) {}

  TORCHQ_DEVICE Raw load(uint32_t block) const { return source.load(block); }

  template <class T, class Codec>
  TORCHQ_DEVICE Factors factors(Raw raw) const {
    const Group group = source.get<true>(raw);
    return factors_of<T, Codec>(has_offset ? range.from_nearest_zero(group.scale, group.offset)
                                           : group);
  }

  TORCHQ_DEVICE float of_sums(uint32_t) const { return 1; }

  GroupSource source;
  CodeRange range;
  bool has_offset;
};

// One scale for each row multiplies its sums, in float32. Its parameters are read only once.
struct WholeRows {
  static constexpr bool kScalesWeights = false;
  using Raw = float;  // the zero point

  static bool suits(const WeightMatrix& weights) {
    return weights.groups() == 1 && !weights.parameters.offset.is_given;
  }

  explicit WholeRows(const WeightMatrix& weights) : source(weights) {}

  TORCHQ_DEVICE Raw load(uint32_t block) const { return group(block).zero_point; }

  template <class T, class Codec>
  TORCHQ_DEVICE Factors factors(Raw zero_point) const {
    return {zero_point, {}, 0};
  }

  TORCHQ_DEVICE float of_sums(uint32_t block) const { return group(block).scale; }
  TORCHQ_DEVICE Group group(uint32_t block) const { return source.get<true>(source.load(block)); }

  GroupSource source;
};

enum class Shift { None, ZeroPoint, Offset };

// Each block has a scale of the type S. It may also have an offset of that type, or a zero point in
// a byte. If S is a byte, the scale is the power of two that it names, as in MX.
template <class S, Shift shift = Shift::None>
struct Scales {
  static constexpr bool kScalesWeights = true, kArePowers = std::is_same_v<S, uint8_t>;
  using Raw = GroupSource::Raw;
  using Second = std::conditional_t<shift == Shift::Offset, S, uint8_t>;

  static bool suits(const WeightMatrix& weights) {
    const Parameters& p = weights.parameters;
    const bool has_shift = shift == Shift::None ? !weights.is_shifted()
                           : shift == Shift::Offset
                               ? has_each_block(p.offset, kDtypeOf<S>)
                               : has_each_block(p.zero_point, p.qtype.storage());
    return has_shift && has_each_block(p.scale, kDtypeOf<S>) &&
           p.qtype.scaling == (kArePowers ? Scaling::PowerOfTwo : Scaling::Real);
  }

  explicit Scales(const WeightMatrix& weights) : range(weights.parameters.qtype) {
    const Parameters& p = weights.parameters;
    scales = static_cast<const S*>(p.scale.array.data);
    seconds =
        static_cast<const Second*>((shift == Shift::Offset ? p.offset : p.zero_point).array.data);
    sign = p.qtype.is_signed ? 0x80 : 0;
  }

  TORCHQ_DEVICE Raw load(uint32_t block) const {
    return {load_with_neighbours(scales + block),
            shift == Shift::None ? 0 : load_with_neighbours(seconds + block)};
  }

  template <class T, class Codec>
  TORCHQ_DEVICE Factors factors(Raw raw) const {
    const float scale = kArePowers ? BlockScale<float>(Scaling::PowerOfTwo, raw.scale, 1).scale
                                   : decode_bits<float>(kDtypeOf<S>, raw.scale);
    if constexpr (shift == Shift::Offset) {
      const float offset = decode_bits<float>(kDtypeOf<S>, raw.second);
      return factors_of<T, Codec>(range.from_nearest_zero(scale, offset));
    } else if constexpr (shift == Shift::ZeroPoint) {
      const float zero_point = static_cast<int>((raw.second ^ sign) - sign);
      return factors_of<T, Codec>({scale, fminf(fmaxf(zero_point, range.qmin), range.qmax), 0});
    } else {
      return factors_of<T, Codec>({scale, 0, 0});
    }
  }

  TORCHQ_DEVICE float of_sums(uint32_t) const { return 1; }

  const S* scales;
  const Second* seconds;
  CodeRange range;
  uint32_t sign;
};

// NVFP4 has two E4M3 scales for each piece. Their products with the levels are exact in 16 bits.
struct Nvfp4Scales {
  static constexpr bool kScalesWeights = true;
  using Raw = uint32_t;

  static bool suits(const WeightMatrix& weights) {
    const Parameters& p = weights.parameters;
    return p.qtype.scaling == Scaling::Float8 && weights.block_columns == 16 &&
           has_each_block(p.scale, Dtype::U8) &&
           reinterpret_cast<uintptr_t>(p.scale.array.data) % 2 == 0;
  }

  explicit Nvfp4Scales(const WeightMatrix& weights)
      : scales(static_cast<const uint8_t*>(weights.parameters.scale.array.data)),
        tensor_scale(weights.parameters.tensor_scale) {}

  TORCHQ_DEVICE Raw load(uint32_t block) const {
    return load_with_neighbours(reinterpret_cast<const uint16_t*>(scales + block));
  }

  template <class T, class Codec>
  TORCHQ_DEVICE Factors factors(Raw raw) const {
    const Words<1> bytes{{raw}};
    const uint32_t both = multiply_pairs<T>(E4M3<T>::levels(bytes, 0, E4M3<T>::begin(bytes, 0)),
                                            twice<T>(1 / E4M3<T>::kUnit));
    return {0, {__byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232)}, 0};
  }

  TORCHQ_DEVICE float of_sums(uint32_t) const {
    return tensor_scale.array.data ? read<float>(tensor_scale.array, 0) : tensor_scale.shared;
  }

  const uint8_t* scales;
  Parameter tensor_scale;
};

}  // namespace torchq::cuda
