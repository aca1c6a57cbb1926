#include "engine/kv_cache.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "engine/require.h"
#include "kernels/cpu/layers.h"

namespace torchq::cpu {
namespace {

int64_t page_of(int64_t token) { return token / kPageTokens; }
int64_t pages_before(int64_t token) { return ceil_div(token, kPageTokens); }

// Copies no more than it must, since beams do this at every token.
void copy_slots(const PageLayout& layout, int64_t heads, int64_t slots, const uint8_t* from,
                uint8_t* to) {
  const auto copy = [&](int64_t at, int64_t bytes) { memcpy(to + at, from + at, bytes); };
  const int64_t pair = 2 * layout.key_bytes;
  for (; heads > 0; --heads, from += layout.bytes(), to += layout.bytes()) {
    for (int64_t at = 0; at < layout.values_at(); at += kPageTokens * pair) copy(at, slots * pair);
    copy(layout.values_at(), round_up(slots, 2) * layout.padded_value_width() * layout.value_bytes);
    copy(layout.scales_at(), layout.bytes() - layout.scales_at());
  }
}

void add_cache_copy(Schedule& schedule, const KvCache& cache, std::span<const Segment> segments,
                    const Heads& keys, const Heads& values, bool writes) {
  // The tokens of one segment in one page.
  struct Run {
    int64_t first_row;
    int first_slot, tokens;
  };
  std::vector<Run> runs;
  std::vector<uint8_t*> pages;
  int64_t tokens = 0;
  for (Segment segment : segments) {
    segment.position += cache.shift(segment.sequence);
    const int64_t end = segment.position + segment.tokens;
    cache.list_pages(segment.sequence, segment.position, end, writes, pages);
    for (int64_t token = segment.position; token < end; token += runs.back().tokens) {
      const int slot = token % kPageTokens,
                count = lesser<int64_t>(end - token, kPageTokens - slot);
      runs.push_back({segment.first_row + token - segment.position, slot, count});
    }
    tokens += segment.tokens;
  }
  // Tokens that are neighbours in a page share lanes, so one task takes all of a page's runs.
  std::vector<std::pair<uint8_t*, Run>> sorted;
  for (size_t i = 0; i < runs.size(); ++i) sorted.emplace_back(pages[i], runs[i]);
  std::stable_sort(sorted.begin(), sorted.end(),
                   [](const auto& a, const auto& b) { return std::less{}(a.first, b.first); });
  const PageLayout layout = cache.layout();
  const int64_t heads = cache.format().heads, count = sorted.size();
  const AttentionKernels& kernels = layer_kernels().attention;
  schedule.add(
      count * heads, 2 * tokens * heads * (layout.key_width + layout.value_width),
      attention_scratch_bytes(layout),
      [=, sorted = std::move(sorted), copy = writes ? kernels.write_page : kernels.read_page](
          int64_t task, int64_t end, Worker& worker) {
        for (; task < end; ++task) {
          const int64_t head = task / count, first = task % count;
          uint8_t* const page = sorted[first].first;
          if (first > 0 && sorted[first - 1].first == page) continue;
          for (int64_t i = first; i < count && sorted[i].first == page; ++i) {
            const Run& run = sorted[i].second;
            const auto rows = [&](const Heads& x) { return x.at(run.first_row, head); };
            copy(layout,
                 {rows(keys), rows(values), keys.token_stride, values.token_stride, run.first_slot,
                  run.tokens},
                 page + head * layout.bytes(), reinterpret_cast<float*>(worker.scratch));
          }
        }
      });
}

}  // namespace

// Beams free a page and take another at every token. So a cache and its copies keep a spare one for
// each sequence.
class KvCache::Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(int64_t bytes) : page_bytes(bytes) {}

  Page take(size_t sequences) {
    Allocation memory;
    {
      const std::lock_guard lock(mutex_);
      spares_.reserve(sequences);
      if (!spares_.empty()) memory = std::move(spares_.back()), spares_.pop_back();
    }
    if (!memory.data) memory = host.allocate_workspace(page_bytes);
    const auto lease = std::make_shared<Lease>(shared_from_this(), std::move(memory));
    return {lease, static_cast<uint8_t*>(lease->memory.data)};
  }

  const int64_t page_bytes;

 private:
  struct Lease {
    Lease(std::shared_ptr<Pool> from, Allocation page)
        : pool(std::move(from)), memory(std::move(page)) {}

    ~Lease() {
      const std::lock_guard lock(pool->mutex_);
      if (pool->spares_.size() < pool->spares_.capacity())
        pool->spares_.push_back(std::move(memory));
    }

    std::shared_ptr<Pool> pool;
    Allocation memory;
  };

  std::mutex mutex_;
  std::vector<Allocation> spares_;
};

KvCache::KvCache(const CacheFormat& format, int64_t sequences, int64_t start) : format_(format) {
  require(format.heads > 0 && format.key_width > 0 && format.value_width > 0,
          "a cache's heads and widths must be positive");
  for (const int bytes : {format.key_bytes, format.value_bytes})
    require(bytes == 1 || bytes == 2, "a cache's codes must have 1 or 2 bytes");
  require(sequences >= 0 && start >= 0, "a cache's sequences and start can't be negative");
  pool_ = std::make_shared<Pool>(format.heads * layout().bytes());
  sequences_.assign(sequences, {start, start, start, {}});
}

