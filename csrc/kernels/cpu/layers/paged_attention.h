// A tile's attention, one page at a time. Each query keeps its greatest score so far, and scales
// its sums down when a later page has a greater one. Scores are in units of ln 2.
//
//   scratch   | queries | results | scores, then weights [queries][64] | a page as floats |
//
// No query's arithmetic depends on the others in its tile.
#pragma once

#include "kernels/cpu/layers/activations.h"
#include "kernels/cpu/layers/attention_mask.h"
#include "kernels/cpu/layers/kv_cache.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kPageVectors = kPageTokens / kWidth;
constexpr float kLog2E = 1.44269504f, kHidden = -__builtin_inff();

// 2^x for x <= 0, within 2e-7, or if it is coarse within 4e-6. It is exactly 1 at 0. Very small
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

constexpr int even_word(int word) { return 2 * word; }

// With `in_codes`, queries and weights are rounded to int16.
template <bool in_codes>
class TileAttention {
 public:
  TileAttention(const Pages& pages, const AttentionTile& tile, float* scratch)
      : pages_(pages),
        layout_(pages.layout),
        tile_(tile),
        given_(tile.queries),
        count_(tile.count),
        query_stride_(layout_.padded_key_width() / kLaneElements),
        vectors_(ceil_div(layout_.value_width, kWidth)),
        queries_(scratch),
        results_(reinterpret_cast<F*>(scratch + count_ * query_stride_)),
        scores_(results_ + count_ * vectors_),
        spare_(reinterpret_cast<float*>(scores_ + count_ * kPageVectors)) {}

  void run() {
    int64_t begin = INT64_MAX, end = 0;
    for (int r = 0; r < count_; ++r) {
      const Query& query = given_[r];
      if (query.begin < query.end)
        begin = lesser(begin, query.begin), end = greater(end, query.end);
      plain_begin_ = greater(plain_begin_, query.begin);
      plain_end_ = lesser(plain_end_, query.mask || tile_.softcap != 0 ? 0 : query.end);
    }
    const int64_t first_page = greater(tile_.first_page, begin / kPageTokens);
    const int64_t end_page = lesser(tile_.end_page, ceil_div(end, kPageTokens));
    if (first_page < end_page) {
      if (tile_.is_cached) {
        for (int i = 0; i < layout_.values_at(); i += 256)
          prefetch<256, Cache::Second>(pages_[first_page], i);
      }
      read_queries();
    }
    int64_t page = first_page;
    do {
      const bool is_first = page == first_page;
      start_part();
      const int64_t stop = tile_.is_cached ? lesser(end_of_part(page), end_page) : end_page;
      for (; page < stop; ++page) add_page(page);
      finish_part(is_first);
    } while (page < end_page);
  }

 private:
  static constexpr int kLaneElements = in_codes ? 2 : 1, kRoom = kMostQueries + kWidth;

  // The queries that see some of a page, and the slots and vectors that any of them sees.
  struct Region {
    int first, end, first_slot, end_slot, first_vector, end_vector;
  };

  TORCHQ_NOINLINE void read_queries() {
    const int width = layout_.key_width, padded = layout_.padded_key_width();
    const float scale = tile_.softcap != 0 ? tile_.scale / tile_.softcap : tile_.scale * kLog2E;
    for (int first = 0; first < count_; first += kWidth) {
      const int count = lesser(count_ - first, kWidth);
      const float* rows[kWidth];
      for (int r = 0; r < count; ++r) {
        rows[r] = given_[first + r].data;
        if (layout_.key_bytes == 1) rows[r] = spread_outliers(rows[r], width, spare_ + r * padded);
      }
      float* const to = queries_ + first * query_stride_;
      F scales = splat(scale);
      if constexpr (in_codes) {
        scales *= encode_rows(rows, count, width, reinterpret_cast<int16_t*>(to), padded);
      } else {
        for (int r = 0; r < count; ++r) copy_rows(rows[r], 0, 1, width, to + r * padded, 0);
      }
      store(query_scales_ + first, scales);
    }
  }

