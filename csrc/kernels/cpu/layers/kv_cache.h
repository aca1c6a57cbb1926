// Writes keys and values to the pages of kernels/cpu/attention.h, and reads them back.
#pragma once

#include "kernels/cpu/layers/attention_matmul.h"
#include "kernels/cpu/layers/hadamard.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Sums of products must fit an int32. So the codes of a query or a key have a Euclidean norm below
// the root of 2^31, and a value's codes times the sum of a page's weights are below 2^31.
constexpr float kGreatestNorm = 46000, kGreatestValueCode = 16383, kGreatestWeightSum = 131000;

// A few channels of a key can be a hundred times the others, which would leave those few codes of
// 8 bits. So keys and queries both go through a Hadamard transform, which spreads each channel over
// many and keeps their products. The transform is its own inverse. `to` is padded to whole vectors.
TORCHQ_NOINLINE const float* spread_outliers(const float* from, int width, float* to) {
  hadamard(from, width, width & -width, to);
  if (const int rest = width % kWidth) store(to + width - rest, load(to + width - rest, rest));
  return to;
}

// Calls visit with the width, which is a constant if it is a common one: loops over a row are so
// short that their own cost shows.
template <class Visit>
TORCHQ_INLINE void with_width(int width, Visit visit) {
  if constexpr (kUnrollsRareCases) {
    if (width == 32) return visit(std::integral_constant<int, 32>{});
    if (width == 64) return visit(std::integral_constant<int, 64>{});
  }
  visit(width);
}

// As across_each, with the same order, for the first `count` vectors. It overwrites the others.
template <class V, class Combine>
TORCHQ_INLINE V across_rows(V* v, int count, V neutral, Combine combine) {
  if (kWidth > 4 && count <= 4) {
    for (int r = 1; r < 4; ++r) v[r] = r < count ? v[r] : neutral;
    V result = across_each<4>(v, combine);
    for (int size = 4; size < kWidth; size *= 2)
      result = combine(V(evens(I(result), I(neutral))), V(odds(I(result), I(neutral))));
    return result;
  }
  for (int r = count; r < kWidth; ++r) v[r] = neutral;
  return across_each(v, combine);
}

// The scales of up to kWidth rows. That of a row which is not finite is NaN.
template <bool bounds_norm>
TORCHQ_NOINLINE F choose_scales(const float* const* rows, int count, int any_width,
                                float greatest_code) {
  I sizes[kWidth];
  F squares[kWidth];
  with_width(any_width, [&](auto width) TORCHQ_INLINE_LAMBDA {
    for (int r = 0; r < count; ++r) {
      I size{};
      F square{};
      for_each_vector(0, width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        const F x = load(rows[r] + i, lanes);
        size = Greater{}(size, I(x) & 0x7fffffff), square = multiply_add(x, x, square);
      });
      sizes[r] = size;
      if constexpr (bounds_norm) squares[r] = square;
    }
  });
  const F size = F(across_rows(sizes, count, I{}, Greater{}));
  F scales = size * (1 / greatest_code);
  if constexpr (bounds_norm)
    scales = Greater{}(scales,
                       square_root(across_rows(squares, count, F{}, Add{})) * (1 / kGreatestNorm));
  return scales + (size - size);
}

TORCHQ_INLINE F inverse_of(F scales) { return 1 / Greater{}(scales, splat(1e-37f)); }

// The low bits of each lane are x * factor, rounded.
TORCHQ_INLINE I to_codes(F x, float factor) {
  return I(multiply_add(x, splat(factor), splat(0x1.8p23f)));
}

constexpr int even_word(int word) { return 2 * word; }

TORCHQ_INLINE Words low_halves(I a, I b) { return shuffled<even_word>(Words(a), Words(b)); }

// Rounds up to kWidth queries or keys to rows of codes, and returns their scales.
template <class Code>
TORCHQ_NOINLINE F encode_rows(const float* const* rows, int count, int any_width, Code* codes,
                              int64_t stride) {
  const F scales = choose_scales<true>(rows, count, any_width, sizeof(Code) == 1 ? 127 : 32767);
  const F inverses = inverse_of(scales);
  with_width(any_width, [&](auto width) TORCHQ_INLINE_LAMBDA {
    for (int r = 0; r < count; ++r, codes += stride) {
      const float *const row = rows[r], inverse = inverses[r];
      int i = 0;
      for (; sizeof(Code) == 2 && i + 2 * kWidth <= width; i += 2 * kWidth) {
        store_vector(codes + i, low_halves(to_codes(load(row + i), inverse),
                                           to_codes(load(row + i + kWidth), inverse)));
      }
      for_each_vector(i, width, [&](int j, auto lanes) TORCHQ_INLINE_LAMBDA {
        store_raw(codes + j, to_codes(load(row + j, lanes), inverse), Whole{});
      });
    }
  });
  return scales;
}

