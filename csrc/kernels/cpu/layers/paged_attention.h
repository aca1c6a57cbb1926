// A tile's attention, one page at a time. Each query keeps its greatest score so far, and scales
// its sums down when a later page has a greater one.
//
//   scratch   | queries | results | scores, then weights [queries][64] | spare |
//
// No query's arithmetic depends on the others in its tile.
#pragma once

#include "kernels/cpu/layers/activations.h"
#include "kernels/cpu/layers/attention_mask.h"
#include "kernels/cpu/layers/kv_cache.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kPageVectors = kPageTokens / kWidth;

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
        vectors_(ceil_div(layout_.value_width, kWidth)),
        queries_(scratch),
        results_(
            reinterpret_cast<F*>(scratch + count_ * layout_.padded_key_width() / kLaneElements)),
        scores_(results_ + count_ * vectors_),
        spare_(reinterpret_cast<float*>(scores_ + count_ * kPageVectors)) {}

  void run() {
    const int64_t first_page = tile_.first_page, end_page = tile_.end_page;
    if (first_page < end_page) {
      if (tile_.is_cached && first_page == pages_.first) {
        for (int i = 0; i < layout_.values_at(); i += 256)
          prefetch<256, Cache::Second>(pages_[first_page], i);
      }
      read_queries();
    }
    int64_t page = first_page;
    do {
      const bool is_first = page == first_page;
      start_part();
      const int64_t stop =
          tile_.is_cached ? lesser(end_of_part(page, pages_.origin), end_page) : end_page;
      for (; page < stop; ++page) {
        const int64_t token = page * kPageTokens;
        Region region{0, count_, slot_of(tile_.begin - token), slot_of(tile_.end - token),
                      !tile_.has_masks};
        if (region.first_slot != slot_of(tile_.last_begin - token) ||
            region.end_slot != slot_of(tile_.first_end - token))
          region = region_of(token);
        if (region.first_slot < region.end_slot) add_page(page, region);
      }
      finish_part(is_first);
    } while (page < end_page);
  }

 private:
  static constexpr int kLaneElements = in_codes ? 2 : 1, kRoom = kMostQueries + kWidth;

  // The queries that see some of a page, and the slots that any of them sees.
  struct Region {
    int first, end, first_slot, end_slot;
    bool is_plain;  // whether each sees all of those, with nothing added
  };

  static int slot_of(int64_t offset) {
    return lesser<int64_t>(greater<int64_t>(offset, 0), kPageTokens);
  }

  Region region_of(int64_t token) const {
    Region region{count_, 0, kPageTokens, 0, false};
    for (int r = 0; r < count_; ++r) {
      const int from = slot_of(given_[r].begin - token), to = slot_of(given_[r].end - token);
      if (from >= to) continue;
      region = {lesser(region.first, r), r + 1, lesser(region.first_slot, from),
                greater(region.end_slot, to), false};
    }
    return region;
  }

  TORCHQ_NOINLINE void read_queries() {
    const int width = layout_.key_width, padded = layout_.padded_key_width();
    const float scale = tile_.softcap != 0 ? tile_.scale / tile_.softcap : tile_.scale * kLog2E;
    for (int first = 0; first < count_; first += kWidth) {
      const int end = lesser(first + kWidth, count_);
      for (int r = first; r < end; ++r) {
        query_rows_[r] = given_[r].data;
        weight_rows_[r] = reinterpret_cast<float*>(scores_ + r * kPageVectors);
        if (layout_.key_bytes != 1) continue;
        float* const to = in_codes ? spare_ + (r - first) * padded : queries_ + r * padded;
        query_rows_[r] = spread_outliers(query_rows_[r], width, to);
      }
      F scales = splat(scale);
      if constexpr (in_codes) {
        int16_t* const codes = reinterpret_cast<int16_t*>(queries_) + first * padded;
        scales *= encode_rows(query_rows_ + first, end - first, width, codes, padded);
        for (int r = first; r < end; ++r) query_rows_[r] = queries_ + r * padded / 2;
      }
      store(query_scales_ + first, scales);
    }
  }

  void start_part() {
    memset(results_, 0, count_ * vectors_ * sizeof(F));
    memset(sums_, 0, count_ * sizeof(F));
    for (int r = 0; r < count_ + kWidth - 1; r += kWidth)
      store(greatest_ + r, splat(-__FLT_MAX__)), store(factors_ + r, splat(1.0f));
  }

  TORCHQ_NOINLINE void finish_part(bool is_first) {
    for (int first = 0; first < count_; first += kWidth) {
      const int count = lesser(count_ - first, kWidth), stride = vectors_ * kWidth;
      const F sums = across_rows(sums_ + first, count, F{}, Add{});
      const Query* const queries = given_ + first;
      const float* const results = reinterpret_cast<float*>(results_) + first * stride;
      if (tile_.is_cached) {
        for (int r = 0, width = layout_.value_width; r < count; ++r) {
          float* const output = queries[r].output;
          Part part{results + r * stride, greatest_[first + r], sums[r]};
          if (is_first) scale_row(part.values, 1, width, output);
          if (!is_first) part = merge_parts(part_at(output, width), part, width, output);
          output[width] = part.greatest, output[width + 1] = part.sum;
        }
        continue;
      }
      F sinks = splat(kHidden);
      for (int r = 0; tile_.sinks && r < count; ++r) sinks[r] = tile_.sinks[queries[r].head];
      const F factors = normalizer(load(greatest_ + first), sums, sinks);
      with_width(layout_.value_width, [&](auto width) TORCHQ_INLINE_LAMBDA {
        for (int r = 0; r < count; ++r)
          scale_row(results + r * stride, factors[r], width, queries[r].output);
      });
    }
  }

  void add_page(int64_t index, const Region& region) {
    const Page page(layout_, pages_[index]);
    const uint8_t *next_keys = nullptr, *next_values = nullptr;
    if (tile_.is_cached) {
      // After a head's last page comes the next head's first.
      next_keys =
          index + 1 < pages_.end ? pages_[index + 1] : pages_[pages_.first] + layout_.bytes();
      next_values = next_keys + layout_.values_at();
      for (int i = 0; i < 2; ++i)
        prefetch<256, Cache::Second>(next_keys, layout_.scales_at() + 256 * i);
    }
    // A value that is not finite spoils its score instead, where a mask can hide it.
    for (int i = 0; i < kPageTokens; i += kWidth) {
      const F scales = load(page.value_scales + i), check = scales - scales;
      store(key_scales_ + i, load(page.key_scales + i) + check);
      store(value_scales_ + i, check == 0 ? scales : F{});
    }
    const int first_vector = region.first_slot / kWidth;
    const int end_vector = (region.end_slot + kWidth - 1) / kWidth;
    multiply(layout_.key_bytes,
             {query_rows_, 0, lanes_for(layout_.key_width), page.keys, kPageTokens, scores_,
              kPageVectors, query_scales_, key_scales_, nullptr, next_keys},
             region, first_vector, end_vector);
    if (tile_.softcap != 0) cap_scores(region, first_vector, end_vector);
    weigh_span(index * kPageTokens, region);
    multiply(
        layout_.value_bytes,
        {weight_rows_, region.first_slot / kLaneElements, lanes_for(region.end_slot), page.values,
         layout_.padded_value_width(), results_, vectors_, factors_, nullptr, kept_, next_values},
        region, 0, vectors_);
  }

  static int lanes_for(int elements) { return (elements + kLaneElements - 1) / kLaneElements; }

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

  // The queries' scales have already divided the scores by the cap.
  TORCHQ_NOINLINE void cap_scores(const Region& region, int first_vector, int end_vector) const {
    for (int r = region.first; r < region.end; ++r) {
      F* const scores = scores_ + r * kPageVectors;
      for (int v = first_vector; v < end_vector; ++v)
        scores[v] = tile_.softcap * kLog2E * hyperbolic_tangent(scores[v]);
    }
  }

  // Weighs the least aligned span of the page that has the region.
  template <int slots = kPageTokens>
  void weigh_span(int64_t token, const Region& region) {
    if constexpr (kUnrollsRareCases && slots > kLaneElements * kMostLanes) {
      if ((region.first_slot ^ (region.end_slot - 1)) < slots / 2)
        return weigh_span<slots / 2>(token, region);
    }
    weigh<slots / kWidth>(token, region, region.first_slot & -slots);
  }

  // Turns the scores into the weights of the values. A slot that is hidden may hold
  // anything, even NaN. The queries are independent, so separate loops let their chains overlap.
  template <int vectors>
  TORCHQ_NOINLINE void weigh(int64_t token, const Region region, int slot) {
    const int first = region.first, end = region.end;
    F* const all_scores = scores_ + slot / kWidth;
    F peaks[kRoom], totals[kRoom], value_scales[vectors];
    for (int v = 0; v < vectors; ++v) value_scales[v] = load(value_scales_ + slot + v * kWidth);
    if (!region.is_plain) {
      const auto mask =
          tile_.mask_dtype == Dtype::U8 ? mask_rows<vectors, uint8_t> : mask_rows<vectors, float>;
      mask(all_scores + first * kPageVectors, given_ + first, end - first, token + slot,
           peaks + first);
    } else if (region.end_slot - region.first_slot < vectors * kWidth) {
      for (int r = first; r < end; ++r) {
        peaks[r] =
            keep_scores<vectors>(all_scores + r * kPageVectors, region.first_slot - slot,
                                 region.end_slot - slot, [&](F score, int) { return score; });
      }
    } else {
      for (int r = first; r < end; ++r) {
        F peak = all_scores[r * kPageVectors];
#pragma GCC unroll 8
        for (int v = 1; v < vectors; ++v) peak = Greater{}(peak, all_scores[r * kPageVectors + v]);
        peaks[r] = peak;
      }
    }
    for (int r = first; r < end; r += kWidth) {
      const F before = load(greatest_ + r);
      const F greatest =
          Greater{}(before, across_rows(peaks + r, end - r, splat(kHidden), Greater{}));
      store(greatest_ + r, greatest), store(kept_ + r, power_of_two(before - greatest));
    }
    for (int r = first; r < end; ++r) {
      F* const scores = all_scores + r * kPageVectors;
      const F greatest = splat(greatest_[r]);
      F sum = sums_[r] * kept_[r], peak{}, total{};
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) {
        F weight = power_of_two<in_codes>(scores[v] - greatest);
        sum += weight, scores[v] = weight *= value_scales[v];
        peak = v == 0 ? weight : Greater{}(peak, weight), total = v == 0 ? weight : total + weight;
      }
      sums_[r] = sum;
      if constexpr (in_codes) peaks[r] = peak, totals[r] = total;
    }
    if constexpr (in_codes) {
      float inverses[kRoom];
      for (int r = first; r < end; r += kWidth) {
        // A NaN in the totals passes through.
        const F factors =
            Greater{}(across_rows(totals + r, end - r, F{}, Add{}) * (1 / kGreatestWeightSum),
                      across_rows(peaks + r, end - r, F{}, Greater{}) * (1.0f / 32767));
        store(factors_ + r, factors), store(inverses + r, inverse_of(factors));
      }
      for (int r = first; r < end; ++r) {
        const F* const weights = all_scores + r * kPageVectors;
        F* const codes = scores_ + r * kPageVectors + slot / kWidth / 2;
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v += 2)
          codes[v / 2] = F(
              low_halves(to_codes(weights[v], inverses[r]), to_codes(weights[v + 1], inverses[r])));
      }
    }
  }

  const Pages& pages_;
  const PageLayout layout_;
  const AttentionTile& tile_;
  const Query* const given_;
  const int count_, vectors_;
  float* const queries_;
  F *const results_, *const scores_;
  float* const spare_;
  float key_scales_[kPageTokens], value_scales_[kPageTokens];
  // For each query. `factors_` has the scales of its weights' codes.
  float query_scales_[kRoom], greatest_[kRoom], kept_[kRoom], factors_[kRoom];
  F sums_[kMostQueries];
  const float *query_rows_[kMostQueries], *weight_rows_[kMostQueries];
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