  void start_part() {
    memset(results_, 0, count_ * vectors_ * sizeof(F));
    memset(sums_, 0, round_up(count_, kWidth) * sizeof(F));
    for (int r = 0; r < count_ + kWidth - 1; r += kWidth)
      store(greatest_ + r, splat(-__FLT_MAX__)), store(factors_ + r, splat(1.0f));
  }

  TORCHQ_NOINLINE void finish_part(bool is_first) {
    const int width = layout_.value_width;
    for (int first = 0; first < count_; first += kWidth) {
      const int count = lesser(count_ - first, kWidth);
      F sums = across_each(sums_ + first, Add{});
      if (!tile_.is_cached) {
        float sinks[kWidth] = {};
        for (int r = 0; r < count; ++r) sinks[r] = given_[first + r].sink;
        sums = normalizer(load(greatest_ + first), sums, load(sinks));
      }
      for (int r = first; r < first + count; ++r) {
        float* const output = given_[r].output;
        Part part{reinterpret_cast<float*>(results_ + r * vectors_), greatest_[r], sums[r - first]};
        if (!tile_.is_cached) {
          scale_row(part.values, part.sum, width, output);
          continue;
        }
        if (is_first) scale_row(part.values, 1, width, output);
        if (!is_first) part = merge_parts(part_at(output, width), part, width, output);
        output[width] = part.greatest, output[width + 1] = part.sum;
      }
    }
  }

  void add_page(int64_t index) {
    const int64_t token = index * kPageTokens;
    const bool is_plain = plain_begin_ <= token && token + kPageTokens <= plain_end_;
    const Region region =
        is_plain ? Region{0, count_, 0, kPageTokens, 0, kPageVectors} : region_of(token);
    if (region.first >= region.end) return;
    const Page page(layout_, pages_[index]);
    multiply(layout_.key_bytes,
             {queries_, query_stride_, 0, lanes_for(layout_.key_width), page.keys, kPageTokens,
              scores_, kPageVectors, query_scales_, nullptr, page.values},
             region, region.first_vector, region.end_vector);
    if (is_plain) {
      weigh<true, true>(token, page, region);
    } else if (kUnrollsRareCases && region.end_vector - region.first_vector == kPageVectors) {
      weigh<false, true>(token, page, region);
    } else {
      weigh<false, false>(token, page, region);
    }
    const bool has_next = tile_.is_cached && index + 1 < pages_.end;
    multiply(layout_.value_bytes,
             {reinterpret_cast<float*>(scores_), kPageTokens, region.first_slot / kLaneElements,
              lanes_for(region.end_slot), page.values, layout_.padded_value_width(), results_,
              vectors_, factors_, kept_, has_next ? pages_[index + 1] : page.values},
             region, 0, vectors_);
  }

  static int lanes_for(int elements) { return (elements + kLaneElements - 1) / kLaneElements; }

  Region region_of(int64_t token) const {
    int first = count_, end = 0;
    int64_t first_slot = kPageTokens, end_slot = 0;
    for (int r = 0; r < count_; ++r) {
      const int64_t from = greater<int64_t>(given_[r].begin - token, 0);
      const int64_t to = lesser<int64_t>(given_[r].end - token, kPageTokens);
      if (from >= to) continue;
      first = lesser(first, r), end = r + 1;
      first_slot = lesser(first_slot, from), end_slot = greater(end_slot, to);
    }
    // Two vectors of weights make one of codes.
    constexpr int kUnit = kLaneElements * kWidth;
    const int from = first_slot, to = end_slot;
    return {first,
            end,
            from,
            to,
            from / kUnit * kLaneElements,
            (to + kUnit - 1) / kUnit * kLaneElements};
  }

