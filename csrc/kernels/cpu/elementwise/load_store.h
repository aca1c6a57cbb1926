// Moves elements of any dtype between memory and vectors or scratch arrays.
#pragma once

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class T>
constexpr bool kIsCommonFloat = std::is_same_v<T, float> || std::is_same_v<T, BFloat16>;

TORCHQ_INLINE F splat(float value) { return value - F{}; }
TORCHQ_INLINE I splat(int32_t value) { return value + I{}; }

template <class T, class Count = Whole>
TORCHQ_INLINE F load(const T* from, Count count = {}) {
  if constexpr (std::is_same_v<T, float>) {
    return F(load_raw(from, count));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return load_float16(reinterpret_cast<const uint16_t*>(from), count);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16<F>(U(load_raw(reinterpret_cast<const uint16_t*>(from), count)));
  } else {
    return __builtin_convertvector(load_raw(from, count), F);
  }
}

template <class T, class Count = Whole>
TORCHQ_INLINE void store(T* to, F value, Count count = {}) {
  if constexpr (std::is_same_v<T, float>) {
    store_raw(to, I(value), count);
  } else if constexpr (std::is_same_v<T, Float16>) {
    store_float16(reinterpret_cast<uint16_t*>(to), value, count);
  } else {
    store_raw(reinterpret_cast<uint16_t*>(to), I(to_bfloat16<U>(value)), count);
  }
}

// Gives what a floating dtype would hold.
TORCHQ_INLINE F rounded_to(F value, Dtype dtype) {
  const auto through = [&](auto zero) TORCHQ_INLINE_LAMBDA {
    decltype(zero) narrow[kWidth];
    store(narrow, value);
    return load(narrow);
  };
  return dtype == Dtype::BF16  ? through(BFloat16{})
         : dtype == Dtype::F16 ? through(Float16{})
                               : value;
}

template <class V>
TORCHQ_INLINE V load_vector(const void* from) {
  V vector;
  memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
TORCHQ_INLINE void store_vector(void* to, V vector) {
  memcpy(to, &vector, sizeof(V));
}

TORCHQ_INLINE I lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_raw(kIndices, Whole{});
}

// Zeroes the lanes beyond a count.
TORCHQ_INLINE F first_lanes(F value, Whole) { return value; }
TORCHQ_INLINE F first_lanes(F value, int count) { return lane_indices() < count ? value : F{}; }

// For the codecs of core/levels.h.
struct Memory {
  static TORCHQ_INLINE const LevelTables& tables() { return kLevelTables; }
  static TORCHQ_INLINE float look_up(const float* sixteen, int64_t index) { return sixteen[index]; }
  static TORCHQ_INLINE F look_up(const float* sixteen, I index) {
    return TORCHQ_ISA::look_up(sixteen, index);
  }
};

// Hardware prefetchers stop at the end of each 4 KB page.
constexpr int64_t kPrefetchBytes = 2048;

// As __builtin_prefetch numbers them.
enum class Cache { First = 3, Second = 2 };

// The address may be beyond the array, hence the arithmetic on integers.
template <int bytes, Cache cache = Cache::First>
TORCHQ_INLINE void prefetch(const void* from, int64_t ahead) {
#pragma GCC unroll 4
  for (int line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead + line), 0,
                       static_cast<int>(cache));
  }
}

// Calls visit(index, count) for each vector of a run.
template <class Visit>
TORCHQ_INLINE void for_each_vector(int begin, int end, Visit visit) {
  int i = begin;
  for (; i + kWidth <= end; i += kWidth) visit(i, Whole{});
  if (i < end) visit(i, end - i);
}

// Each of these calls visit with the array's data as a pointer to its real type.
template <class Visit>
TORCHQ_INLINE auto as_values(Array array, Visit visit) {
  if (array.dtype == Dtype::F32) return visit(static_cast<float*>(array.data));
  if (array.dtype == Dtype::BF16) return visit(static_cast<BFloat16*>(array.data));
  return visit(static_cast<Float16*>(array.data));
}

template <class Visit>
TORCHQ_INLINE auto as_integers(Array array, Visit visit) {
  if (array.dtype == Dtype::I8) return visit(static_cast<int8_t*>(array.data));
  if (array.dtype == Dtype::U8) return visit(static_cast<uint8_t*>(array.data));
  if (array.dtype == Dtype::I32) return visit(static_cast<int32_t*>(array.data));
  if (array.dtype == Dtype::I16) return visit(static_cast<int16_t*>(array.data));
  return visit(static_cast<uint16_t*>(array.data));
}

template <class Visit>
TORCHQ_INLINE auto as_codes(Array array, Visit visit) {
  return is_floating(array.dtype) ? as_values(array, visit) : as_integers(array, visit);
}

template <class Visit>
TORCHQ_INLINE auto as_any(Array array, Visit visit) {
  if (array.dtype == Dtype::F64) return visit(static_cast<double*>(array.data));
  if (array.dtype == Dtype::I64) return visit(static_cast<int64_t*>(array.data));
  return as_codes(array, visit);
}

TORCHQ_INLINE bool fits_float32(Dtype dtype) {
  return dtype != Dtype::F64 && dtype != Dtype::I32 && dtype != Dtype::I64;
}

template <class To, class From>
TORCHQ_INLINE To convert(From value) {
  if constexpr (std::is_same_v<From, Float16>) {
    return from_float16<float>(uint32_t{value.bits});
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return from_bfloat16<float>(uint32_t{value.bits});
  } else if constexpr (std::is_same_v<To, Float16>) {
    return {static_cast<uint16_t>(to_float16<uint32_t>(static_cast<float>(value)))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return {static_cast<uint16_t>(to_bfloat16<uint32_t>(static_cast<float>(value)))};
  } else {
    return static_cast<To>(value);
  }
}

template <class T>
TORCHQ_NOINLINE void read(Array from, int count, T* __restrict to) {
  if constexpr (std::is_same_v<T, float>) {
    // The compiler doesn't find the instruction for this one.
    if (from.dtype == Dtype::F16) {
      return for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        store(to + i, load(static_cast<const Float16*>(from.data) + i, lanes), lanes);
      });
    }
  }
  as_any(from, [&](const auto* values) {
    for (int i = 0; i < count; ++i) to[i] = convert<T>(values[i]);
  });
}

// Values bound for an integer dtype must be in its range.
template <class T>
TORCHQ_NOINLINE void write(const T* __restrict from, int count, Array to) {
  as_any(to, [&, count](auto* values) {
    using To = std::remove_pointer_t<decltype(values)>;
    for (int i = 0; i < count; ++i) values[i] = convert<To>(from[i]);
  });
}

template <class T>
TORCHQ_INLINE void fill(T* to, int count, T value) {
  for (int i = 0; i < count; ++i) to[i] = value;
}

// A tile's elements in one array.
struct Rows {
  Array first;
  int64_t stride;

  TORCHQ_INLINE Array operator[](int row) const { return first + row * stride; }
};

TORCHQ_INLINE Rows rows_of(Array array, const Tile& tile) {
  return {array + tile.offset, tile.row_stride};
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
