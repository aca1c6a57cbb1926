// One layer's keys and values, for any number of sequences.
//
// Each sequence has a table of pages, and a page holds kPageTokens tokens of all heads. Sequences
// and copies of the cache share pages, and a shared page is copied before it is written. So forking
// a sequence, for a beam, a prefix or a draft, copies only its table.
#pragma once

#include <span>

#include "engine/schedule.h"
#include "kernels/cpu/attention.h"

namespace torchq::cpu {

struct CacheFormat {
  int64_t heads, key_width, value_width;
  int key_bytes, value_bytes;  // of a code, each 1 or 2

  bool operator==(const CacheFormat&) const = default;
};

// Floats as [tokens][heads][width], where tokens are counted through all sequences.
struct Heads {
  float* data;
  int64_t token_stride, head_stride;
};

// Some tokens of one sequence, which are adjacent rows of a step. A step's tokens are flat: it is a
// list of these, which may differ in length.
struct Segment {
  int64_t sequence, first_row, tokens;
  int64_t position;  // of the first, in its sequence
};

// Threads may use different copies of a cache at once, but not the same one.
class TORCHQ_EXPORT KvCache {
 public:
  // Each sequence starts empty, at the token `start`.
  KvCache(const CacheFormat&, int64_t sequences, int64_t start);

  const CacheFormat& format() const;
  int64_t sequences() const;
  // A sequence holds the tokens from its start up to its length.
  int64_t start(int64_t sequence) const;
  int64_t length(int64_t sequence) const;
  int64_t bytes() const;  // counts a shared page once

  // Sequence i becomes what `sources[i]` was. This forks, reorders and drops sequences.
  void select(std::span<const int64_t> sources);
  // Gives a sequence pages of its own for that many tokens after its length, which stays as it is.
  void reserve(int64_t sequence, int64_t tokens);
  // Truncates a sequence, or extends it over reserved tokens that have been written.
  void set_length(int64_t sequence, int64_t length);
  // Frees the pages that have left a sliding window.
  void forget_before(int64_t sequence, int64_t token);
};

// Each copies between rows of floats and the segments' tokens, which are held or reserved.
TORCHQ_EXPORT void add_cache_write(Schedule&, const KvCache&, std::span<const Segment>,
                                   const Heads& keys, const Heads& values);
TORCHQ_EXPORT void add_cache_read(Schedule&, const KvCache&, std::span<const Segment>,
                                  const Heads& keys, const Heads& values);

}  // namespace torchq::cpu