  void multiply(int bytes, PageProduct p, const Region& region, int v, int end_vector) const {
    if constexpr (in_codes || !kMultipliesCodes) {
      if (bytes != 4) {
        with_code_type(bytes, [&](auto code) {
          using Code = decltype(code);
          if constexpr (!in_codes) {
            // Many queries share the work of turning the codes into floats.
            if (region.end - region.first > (kUnrollsRareCases ? 8 : 1)) {
              for (int64_t i = p.first_lane; i < p.end_lane; ++i) {
                for (int c = v * kWidth; c < end_vector * kWidth; c += kWidth)
                  store(spare_ + i * p.columns + c, load_line<Code>(p.matrix, p.columns, i, c));
              }
              p.matrix = spare_, bytes = 4;
              return;
            }
          }
          multiply_page<Code>(p, region.first, region.end, v, end_vector);
        });
      }
    }
    if (!in_codes && bytes == 4) multiply_page<float>(p, region.first, region.end, v, end_vector);
  }

  // Applies the softcap and the mask to one query's scores, and returns their maxima by lane.
  TORCHQ_INLINE F mask_scores(const Query& query, int64_t token, const float* key_scales,
                              int first_vector, int end_vector, F* scores) const {
    const int begin = lesser<int64_t>(greater<int64_t>(query.begin - token, 0), kPageTokens);
    const int end = greater<int64_t>(lesser<int64_t>(query.end - token, kPageTokens), begin);
    const float softcap = tile_.softcap * kLog2E;
    const auto each = [&](auto change) TORCHQ_INLINE_LAMBDA {
      F peak = splat(kHidden);
#pragma GCC unroll 4
      for (int v = first_vector; v < end_vector; ++v) {
        const F score = change(scores[v] * load(key_scales + v * kWidth), v * kWidth);
        const U place = U(lane_indices() + (v * kWidth - begin));
        scores[v] = place < static_cast<uint32_t>(end - begin) ? score : splat(kHidden);
        peak = Greater{}(peak, scores[v]);
      }
      return peak;
    };
    if (softcap != 0) {
      cap_scores(key_scales, softcap, first_vector, end_vector, scores);
      key_scales = kOnes.values;
    }
    if (!query.mask || begin == end) return each([&](F score, int) { return score; });
    // A mask can't be read before its first key, or after the last one that is seen.
    const auto with_mask = [&](const auto* mask, auto change) TORCHQ_INLINE_LAMBDA {
      std::remove_const_t<std::remove_pointer_t<decltype(mask)>> copy[kPageTokens];
      if (token < query.first_key) {
        memset(copy, 0, sizeof(copy));
        memcpy(copy + begin, mask + (token + begin - query.first_key),
               (end - begin) * sizeof(*mask));
      }
      mask = token < query.first_key ? copy : mask + (token - query.first_key);
      return each([&](F score, int i) TORCHQ_INLINE_LAMBDA {
        if (i >= end) return score;
        return change(
            score, i + kWidth <= end ? load_raw(mask + i, Whole{}) : load_raw(mask + i, end - i));
      });
    };
    if (tile_.mask_dtype == Dtype::U8) {
      return with_mask(static_cast<const uint8_t*>(query.mask),
                       [&](F score, I byte) { return byte != 0 ? score : splat(kHidden); });
    }
    return with_mask(static_cast<const float*>(query.mask), [&](F score, I bits) {
      // The least float would overflow. This still swallows the score, as that does in torch.
      score = multiply_add(Greater{}(F(bits), splat(-2e38f)), splat(kLog2E), score);
      return is_hidden_by(F(bits), query.greatest_bias) ? splat(kHidden) : score;
    });
  }

  static TORCHQ_NOINLINE void cap_scores(const float* key_scales, float softcap, int v, int end,
                                         F* scores) {
    for (; v < end; ++v)
      scores[v] = softcap * hyperbolic_tangent(scores[v] * load(key_scales + v * kWidth));
  }

