// Moving chunks between memory and registers.
//
// Each accessor has `load`, which only starts the access, `get`, which decodes one element of what
// was loaded, and `store`. Kernels load all their chunks before they use any, to hide the latency.
// Elements past a span's end load as zero.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/packing.h"
#include "kernels/cuda/launch.cuh"

namespace torchq::cuda {

template <class V, class T>
TORCHQ_DEVICE V value_of(T element) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(uint32_t{element.bits} << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(element.bits));
  } else {
    return static_cast<V>(element);
  }
}

template <class T, class V>
TORCHQ_DEVICE T element_of(V value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(static_cast<float>(value)))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(static_cast<float>(value)))};
  } else {
    return static_cast<T>(value);
  }
}

template <class Visit>
TORCHQ_DEVICE auto with_floating_pointer(Array array, Visit visit) {
  if (array.dtype == Dtype::F32) return visit(static_cast<float*>(array.data));
  if (array.dtype == Dtype::F64) return visit(static_cast<double*>(array.data));
  if (array.dtype == Dtype::BF16) return visit(static_cast<BFloat16*>(array.data));
  return visit(static_cast<Float16*>(array.data));
}

template <class Visit>
TORCHQ_DEVICE auto with_integer_pointer(Array array, Visit visit) {
  if (array.dtype == Dtype::I8) return visit(static_cast<int8_t*>(array.data));
  if (array.dtype == Dtype::U8) return visit(static_cast<uint8_t*>(array.data));
  if (array.dtype == Dtype::I32) return visit(static_cast<int32_t*>(array.data));
  if (array.dtype == Dtype::I64) return visit(static_cast<int64_t*>(array.data));
  if (array.dtype == Dtype::I16) return visit(static_cast<int16_t*>(array.data));
  return visit(static_cast<uint16_t*>(array.data));
}

// Loading is apart from decoding, so that a load needs few branches and nothing waits on it.
TORCHQ_DEVICE uint64_t load_bits(Array array, int64_t index) {
  const int size = element_size(array.dtype);
  if (size == 4) return static_cast<const uint32_t*>(array.data)[index];
  if (size == 1) return static_cast<const uint8_t*>(array.data)[index];
  if (size == 2) return static_cast<const uint16_t*>(array.data)[index];
  return static_cast<const uint64_t*>(array.data)[index];
}

template <class V>
TORCHQ_DEVICE V decode_bits(Dtype dtype, uint64_t bits) {
  if (dtype == Dtype::F32) return __uint_as_float(bits);
  if (!is_floating(dtype)) {
    if (dtype == Dtype::I64) return static_cast<int64_t>(bits);
    const uint32_t sign = dtype == Dtype::I8 ? 0x80 : dtype == Dtype::I16 ? 0x8000 : 0;
    return static_cast<int32_t>((static_cast<uint32_t>(bits) ^ sign) - sign);
  }
  if (dtype == Dtype::F64) return __longlong_as_double(bits);
  const uint16_t half = bits;
  return dtype == Dtype::BF16 ? value_of<float>(BFloat16{half}) : value_of<float>(Float16{half});
}

template <class V>
TORCHQ_DEVICE V read(Array array, int64_t index) {
  return decode_bits<V>(array.dtype, load_bits(array, index));
}

// Integers go to an integer dtype, and floating values to a floating one.
template <class V>
TORCHQ_DEVICE void write(Array array, int64_t index, V value) {
  const auto assign = [&](auto* data) {
    data[index] = element_of<std::remove_pointer_t<decltype(data)>>(value);
  };
  if constexpr (std::is_integral_v<V>) {
    with_integer_pointer(array, assign);
  } else {
    with_floating_pointer(array, assign);
  }
}

// Any dtype, an element at a time.
template <class V>
struct Untyped {
  static constexpr int kWidth = 1;
  using Raw = uint64_t;

  Array array;

  TORCHQ_DEVICE Raw load(Span span) const { return span.count ? load_bits(array, span.start) : 0; }
  TORCHQ_DEVICE V get(Raw raw, int) const { return decode_bits<V>(array.dtype, raw); }

  template <class Value>
  TORCHQ_DEVICE void store(Span span, const Value (&values)[1]) const {
    write(array, span.start, values[0]);
  }
};

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];

  static TORCHQ_DEVICE bool aligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Words) == 0;
  }
};

template <class T, int W>
struct Typed {
  static constexpr int kWidth = W, kPerWord = 4 / sizeof(T), kBits = 8 * sizeof(T);
  using Raw = Words<W / kPerWord>;
  using Bits =
      std::conditional_t<kBits == 8, uint8_t, std::conditional_t<kBits == 16, uint16_t, uint32_t>>;
  using Value = std::conditional_t<std::is_integral_v<T>, int32_t, float>;

  Array array;

  TORCHQ_DEVICE Raw load(Span span) const {
    const Bits* from = static_cast<const Bits*>(array.data) + span.start;
    if (span.count == W && Raw::aligned(from)) return *reinterpret_cast<const Raw*>(from);
    Raw raw{};
#pragma unroll
    for (int i = 0; i < W; ++i) {
      if (i < span.count) raw.at[i / kPerWord] |= uint32_t{from[i]} << (i % kPerWord * kBits);
    }
    return raw;
  }

