// Adds attention to a schedule, with its keys and values in rows of floats or in a cache.
#pragma once

#include <optional>

#include "engine/kv_cache.h"

namespace torchq::cpu {

// An attention mask or bias as [sequences][heads][queries][keys], where any of the first three may
// be 1. It notes once which keys each query sees, for all the layers that use it.
//
// Bytes hide the keys that they are 0 for. Floats are added to the scores, and hide each key that
// is at -infinity, or 1e8 or more below the greatest of its row. A hidden key may hold anything,
// even NaN. As in torch, a query that sees no key gives zeros.
class TORCHQ_EXPORT Mask {
 public:
  // `data` is U8 or F32, has adjacent keys, and must outlive this.
  Mask(Array data, const int64_t (&sizes)[4], const int64_t (&strides)[3]);

  // Whether no query sees a later key than its own, where the last query's own is the last key.
  bool is_causal(int64_t queries) const;

  // No query of the sequence sees this key, or a later one.
  int64_t end_of_keys(int64_t sequence) const;
  // How many of the sequence's first keys are padding, which only other padding may see.
  int64_t padding_of(int64_t sequence) const;
  // No query of the sequence sees an earlier key than this.
  int64_t first_key(int64_t sequence) const;

  Dtype dtype() const { return data_.dtype; }
  // Throws unless it has that many sequences, heads and queries, or broadcasts to them.
  void check_covers(int64_t sequences, int64_t heads, int64_t queries) const;
  // Narrows the keys that a query sees, and gives it the row if that does more.
  void apply(int64_t sequence, int64_t head, int64_t number, Query& query) const {
    const auto offset = [&](const int64_t* strides) {
      return sequence * strides[0] + head * strides[1] + number * strides[2];
    };
    const MaskRow& row = rows_[offset(row_strides_)];
    query.begin = query.first_key + row.begin;
    query.end = lesser(query.end, query.first_key + row.end);
    if (row.is_plain) return;
    query.mask = (data_ + offset(strides_)).data, query.greatest_bias = row.greatest;
  }

 private:
  std::span<const MaskRow> rows_of(int64_t sequence) const;

  Array data_;
  int64_t sizes_[4], strides_[3], row_strides_[3];  // a broadcast axis has strides of 0
  std::vector<MaskRow> rows_;
};

// score = softcap * tanh(scale * query . key / softcap) + mask, or without the cap if that is 0.
struct Scoring {
  int64_t heads = 0;  // of the queries; adjacent ones share a head of the keys
  float scale = 1, softcap = 0;
  bool is_causal = false;        // as in torch: query i sees keys 0 to i
  const float* sinks = nullptr;  // for each head, a score that takes weight but has no value
  const Mask* mask = nullptr;
  bool generates = false;  // if so, a prompt's queries must be treated as later, single ones are
};

struct Attention {
  Scoring scoring;
  Heads query, key, value;
  int64_t sequences, queries, keys;  // the last two are those of one sequence
  int64_t key_heads, key_width, value_width;
  int64_t first_sequence = 0;  // the mask's sequence for the first of these
};

// `output` is [sequences][queries][heads][value_width].
TORCHQ_EXPORT void add_attention(Schedule&, const Attention&, float* output);

// Some queries of one sequence, and the cached tokens that they may see.
struct CachedQueries {
  Segment segment;      // its position is where its new keys go, if there are any
  int64_t first_query;  // the first one's number, for the mask and for `is_causal`
  // The token `first_key` is key 0, for both of those too. The mask may have keys beyond `end_key`.
  int64_t first_key, end_key;
};

struct CachedAttention {
  Scoring scoring;
  const KvCache* cache;
  std::span<const CachedQueries> queries;  // they are copied
  Heads query;
  // A key and a value for each query, which are written to the cache before it is read.
  std::optional<Heads> new_keys = {}, new_values = {};
};

// Writes the rows from `begin` to `end` of [rows][heads][value_width], given that array's start.
// Several threads may call it at once, even for the same rows, each with an array of its own.
using RowWriter = std::function<void(int64_t begin, int64_t end, float* output)>;

// Threads share a long cache by its pages, and their parts must be joined. That is left to the
// caller, who may do it within the next stage, and then releases `parts`.
struct AttentionParts {
  RowWriter join;
  const void* parts;
};

// The attentions differ only in their queries, their masks, and their caches, which have one
// format. The rows of all their queries follow one another from 0.
TORCHQ_EXPORT AttentionParts add_attention(Schedule&, std::span<const CachedAttention>);

}  // namespace torchq::cpu
