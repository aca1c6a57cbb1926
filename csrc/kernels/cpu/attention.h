// The jobs of attention, which reads its keys and values from *pages* of 64 tokens. A cache keeps
// its pages, and attention without one makes them in scratch. One head's share of a page is:
//
//   | keys [width / 2][64][2] | values [32][padded width][2] | key scales | value scales |
//
// Codes are int16 or int8. They come in pairs along the axis that each product sums over, so both
// products broadcast a pair against a line. A page in scratch may hold floats, which aren't paired.
#pragma once

#include "core/dtype.h"

namespace torchq::cpu {

constexpr int kPageTokens = 64;
constexpr int kMostLanes = 16;  // of any instruction set's vectors

struct PageLayout {
  int64_t key_width, value_width;
  int key_bytes, value_bytes;  // both are 4 for floats

  TORCHQ_INLINE int64_t padded_key_width() const { return round_up(key_width, 2 * kMostLanes); }
  TORCHQ_INLINE int64_t padded_value_width() const { return round_up(value_width, kMostLanes); }
  TORCHQ_INLINE int64_t values_at() const {
    return round_up(key_width, 2) * kPageTokens * key_bytes;
  }
  TORCHQ_INLINE int64_t scales_at() const {
    return values_at() + padded_value_width() * kPageTokens * value_bytes;
  }
  TORCHQ_INLINE int64_t bytes() const { return scales_at() + 2 * kPageTokens * sizeof(float); }
};

// One head's share of the pages from `first` to `end`.
struct Pages {
  PageLayout layout;
  uint8_t* const* table;
  int64_t first, end, head_offset;
  int64_t origin = 0;  // the page that its text starts in

  TORCHQ_INLINE uint8_t* operator[](int64_t page) const {
    return table[page - first] + head_offset;
  }
};

// One head's keys and values, as rows of floats, for some adjacent slots of a page.
struct PageRows {
  float *keys, *values;
  int64_t key_stride, value_stride;
  int first_slot, tokens;
};

// A bias hides its key if it is this far below the greatest of its row.
constexpr float kHidingBias = 1e8f;

// A row of a mask hides the keys outside this range. A plain one does nothing else.
struct MaskRow {
  int64_t begin, end;
  float greatest;
  bool is_plain;
};

// One head of one token.
struct Query {
  const float* data;
  float* output;
  int64_t begin, end;  // the tokens that it may see
  const void* mask;    // null if that is plain
  int64_t first_key;   // the token that the mask starts at
  float greatest_bias;
  int head;
};

// A cache is summed in *parts*, which threads can share. They are cut by position alone and merged
// in order, so a query's result has the same bits however it is batched. Before it is normalized,
// a query's attention to one or more parts is:
//
//   | weighted values [width] | greatest score | sum of the weights |
TORCHQ_INLINE int64_t part_floats(int64_t width) { return width + 2; }

// The first parts are short, so that even a short cache has several.
TORCHQ_INLINE int64_t end_of_part(int64_t page, int64_t origin) {
  return ((page - origin) | (page - origin < 32 ? 3 : 15)) + 1 + origin;
}

constexpr int kMostQueries = 64;

// Queries that share a head of the keys.
struct AttentionTile {
  const Query* queries;
  int count;
  int64_t first_page, end_page;
  // The least and the greatest of their ranges' ends.
  int64_t begin, end, last_begin, first_end;
  bool has_masks;
  float scale, softcap;
  const float* sinks;  // for each head, or null
  Dtype mask_dtype;
  bool is_cached;  // if so, each output is a part, and sinks are left to `join_parts`
};

TORCHQ_INLINE int64_t attention_scratch_bytes(const PageLayout& layout) {
  const int64_t widths = layout.padded_key_width() + layout.padded_value_width();
  return (kMostQueries + kPageTokens) * (widths + kPageTokens) * sizeof(float);
}

struct AttentionKernels {
  bool multiplies_codes;  // whether pages of int16 are faster than pages of floats
  MaskRow (*scan_mask)(Array row, int keys);
  // Floats can only be written from the first slot, and not read.
  void (*write_page)(const PageLayout&, const PageRows&, uint8_t* page, float* scratch);
  void (*read_page)(const PageLayout&, const PageRows&, uint8_t* page, float* scratch);
  void (*attend)(const Pages&, const AttentionTile&, float* scratch);
  // Turns one token's parts into its attention. Each head has room for `room`, and uses `count`.
  void (*join_parts)(const float* parts, int64_t heads, int64_t room, int64_t count, int64_t width,
                     const float* sinks, float* output);
};

}  // namespace torchq::cpu