  TORCHQ_DEVICE Value get(const Raw& raw, int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? raw.at[i / 2] & 0xffff0000u : raw.at[i / 2] << 16);
    } else {
      return value_of<Value>(bit_cast<T>(bits_at(raw, i)));
    }
  }

  template <class V>
  TORCHQ_DEVICE void store(Span span, const V (&values)[W]) const {
    Raw raw;
#pragma unroll
    for (int i = 0; i < W; i += kPerWord) raw.at[i / kPerWord] = word_of(values + i);
    Bits* to = static_cast<Bits*>(array.data) + span.start;
    if (span.count == W && Raw::aligned(to)) {
      *reinterpret_cast<Raw*>(to) = raw;
      return;
    }
#pragma unroll
    for (int i = 0; i < W; ++i) {
      if (i < span.count) to[i] = bits_at(raw, i);
    }
  }

 private:
  static TORCHQ_DEVICE Bits bits_at(const Raw& raw, int i) {
    return raw.at[i / kPerWord] >> (i % kPerWord * kBits);
  }

  template <class V>
  static TORCHQ_DEVICE uint32_t word_of(const V* v) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<uint32_t>(__floats2bfloat162_rn(v[0], v[1]));
    } else if constexpr (std::is_same_v<T, Float16>) {
      return bit_cast<uint32_t>(__floats2half2_rn(v[0], v[1]));
    } else if constexpr (kBits == 32) {
      return bit_cast<uint32_t>(static_cast<T>(v[0]));
    } else if constexpr (kBits == 16) {
      return __byte_perm(v[0], v[1], 0x5410);
    } else {
      return __byte_perm(__byte_perm(v[0], v[1], 0x40), __byte_perm(v[2], v[3], 0x40), 0x5410);
    }
  }
};

// One stream of packed codes, handled in *quads* of four. Stored spans start at multiples of 8.
template <int W>
struct Packed {
  static constexpr int kWidth = W;
  using Raw = uint64_t;

  Packed(Array array, const QType& qtype)
      : bytes(static_cast<uint8_t*>(array.data)), bits(qtype.bits), qmin(qtype.qmin()) {
    for (int i = 0; i < 4; ++i) signs |= -qmin << (i * bits);
  }

  TORCHQ_DEVICE Raw load(Span span) const {
    static_assert(W <= kGroup);
    using Nibbles = std::conditional_t<W == 4, uint16_t, uint32_t>;
    const int64_t first_bit = span.start * bits;
    const uint8_t* from = bytes + (first_bit >> 3);
    if (bits == 4 && span.count == W && reinterpret_cast<uintptr_t>(from) % sizeof(Nibbles) == 0) {
      return *reinterpret_cast<const Nibbles*>(from);
    }
    const int skipped = first_bit & 7, end = span.count ? skipped + span.count * bits : 0;
    Raw raw = 0;
#pragma unroll
    for (int i = 0; i < W; ++i) {
      if (8 * i < end) raw |= Raw{from[i]} << (8 * i);
    }
    return raw >> skipped;
  }

  // Flipping a code's sign bit gives its distance from qmin.
  TORCHQ_DEVICE int32_t get(Raw raw, int i) const {
    const uint32_t quad = static_cast<uint32_t>(raw >> (i / 4 * 4 * bits)) ^ signs;
    return static_cast<int>((quad >> (i % 4 * bits)) & ((1u << bits) - 1)) + qmin;
  }

  TORCHQ_DEVICE void store(Span span, const int32_t (&codes)[W]) const {
    uint32_t quads[W / 4];
    const int base = 1 << bits;
#pragma unroll
    for (int i = 0; i < W; i += 4) {
      const int sum =
          ((codes[i + 3] * base + codes[i + 2]) * base + codes[i + 1]) * base + codes[i];
      quads[i / 4] = (sum + signs) ^ signs;
    }
    uint8_t* to = bytes + (span.start >> 3) * bits;
    if (bits == 4 && span.count == W) {
      Words<W / kGroup> words;
#pragma unroll
      for (int g = 0; g < W / kGroup; ++g)
        words.at[g] = __byte_perm(quads[2 * g], quads[2 * g + 1], 0x5410);
      *reinterpret_cast<decltype(words)*>(to) = words;
      return;
    }
#pragma unroll
    for (int g = 0; g < W / kGroup; ++g) {
      const int used = lesser(greater(span.count - g * kGroup, 0), int{kGroup}) * bits;
      const uint64_t group =
          (quads[2 * g] | uint64_t{quads[2 * g + 1]} << (4 * bits)) & low_bits(used);
#pragma unroll
      for (int i = 0; i < kGroup - 1; ++i) {
        if (8 * i < used) to[g * bits + i] = group >> (8 * i);
      }
    }
  }

  uint8_t* bytes;
  int bits, qmin;
  uint32_t signs = 0;  // the sign bits of a quad
};

}  // namespace torchq::cuda