struct Page {
  TORCHQ_INLINE Page(const PageLayout& layout, uint8_t* data)
      : keys(data),
        values(data + layout.values_at()),
        key_scales(reinterpret_cast<float*>(data + layout.scales_at())),
        value_scales(key_scales + kPageTokens) {}

  uint8_t *const keys, *const values;
  float *const key_scales, *const value_scales;
};

// Calls visit with a zero of the codes' type.
template <class Visit>
TORCHQ_INLINE void with_code_type(int bytes, Visit visit) {
  bytes == 1 ? visit(int8_t{}) : visit(int16_t{});
}

// Turns kWidth rows of 32-bit lanes into columns of a page's keys. It reads whole quads.
TORCHQ_INLINE void transpose_keys(const void* rows, int64_t row_bytes, int lanes, uint8_t* to) {
  for (int i = 0; i < lanes; i += 4) {
    I columns[4];
    load_transposed(static_cast<const int32_t*>(rows) + i, row_bytes, columns);
#pragma GCC unroll 4
    for (int c = 0; c < 4; ++c) {
      if (i + c < lanes) store_vector(to + (i + c) * kPageTokens * 4, columns[c]);
    }
  }
}

// One head's rows are too far apart for the hardware to fetch ahead.
TORCHQ_INLINE void prefetch_row(const float* row, int64_t floats_ahead, int width) {
  for (int i = 0; i < width; i += 16) prefetch<64>(row + i, floats_ahead * sizeof(float));
}

// Each of the next two writes `count` tokens, which is at most kWidth, from the `first` of `given`.
template <class Code>
TORCHQ_INLINE void write_keys(const PageLayout& layout, const PageRows& given, int first, int count,
                              const Page& page, float* scratch) {
  constexpr int kPairBytes = 2 * sizeof(Code);
  const int width = layout.key_width, padded = layout.padded_key_width(), pairs = (width + 1) / 2;
  const int slot = given.first_slot + first;
  const float* rows[kWidth];
  for (int r = 0; r < count; ++r) {
    rows[r] = given.keys + (first + r) * given.key_stride;
    if (count == kWidth) prefetch_row(rows[r], kWidth * given.key_stride, width);
    if (sizeof(Code) == 1) rows[r] = spread_outliers(rows[r], width, scratch + r * padded);
  }
  Code* const codes = reinterpret_cast<Code*>(scratch + kWidth * padded);
  const F scales = encode_rows(rows, count, width, codes, padded);
  memcpy(page.key_scales + slot, &scales, count * sizeof(float));
  if (count == kWidth && sizeof(Code) == 2) {
    return transpose_keys(codes, padded * sizeof(Code), pairs, page.keys + slot * kPairBytes);
  }
  for (int r = 0; r < count; ++r) {
    uint8_t* const column = page.keys + (slot + r) * kPairBytes;
    for (int i = 0; i < pairs; ++i)
      memcpy(column + i * kPageTokens * kPairBytes, codes + r * padded + 2 * i, kPairBytes);
  }
}

template <class Code>
TORCHQ_INLINE void write_values(const PageLayout& layout, const PageRows& given, int first,
                                int count, const Page& page) {
  constexpr int kBits = 8 * sizeof(Code);
  const int padded = layout.padded_value_width(), first_slot = given.first_slot + first;
  const float* rows[kWidth];
  for (int r = 0; r < count; ++r) {
    rows[r] = given.values + (first + r) * given.value_stride;
    if (count == kWidth) prefetch_row(rows[r], kWidth * given.value_stride, layout.value_width);
  }
  const F scales = choose_scales<false>(rows, count, layout.value_width,
                                        sizeof(Code) == 1 ? 127 : kGreatestValueCode);
  const F inverses = inverse_of(scales);
  memcpy(page.value_scales + first_slot, &scales, count * sizeof(float));
  auto* line = reinterpret_cast<CodePair<Code>*>(page.values) + first_slot / 2 * padded;
  with_width(layout.value_width, [&](auto width) TORCHQ_INLINE_LAMBDA {
    // The first and the last line may have a neighbour's codes, which stay.
    for (int r = -(first_slot % 2); r < count; r += 2, line += padded) {
      const int low = greater(r, 0), high = lesser(r + 1, count - 1);
      const float *const low_row = rows[low], *const high_row = rows[high];
      const float low_inverse = inverses[low], high_inverse = inverses[high];
      constexpr uint32_t kLow = (1u << kBits) - 1;
      const uint32_t stays = r < 0 ? kLow : r + 1 == count ? ~kLow : 0;
      for_each_vector(0, width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        U pairs = (U(to_codes(load(low_row + i, lanes), low_inverse)) & kLow) |
                  U(to_codes(load(high_row + i, lanes), high_inverse)) << kBits;
        if (stays) pairs = (pairs & ~stays) | (U(load_raw(line + i, Whole{})) & stays);
        store_raw(line + i, I(pairs), Whole{});
      });
    }
  });
}

