// One layer's keys and values, for any number of sequences.
//
// Each sequence has a table of pages, and a page holds kPageTokens tokens of all heads. Sequences
// and copies of the cache share pages, and a shared page is copied before it is written. So forking
// a sequence, for a beam, a prefix or a draft, copies only its table.
#pragma once

#include <memory>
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

  float* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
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

  const CacheFormat& format() const { return format_; }
  int64_t sequences() const { return sequences_.size(); }
  // A sequence holds the tokens from its start up to its length.
  int64_t start(int64_t sequence) const { return at(sequence).start - shift(sequence); }
  int64_t length(int64_t sequence) const { return at(sequence).length - shift(sequence); }
  int64_t bytes() const;  // counts a shared page once

  // Moves an empty sequence so that the token after its padding starts a page. Its sums are then
  // grouped as if it had none. Each token's *slot* is its number plus the shift.
  void align(int64_t sequence, int64_t padding);
  int64_t shift(int64_t sequence) const { return at(sequence).shift; }
  int64_t origin(int64_t sequence) const { return at(sequence).origin; }  // that page

  // Sequence i becomes what `sources[i]` was. This forks, reorders and drops sequences.
  void select(std::span<const int64_t> sources);
  // Gives a sequence pages of its own for that many tokens after its length, which stays as it is.
  void reserve(int64_t sequence, int64_t tokens);
  // Truncates a sequence, or extends it over reserved tokens that have been written.
  void set_length(int64_t sequence, int64_t length);
  // Frees the pages that have left a sliding window.
  void forget_before(int64_t sequence, int64_t token);
  // Lets each sequence share the leading pages that equal those of the sequence before it, as the
  // beams of one prompt do. It is for after `set_length`, since it may share a reserved page.
  void share_equal_pages();

  PageLayout layout() const;
  // Appends the pages that have a sequence's slots from `begin` to `end`, and returns the number
  // of the first. Throws unless those are held or reserved, and for writing, in pages of its own.
  int64_t list_pages(int64_t sequence, int64_t begin, int64_t end, bool for_writing,
                     std::vector<uint8_t*>& pages) const;

 private:
  class Pool;
  using Page = std::shared_ptr<uint8_t>;

  // These count slots.
  struct Sequence {
    int64_t start, length;
    int64_t end;              // of the tokens that are held or reserved
    std::vector<Page> pages;  // from the one that has `start`
    int64_t shift = 0, origin = 0;
  };

  const Sequence& at(int64_t sequence) const;
  Sequence& at(int64_t sequence);

  CacheFormat format_;
  std::shared_ptr<Pool> pool_;
  std::vector<Sequence> sequences_;
};

// Each copies between rows of floats and the segments' tokens, which are held or reserved. A stage
// notes its pages when it is added, so the cache must not free them until it has run.
TORCHQ_EXPORT void add_cache_write(Schedule&, const KvCache&, std::span<const Segment>,
                                   const Heads& keys, const Heads& values);
TORCHQ_EXPORT void add_cache_read(Schedule&, const KvCache&, std::span<const Segment>,
                                  const Heads& keys, const Heads& values);

}  // namespace torchq::cpu