  static constexpr struct Ones {
    constexpr Ones() : values{} {
      for (float& value : values) value = 1;
    }
    float values[kPageTokens];
  } kOnes{};

  // Turns the products with the keys into the weights of the values. A slot that is hidden may hold
  // anything, even NaN. The queries are independent, so separate loops let their chains overlap.
  template <bool is_plain, bool is_whole>
  TORCHQ_NOINLINE void weigh(int64_t token, const Page& page, const Region& region) {
    const int first = region.first, end = region.end;
    const int first_vector = is_whole ? 0 : region.first_vector;
    const int end_vector = is_whole ? kPageVectors : region.end_vector;
    const float *const key_scales = page.key_scales, *const value_scales = page.value_scales;
    F* const all_scores = scores_;
    F peaks[kRoom], totals[kRoom];
    for (int r = end; (r - first) % kWidth != 0; ++r) peaks[r] = splat(kHidden), totals[r] = F{};
    for (int r = first; r < end; ++r) {
      F* const scores = all_scores + r * kPageVectors;
      F peak = splat(kHidden);
      if constexpr (is_plain) {
#pragma GCC unroll 8
        for (int v = 0; v < kPageVectors; ++v)
          peak = Greater{}(peak, scores[v] *= load(key_scales + v * kWidth));
      } else {
        peak = mask_scores(given_[r], token, key_scales, first_vector, end_vector, scores);
      }
      peaks[r] = peak;
    }
    for (int r = first; r < end; r += kWidth) {
      const F before = load(greatest_ + r);
      const F greatest = Greater{}(before, across_each(peaks + r, Greater{}));
      store(greatest_ + r, greatest), store(kept_ + r, power_of_two(before - greatest));
    }
    for (int r = first; r < end; ++r) {
      F* const scores = all_scores + r * kPageVectors;
      const F greatest = splat(greatest_[r]);
      F sum = sums_[r] * kept_[r], peak{}, total{};
#pragma GCC unroll 4
      for (int v = first_vector; v < end_vector; ++v) {
        F weight = power_of_two<in_codes>(scores[v] - greatest);
        sum += weight;
        const F scaled = weight * load(value_scales + v * kWidth);
        scores[v] = weight = is_plain ? scaled : weight == 0 ? F{} : scaled;
        peak = Greater{}(peak, weight), total += weight;
      }
      sums_[r] = sum;
      if constexpr (in_codes) peaks[r] = peak, totals[r] = total;
    }
    if constexpr (in_codes) {
      float inverses[kRoom];
      for (int r = first; r < end; r += kWidth) {
        // A NaN in the totals passes through.
        const F factors = Greater{}(across_each(totals + r, Add{}) * (1 / kGreatestWeightSum),
                                    across_each(peaks + r, Greater{}) * (1.0f / 32767));
        store(factors_ + r, factors), store(inverses + r, inverse_of(factors));
      }
      for (int r = first; r < end; ++r) {
        F* const weights = all_scores + r * kPageVectors;
#pragma GCC unroll 4
        for (int v = first_vector; v < end_vector; v += 2) {
          weights[v / 2] = F(shuffled<even_word>(Words(to_codes(weights[v], inverses[r])),
                                                 Words(to_codes(weights[v + 1], inverses[r]))));
        }
      }
    }
  }

  const Pages& pages_;
  const PageLayout layout_;
  const AttentionTile& tile_;
  const Query* const given_;
  const int count_, query_stride_, vectors_;
  float* const queries_;
  F *const results_, *const scores_;
  float* const spare_;
  int64_t plain_begin_ = 0, plain_end_ = INT64_MAX;  // all queries see these, with nothing added
  // For each query. `factors_` has the scales of its weights' codes.
  float query_scales_[kRoom], greatest_[kRoom], kept_[kRoom], factors_[kRoom];
  F sums_[kMostQueries];
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