// Copies rows and pads them to whole vectors. The result has a NaN if any row is not finite.
TORCHQ_NOINLINE F copy_rows(const float* from, int64_t stride, int count, int any_width, float* to,
                            int padded) {
  U check{};
  with_width(any_width, [&](auto width) TORCHQ_INLINE_LAMBDA {
    for (int r = 0; r < count; ++r) {
      for_each_vector(0, width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        const F x = load(from + r * stride + i, lanes);
        store(to + r * padded + i, x), check |= U(x - x);
      });
    }
  });
  return F(check);
}

TORCHQ_INLINE void write_floats(const PageLayout& layout, const PageRows& given, const Page& page,
                                float* scratch) {
  const int width = layout.key_width, padded = layout.padded_key_width();
  for (int first = 0; first < given.tokens; first += kWidth) {
    const float* rows = given.keys + first * given.key_stride;
    int64_t stride = given.key_stride;
    if (const int count = lesser(given.tokens - first, kWidth); count < kWidth || width % 4 != 0) {
      memset(scratch, 0, kWidth * padded * sizeof(float));
      copy_rows(rows, stride, count, width, scratch, padded);
      rows = scratch, stride = padded;
    }
    transpose_keys(rows, stride * sizeof(float), width, page.keys + first * sizeof(float));
  }
  for (int i = 0; i < 2 * kPageTokens; i += kWidth) store(page.key_scales + i, splat(1.0f));

  // A hidden value's weight of 0 wouldn't cancel a NaN, so that moves to its scale, as with codes.
  float* const values = reinterpret_cast<float*>(page.values);
  const int line = layout.padded_value_width();
  const auto copy_values = [&](int first, int count) {
    return !has_nan(copy_rows(given.values + first * given.value_stride, given.value_stride, count,
                              layout.value_width, values + first * line, line));
  };
  if (copy_values(0, given.tokens)) return;
  for (int slot = 0; slot < given.tokens; ++slot) {
    if (copy_values(slot, 1)) continue;
    memset(values + slot * line, 0, line * sizeof(float));
    page.value_scales[slot] = __builtin_nanf("");
  }
}

void write_page(const PageLayout& layout, const PageRows& given, uint8_t* data, float* scratch) {
  const Page page(layout, data);
  if (layout.key_bytes == 4) return write_floats(layout, given, page, scratch);
  for (int first = 0; first < given.tokens; first += kWidth) {
    const int count = lesser(given.tokens - first, kWidth);
    with_code_type(layout.key_bytes, [&](auto code) {
      write_keys<decltype(code)>(layout, given, first, count, page, scratch);
    });
    with_code_type(layout.value_bytes, [&](auto code) {
      write_values<decltype(code)>(layout, given, first, count, page);
    });
  }
}

void read_page(const PageLayout& layout, const PageRows& given, uint8_t* data, float* scratch) {
  const Page page(layout, data);
  const auto code = [](const uint8_t* codes, int bytes, int64_t index) -> float {
    return bytes == 1 ? load_vector<int8_t>(codes + index)
                      : load_vector<int16_t>(codes + 2 * index);
  };
  const int64_t padded = layout.padded_value_width();
  for (int token = 0, slot = given.first_slot; token < given.tokens; ++token, ++slot) {
    float* const key = given.keys + token * given.key_stride;
    for (int i = 0; i < layout.key_width; ++i) {
      key[i] = code(page.keys, layout.key_bytes, (i / 2 * kPageTokens + slot) * 2 + i % 2) *
               page.key_scales[slot];
    }
    if (layout.key_bytes == 1)
      memcpy(key, spread_outliers(key, layout.key_width, scratch),
             layout.key_width * sizeof(float));
    for (int i = 0; i < layout.value_width; ++i) {
      given.values[token * given.value_stride + i] =
          code(page.values, layout.value_bytes, (slot / 2 * padded + i) * 2 + slot % 2) *
          page.value_scales[slot];
    }
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