PageLayout KvCache::layout() const {
  return {format_.key_width, format_.value_width, format_.key_bytes, format_.value_bytes};
}

const KvCache::Sequence& KvCache::at(int64_t sequence) const {
  require(0 <= sequence && sequence < sequences(), "the cache has no such sequence");
  return sequences_[sequence];
}

KvCache::Sequence& KvCache::at(int64_t sequence) {
  return const_cast<Sequence&>(std::as_const(*this).at(sequence));
}

int64_t KvCache::bytes() const {
  std::unordered_set<const uint8_t*> distinct;
  for (const Sequence& sequence : sequences_) {
    for (const Page& page : sequence.pages) distinct.insert(page.get());
  }
  return distinct.size() * pool_->page_bytes;
}

void KvCache::align(int64_t sequence, int64_t padding) {
  Sequence& s = at(sequence);
  require(length(sequence) == 0 && padding >= 0, "only an empty sequence can be aligned");
  const int64_t origin = pages_before(padding), shift = origin * kPageTokens - padding;
  s = {shift, shift, shift, {}, shift, origin};
}

void KvCache::select(std::span<const int64_t> sources) {
  std::vector<Sequence> selected;
  selected.reserve(sources.size());
  for (const int64_t source : sources) selected.push_back(at(source));
  sequences_ = std::move(selected);
}

void KvCache::reserve(int64_t sequence, int64_t tokens) {
  Sequence& s = at(sequence);
  require(tokens >= 0, "a cache can't reserve a negative number of tokens");
  if (tokens == 0) return;
  const int64_t end = s.length + tokens;
  for (int64_t page = page_of(s.length); page < pages_before(end); ++page) {
    const size_t index = page - page_of(s.start);
    const bool exists = index < s.pages.size();
    if (exists && s.pages[index].use_count() == 1) continue;
    Page own = pool_->take(sequences());
    if (exists) {
      const int64_t slots = std::clamp<int64_t>(s.end - page * kPageTokens, 0, kPageTokens);
      copy_slots(layout(), format_.heads, slots, s.pages[index].get(), own.get());
    } else if (page * kPageTokens < s.length || end < (page + 1) * kPageTokens ||
               layout().padded_value_width() > format_.value_width) {
      // What stays empty is zeroed, so that pages with the same tokens have the same bytes.
      memset(own.get(), 0, pool_->page_bytes);
    }
    (exists ? s.pages[index] : s.pages.emplace_back()) = std::move(own);
  }
  // Another thread's copy may have been reading a page until it let go of it.
  std::atomic_thread_fence(std::memory_order_acquire);
  s.end = greater(s.end, end);
}

void KvCache::set_length(int64_t sequence, int64_t length) {
  Sequence& s = at(sequence);
  length += s.shift;
  require(s.start <= length, "a sequence can't be cut to before the first token that it holds");
  require(length <= s.end, "a sequence can't grow beyond the tokens that it has reserved");
  if (length < s.length) {
    s.end = length;
    s.pages.resize(length == s.start ? 0 : pages_before(length) - page_of(s.start));
  }
  s.length = length;
}

void KvCache::forget_before(int64_t sequence, int64_t token) {
  Sequence& s = at(sequence);
  const int64_t gone = page_of(lesser(token + s.shift, s.length)) - page_of(s.start);
  if (gone <= 0) return;
  s.pages.erase(s.pages.begin(), s.pages.begin() + gone);
  s.start = (page_of(s.start) + gone) * kPageTokens;
}

void KvCache::share_equal_pages() {
  for (int64_t i = 1; i < sequences(); ++i) {
    const Sequence& before = sequences_[i - 1];
    Sequence& s = sequences_[i];
    if (s.start != before.start || s.origin != before.origin) continue;
    const int64_t held = lesser(s.length, before.length);
    for (int64_t p = 0; held > s.start && p < pages_before(held) - page_of(s.start); ++p) {
      if (memcmp(s.pages[p].get(), before.pages[p].get(), pool_->page_bytes) != 0) break;
      s.pages[p] = before.pages[p];
    }
  }
}

int64_t KvCache::list_pages(int64_t sequence, int64_t begin, int64_t end, bool for_writing,
                            std::vector<uint8_t*>& pages) const {
  const Sequence& s = at(sequence);
  require(begin == end || (s.start <= begin && begin < end && end <= s.end),
          "the cache neither holds nor has reserved those tokens");
  for (int64_t page = page_of(begin); begin < end && page < pages_before(end); ++page) {
    const Page& held = s.pages[page - page_of(s.start)];
    require(!for_writing || held.use_count() == 1, "a shared page must be reserved to be written");
    pages.push_back(held.get());
  }
  return page_of(begin);
}

void add_cache_write(Schedule& schedule, const KvCache& cache, std::span<const Segment> segments,
                     const Heads& keys, const Heads& values) {
  add_cache_copy(schedule, cache, segments, keys, values, true);
}

void add_cache_read(Schedule& schedule, const KvCache& cache, std::span<const Segment> segments,
                    const Heads& keys, const Heads& values) {
  add_cache_copy(schedule, cache, segments, keys, values, false);
}

}  // namespace torchq::cpu
