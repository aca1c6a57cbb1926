// Causal attention to the pages of a cache, one page at a time. Each query keeps its greatest score
// so far, and scales its sums down when a later page has a greater one.
//
//   scratch   | queries | results | scores [queries][64] | sums | a page as floats |
//
// A few queries multiply the codes as they are. More have each page converted first.
#pragma once

#include "kernels/cpu/layers/activations.h"
#include "kernels/cpu/layers/attention.h"
#include "kernels/cpu/layers/kv_cache.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kPageVectors = kPageTokens / kWidth, kFewQueries = 8;

class PageAttention {
 public:
  PageAttention(const Pages& pages, const Queries& queries, const AttentionTile& tile,
                float* scratch)
      : pages_(pages),
        given_(queries),
        tile_(tile),
        count_(tile.queries),
        width_(pages.layout.width),
        vectors_(pages.layout.padded_width() / kWidth),
        queries_(reinterpret_cast<F*>(scratch)),
        results_(queries_ + kQueriesInTask * vectors_),
        scores_(results_ + kQueriesInTask * vectors_),
        sums_(scores_ + kQueriesInTask * kPageVectors),
        converted_(sums_ + kQueriesInTask) {}

  void start() {
    for (int i = 0; i < 8192; i += 256) prefetch<256, Cache::Second>(pages_[tile_.first_page], i);
    const int padded_count = round_up(count_, kPanelRows);
    memset(queries_, 0, count_ * vectors_ * sizeof(F));
    memset(results_, 0, padded_count * vectors_ * sizeof(F));
    fill(kept_, padded_count, 0.0f);
    int64_t token = tile_.first_query / given_.group, head = tile_.first_query % given_.group;
    for (int r = 0; r < count_; ++r, ++head) {
      if (head == given_.group) head = 0, ++token;
      F* const query = queries_ + r * vectors_;
      position(given_.positioning, token, given_.data + token * given_.stride + head * width_,
               width_, reinterpret_cast<float*>(query));
      spread_outliers(pages_.layout, query);
      for (int v = 0; v < vectors_; ++v) query[v] *= given_.scale;
      ends_[r] = given_.past + token + 1;
      parts_[r] = tile_.parts + token * tile_.token_stride + head * tile_.head_stride;
      greatest_[r] = -__FLT_MAX__, sums_[r] = F{};
    }
  }

  template <class Code>
  void add_page(int64_t index) {
    const Page<Code> page(pages_, index);
    const int tokens = lesser<int64_t>(ends_[count_ - 1] - index * kPageTokens, kPageTokens);
    const int key_vectors = round_up(tokens, kLineUnit) / kWidth;
    multiply<Code>({reinterpret_cast<float*>(queries_), vectors_ * kWidth, width_, page.keys,
                    kPageTokens, scores_, kPageVectors},
                   key_vectors);
    weigh(index * kPageTokens, key_vectors, page.key_scales, page.value_scales);
    multiply<Code>({reinterpret_cast<float*>(scores_), kPageTokens, tokens, page.values,
                    vectors_ * kWidth, results_, vectors_, kept_},
                   vectors_);
  }

  void finish() const {
    for (int r = 0; r < count_; ++r) {
      memcpy(parts_[r], results_ + r * vectors_, width_ * sizeof(float));
      parts_[r][width_] = greatest_[r];
      parts_[r][width_ + 1] = across_lanes(sums_[r], Add{})[0];
    }
  }

 private:
  template <class Code>
  TORCHQ_NOINLINE void multiply(const FloatProduct<Code>& p, int vectors) const {
    if (kUnrollsRareCases && count_ <= kFewQueries) {
      for (int first = 0; first < count_;) {
        // Six queries go as two threes, which keep more sums in flight than four and two.
        const int height = count_ - first == 6 ? 3 : lesser(count_ - first, 4);
        if (height == 1) multiply_floats<1>(p, first, first + 1, vectors);
        if (height == 2) multiply_floats<2>(p, first, first + 2, vectors);
        if (height == 3) multiply_floats<3>(p, first, first + 3, vectors);
        if (height == 4) multiply_floats<4>(p, first, first + 4, vectors);
        first += height;
      }
      return;
    }
    for (int64_t v = 0; v < p.depth * p.line_stride / kWidth; ++v) {
      prefetch<64, Cache::Second>(p.matrix + v * kWidth, 8192);
      converted_[v] = load(p.matrix + v * kWidth);
    }
    multiply_floats(
        FloatProduct<float>{p.rows, p.row_stride, p.depth, reinterpret_cast<float*>(converted_),
                            p.line_stride, p.result, p.result_stride, p.kept},
        0, count_, vectors);
  }

