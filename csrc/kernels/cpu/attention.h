// A decoder's keys and values, and the jobs that write them and attend to them.
//
// Each head of each sequence has a run of *pages*. A page holds 64 tokens as int16 or int8 codes,
// with a scale for each key and each value:
//
//   | keys [width][64] | values [64][padded width] | key scales [64] | value scales [64] |
//
// Keys are transposed, so that both of attention's products broadcast a float against a line.
#pragma once

#include "core/dtype.h"

namespace torchq::cpu {

constexpr int kPageTokens = 64;
// Lines are read in whole multiples of this many codes, which is two of the widest vectors.
constexpr int kLineUnit = 32;

struct PageLayout {
  int64_t width;
  int code_bytes;

  TORCHQ_INLINE int64_t padded_width() const { return round_up(width, kLineUnit); }
  TORCHQ_INLINE int64_t values_at() const { return width * kPageTokens * code_bytes; }
  TORCHQ_INLINE int64_t scales_at() const {
    return values_at() + padded_width() * kPageTokens * code_bytes;
  }
  TORCHQ_INLINE int64_t bytes() const { return scales_at() + 2 * kPageTokens * sizeof(float); }
};

// The pages of one head. Those before `first_page` have left a sliding window, and are gone.
struct Pages {
  PageLayout layout;
  uint8_t* data;
  int64_t first_page;

  TORCHQ_INLINE uint8_t* operator[](int64_t page) const {
    return data + (page - first_page) * layout.bytes();
  }
};

// x / sqrt(mean(x²) + epsilon) * (weight + shift). There is no norm if the weight is absent.
struct RmsNorm {
  Array weight;
  float epsilon = 0, shift = 0;
};

// What is done to each query or key before they meet. `cos` and `sin` are [tokens][rotary_width].
struct Positioning {
  RmsNorm norm;
  const float *cos = nullptr, *sin = nullptr;
  int64_t rotary_width = 0;
};

// One head's keys and values of some tokens, outside the cache. Tokens are `stride` floats apart.
struct Entries {
  float *keys, *values;
  int64_t stride;
  int64_t past;  // the count of tokens before the first of these
};

// The queries that share one head of the cache. They are numbered as [tokens][group].
struct Queries {
  const float* data;
  int64_t stride, group, past;
  Positioning positioning;
  float scale;
  int64_t window;       // how many tokens a query sees, with its own
  const uint8_t* mask;  // zero for each hidden token, padded to whole pages; or null
};

// A *part* is one query's attention to some of the pages, before it is normalized:
//
//   | weighted values [width] | greatest score | sum of the weights |
TORCHQ_INLINE int64_t part_floats(int64_t width) { return width + 2; }

struct AttentionTile {
  int64_t first_query, queries, first_page, end_page;
  float* parts;  // that of query 0
  int64_t token_stride, head_stride;
};

// One head of one sequence. Rows are `stride` floats apart in all four arrays.
struct AttentionJob {
  const float *query, *key, *value;
  float* output;
  int64_t keys, width, stride;
  float scale;
  bool is_causal;
  const float* mask;  // added to the scores, or null
  int64_t mask_stride;
};

constexpr int kQueriesInTask = 48;

// Rows of keys and values are padded to whole blocks of 64 floats.
TORCHQ_INLINE int64_t attention_scratch_floats(int64_t keys, int64_t width) {
  return (2 * (width + 64) + kQueriesInTask) * (keys + 64) + kQueriesInTask * (width + 64);
}

constexpr int kMostParts = 24;

TORCHQ_INLINE int64_t cache_scratch_floats(const PageLayout& layout) {
  return (2 * kQueriesInTask + kPageTokens) * layout.padded_width() +
         kQueriesInTask * (kPageTokens + 16);
}

struct AttentionKernels {
  // The first arranges the keys and values in the scratch, for any number of calls to the second.
  void (*prepare_attention)(const AttentionJob&, float* scratch);
  void (*attend)(const AttentionJob&, int64_t first_query, int queries, float* scratch);
  void (*write_cache)(const Pages&, const Entries&, const Positioning&, int64_t first_token,
                      int64_t end_token, float* scratch);
  void (*read_cache)(const Pages&, const Entries&, int64_t tokens, float* scratch);
  // Writes one part for each of at most kQueriesInTask queries.
  void (*attend_to_cache)(const Pages&, const Queries&, const AttentionTile&, float* scratch);
  // Turns one token's parts, as [heads][count], into its attention. The count is at most
  // kMostParts. Each head may have a *sink*, which is a score that takes weight but has no value.
  void (*join_parts)(const float* parts, int64_t heads, int64_t count, int64_t width, Array sinks,
                     float* output);
};

}  // namespace torchq::cpu