  // Turns the products with the keys' codes into the weights of the values' codes. A slot that is
  // hidden may hold anything, even NaN.
  TORCHQ_NOINLINE void weigh(int64_t first_token, int vectors, const float* key_scales,
                             const float* value_scales) {
    const F hidden = splat(-__builtin_inff());
    const uint8_t* const mask = given_.mask ? given_.mask + first_token : nullptr;
    for (int r = 0; r < count_; ++r) {
      F* const scores = scores_ + r * kPageVectors;
      const int64_t reach = ends_[r] - first_token;
      const int end = lesser<int64_t>(reach, kPageTokens);
      const int begin = greater<int64_t>(reach - given_.window, 0);
      const bool sees_all = !mask && begin == 0 && end == kPageTokens;
      F greatest = splat(greatest_[r]);
      for (int v = 0; v < vectors; ++v) {
        F score = scores[v] * load(key_scales + v * kWidth);
        if (!sees_all) {
          const I slots = lane_indices() + v * kWidth;
          I is_seen = (slots >= begin) & (slots < end);
          if (mask) is_seen &= load_raw(mask + v * kWidth, Whole{}) != 0;
          score = is_seen ? score : hidden;
        }
        greatest = Greater{}(greatest, scores[v] = score);
      }
      greatest = across_lanes(greatest, Greater{});
      kept_[r] = greatest_[r] - greatest[0], greatest_[r] = greatest[0];
    }
    // The queries are independent, so separate loops let their long chains overlap.
    for_each_vector(0, count_, [&](int r, auto lanes) TORCHQ_INLINE_LAMBDA {
      store(kept_ + r, softmax_weight(load(kept_ + r, lanes)), lanes);
    });
    for (int r = 0; r < count_; ++r) {
      F* const scores = scores_ + r * kPageVectors;
      const F greatest = splat(greatest_[r]);
      F sum = sums_[r] * kept_[r];
      for (int v = 0; v < vectors; ++v) {
        const F weight = softmax_weight(scores[v] - greatest);
        sum += weight;
        scores[v] = weight == 0 ? F{} : weight * load(value_scales + v * kWidth);
      }
      sums_[r] = sum;
    }
  }

  const Pages& pages_;
  const Queries& given_;
  const AttentionTile& tile_;
  const int count_, width_, vectors_;
  F *const queries_, *const results_, *const scores_, *const sums_, *const converted_;
  // For each query. `ends_` counts the tokens up to and including its own.
  float greatest_[kQueriesInTask], kept_[kQueriesInTask];
  int64_t ends_[kQueriesInTask];
  float* parts_[kQueriesInTask];
};

void attend_to_cache(const Pages& pages, const Queries& queries, const AttentionTile& tile,
                     float* scratch) {
  PageAttention attention(pages, queries, tile, scratch);
  attention.start();
  with_code_type(pages.layout, [&](auto code) {
    using Code = decltype(code);
    for (int64_t page = tile.first_page; page < tile.end_page; ++page)
      attention.add_page<Code>(page);
  });
  attention.finish();
}

// As in torch, a query that can see no key gives zeros.
void join_parts(const float* parts, int64_t heads, int64_t count, int64_t width, Array sinks,
                float* output) {
  const int64_t stride = part_floats(width);
  for (int64_t head = 0; head < heads; ++head, parts += count * stride, output += width) {
    float sink = -__FLT_MAX__, weights[kMostParts];
    if (sinks.data)
      sink = as_values(sinks, [&](const auto* all) { return load(all + head, 1)[0]; });
    float greatest = sink;
    for (int p = 0; p < count; ++p) {
      greatest = greater(greatest, weights[p] = parts[p * stride + width]);
    }
    float sum = sinks.data ? softmax_weight(splat(sink - greatest))[0] : 0;
    for (int p = 0; p < count; ++p) {
      weights[p] = count == 1 && !sinks.data ? 1 : softmax_weight(splat(weights[p] - greatest))[0];
      sum += weights[p] * parts[p * stride + width + 1];
    }
    const float factor = sum == 0 ? 0 : 1 / sum;
    for_each_vector(0, width, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
      F total{};
      for (int p = 0; p < count; ++p)
        total = multiply_add(load(parts + p * stride + i, lanes), splat(weights[p]), total);
      store(output + i, total * factor, lanes);
    });
  }
}

constexpr AttentionKernels kAttention = {prepare_attention, attend, write_cache, read_cache, attend_to_cache, join_parts};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
