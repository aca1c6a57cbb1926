#include "engine/attention.h"

#include <algorithm>
#include <memory>

#include "engine/require.h"
#include "kernels/cpu/layers.h"
#include "platform/threads.h"

namespace torchq::cpu {
namespace {

// With fewer than these, rounding to int16 saves too little to be worth its error.
constexpr int64_t kLeastQueriesForCodes = 64, kLeastKeysForCodes = 112;
// More rows than this make enough tasks without cutting the cache into parts.
constexpr int64_t kMostRowsForParts = 16;

int64_t group_size(const Scoring& scoring, int64_t key_heads) {
  require(scoring.heads > 0 && key_heads > 0 && scoring.heads % key_heads == 0,
          "attention's heads must be a positive multiple of its keys' heads");
  return scoring.heads / key_heads;
}

// Whole panels of the products and whole vectors, unless one tile can take all the queries.
int64_t tile_size(int64_t queries) { return queries <= kMostQueries ? kMostQueries : 48; }

// Describes all but the data and output of the query that is `number` in its sequence.
void describe(const Scoring& scoring, int64_t sequence, int64_t head, int64_t number,
              int64_t first_key, int64_t end_key, Query& query) {
  query.first_key = query.begin = first_key;
  query.end = scoring.is_causal ? lesser(end_key, first_key + number + 1) : end_key;
  query.mask = nullptr;
  query.head = head;
  if (scoring.mask) scoring.mask->apply(sequence, head, number, query);
}

// Leaves out the pages before and after those that the queries see.
AttentionTile tile_of(const Scoring& scoring, const Query* queries, int count, int64_t first_page,
                      int64_t end_page, bool is_cached) {
  int64_t begin = INT64_MAX, end = 0, last_begin = 0, first_end = INT64_MAX;
  bool has_masks = false;
  for (const Query& query : std::span(queries, count)) {
    begin = lesser(begin, greater<int64_t>(query.begin, 0)),
    last_begin = greater(last_begin, query.begin);
    end = greater(end, query.end), first_end = lesser(first_end, query.end);
    has_masks |= query.mask != nullptr;
  }
  first_page = greater(first_page, begin / kPageTokens);
  end_page = lesser(end_page, ceil_div(end, kPageTokens));
  return {queries,
          count,
          first_page,
          end_page,
          begin,
          end,
          last_begin,
          first_end,
          has_masks,
          scoring.scale,
          scoring.softcap,
          scoring.sinks,
          scoring.mask ? scoring.mask->dtype() : Dtype::U8,
          is_cached};
}

// A task is a tile of the queries that share a head of the keys, which are numbered as
// [rows][group]. Where there are few rows, as for one new token, it takes one part of their pages.
// Neighbouring sequences that share those pages share the tile, which reads the pages once.
class CachedTasks {
 public:
  CachedTasks(Schedule& schedule, std::span<const CachedAttention> all)
      : a_(all.front()),
        kernels_(layer_kernels().attention),
        layout_(a_.cache->layout()),
        key_heads_(a_.cache->format().heads),
        group_(group_size(a_.scoring, key_heads_)) {
    require(a_.new_keys.has_value() == a_.new_values.has_value(),
            "attention takes new keys and new values together");
    // The task that reads a single token's page can write it too, if no other task reads it.
    writes_ = a_.new_keys && group_ <= kMostQueries;
    sequences_.reserve(all.size() * a_.queries.size()), pages_.reserve(32), tiles_.reserve(8);
    for (const CachedAttention& each : all) list_sequences(each);
    work_ *= a_.scoring.heads * (layout_.key_width + layout_.value_width) * kPageTokens / 4;
    for (const CachedAttention& each : all.first(a_.new_keys && !writes_ ? all.size() : 0)) {
      std::vector<Segment> segments;
      for (const CachedQueries& queries : each.queries) segments.push_back(queries.segment);
      add_cache_write(schedule, *each.cache, segments, *a_.new_keys, *a_.new_values);
    }
    list_tiles();
    parts_ = schedule.borrow<float>(rows_ * row_floats());
  }

  int64_t count() const { return key_heads_ * tiles_.size(); }
  int64_t work() const { return work_; }
  const float* parts() const { return parts_; }

  void run(int64_t task, Worker& worker) const {
    const int64_t key_head = floor_div(task, tiles_.size());
    const Tile& tile = tiles_[task - key_head * tiles_.size()];
    float* const scratch = reinterpret_cast<float*>(worker.scratch);
    const Sequence* s = &sequences_[tile.sequence];
    const Pages pages{layout_,     pages_.data() + s->table,   s->first_page,
                      s->end_page, key_head * layout_.bytes(), s->origin};

    const int64_t newest = s->segment.position / kPageTokens;
    if (writes_ && tile.first_page <= newest && newest < tile.end_page) {
      const int64_t row = s->segment.first_row;
      kernels_.write_page(layout_,
                          {a_.new_keys->at(row, key_head), a_.new_values->at(row, key_head), 0, 0,
                           static_cast<int>(s->segment.position % kPageTokens), 1},
                          pages[newest], scratch);
    }
    const Heads given = a_.query;
    Query queries[kMostQueries];
    int64_t row = floor_div(tile.first, group_), member = tile.first - row * group_;
    for (int i = 0; i < tile.count; ++i, ++member) {
      if (member == group_) member = 0, ++row;
      while (row >= s->segment.first_row + s->segment.tokens) ++s;
      const int64_t head = key_head * group_ + member;
      describe(s->scoring, s->segment.sequence, head, s->first_query + row - s->segment.first_row,
               s->first_key, s->end_key, queries[i]);
      queries[i].data = given.at(row, head);
      queries[i].output = parts_ + row * row_floats() +
                          (head * most_parts_ + tile.part) * part_floats(layout_.value_width);
    }
    kernels_.attend(pages,
                    tile_of(a_.scoring, queries, tile.count, tile.first_page, tile.end_page, true),
                    scratch);
  }

  void join(int64_t begin, int64_t end, float* output) const {
    const int64_t heads = a_.scoring.heads, width = layout_.value_width;
    const Sequence* s = sequences_.data();
    for (int64_t row = begin; row < end; ++row) {
      while (row >= s->segment.first_row + s->segment.tokens) ++s;
      kernels_.join_parts(parts_ + row * row_floats(), heads, most_parts_, s->parts, width,
                          a_.scoring.sinks, output + row * heads * width);
    }
  }

 private:
  // Its positions are slots.
  struct Sequence : CachedQueries {
    int64_t table, first_page, end_page;  // the first is where its pages are in `pages_`
    int64_t origin;
    Scoring scoring;
    int64_t parts = 0;
  };

  struct Tile {
    int64_t sequence;  // that of its first query
    int64_t first, count, part, first_page, end_page;
  };

  int64_t row_floats() const {
    return a_.scoring.heads * most_parts_ * part_floats(layout_.value_width);
  }

  void list_sequences(const CachedAttention& a) {
    require(a.cache->format() == a_.cache->format(), "caches of two formats can't share a step");
    int64_t previous = -1;
    for (CachedQueries q : a.queries) {
      Segment& segment = q.segment;
      const int64_t shift = a.cache->shift(segment.sequence);
      segment.position += shift, q.first_key += shift, q.end_key += shift;
      require(segment.first_row == rows_ && segment.tokens >= 0 && q.first_query >= 0,
              "the rows of cached attention must follow one another from 0");
      if (segment.tokens == 0) continue;
      if (a.scoring.mask) {
        a.scoring.mask->check_covers(segment.sequence + 1, a.scoring.heads,
                                     q.first_query + segment.tokens);
      }
      writes_ &= segment.tokens == 1 && q.first_key <= segment.position &&
                 segment.position < q.end_key &&
                 std::exchange(previous, segment.sequence) < segment.sequence;
      const int64_t table = pages_.size();
      if (writes_) {
        // This checks that the page is its own.
        a.cache->list_pages(segment.sequence, segment.position, segment.position + 1, true, pages_);
        pages_.pop_back();
      }
      const int64_t first =
          a.cache->list_pages(segment.sequence, q.first_key, q.end_key, false, pages_);
      sequences_.push_back({q, table, first, first + std::ssize(pages_) - table,
                            a.cache->origin(segment.sequence), a.scoring});
      rows_ += segment.tokens;
      work_ += segment.tokens * (pages_.size() - table);
    }
  }

  // Where a sequence's next part starts and ends.
  std::pair<int64_t, int64_t> next_part(const Sequence& s, int64_t page) const {
    return {page, rows_ > kMostRowsForParts ? s.end_page
                                            : lesser(end_of_part(page, s.origin), s.end_page)};
  }

  bool share_pages(const Sequence& a, const Sequence& b, int64_t first, int64_t end) const {
    const auto table = [&](const Sequence& s) {
      return pages_.begin() + s.table + (first - s.first_page);
    };
    return a.first_page == b.first_page && first < b.end_page &&
           next_part(b, first).second == end &&
           std::equal(table(a), table(a) + (end - first), table(b));
  }

  void list_tiles() {
    const int64_t count = sequences_.size();
    for (int64_t i = 0; i < count; ++i) {
      Sequence& s = sequences_[i];
      int64_t page = s.first_page;
      do {
        const auto [first_page, end_page] = next_part(s, page);
        page = end_page;
        const int64_t part = s.parts++;
        if (i > 0 && share_pages(s, sequences_[i - 1], first_page, end_page)) continue;
        int64_t last = i;
        while (last + 1 < count && first_page < end_page &&
               share_pages(sequences_[last], sequences_[last + 1], first_page, end_page))
          ++last;
        const Segment& final = sequences_[last].segment;
        const int64_t begin = s.segment.first_row * group_;
        const int64_t end = (final.first_row + final.tokens) * group_;
        const int64_t size = tile_size(end - begin);
        for (int64_t first = begin; first < end; first += size)
          tiles_.push_back({i, first, lesser(size, end - first), part, first_page, end_page});
      } while (page < s.end_page);
      most_parts_ = greater(most_parts_, s.parts);
    }
  }

  const CachedAttention a_;  // its cache and queries are read only by the constructor
  const AttentionKernels& kernels_;
  const PageLayout layout_;
  const int64_t key_heads_, group_;
  std::vector<Sequence> sequences_;
  std::vector<uint8_t*> pages_;
  std::vector<Tile> tiles_;
  int64_t rows_ = 0, work_ = 0, most_parts_ = 1;
  bool writes_;
  float* parts_;
};

struct Method {
  int64_t first_key;  // the pages start here
  bool in_codes;

  bool operator==(const Method&) const = default;
};

// A task is a tile of the queries that share a head of the keys, which are numbered as
// [queries][group]. Each thread makes that head's pages as it comes to need them:
//
//   scratch   | the kernels' own | pages | their table |
void add_alike(Schedule& schedule, const Attention& a, Method method, float* output) {
  const int64_t group = group_size(a.scoring, a.key_heads), heads = a.scoring.heads;
  const AttentionKernels* kernels = &layer_kernels().attention;
  const int64_t count = a.queries * group, size = tile_size(count), tiles = ceil_div(count, size);
  const bool in_codes = method.in_codes;
  const int64_t skipped = method.first_key, seen = a.keys - skipped;
  const PageLayout layout{a.key_width, a.value_width, in_codes ? 2 : 4, in_codes ? 2 : 4};
  const int64_t pages = ceil_div(seen, kPageTokens), pages_at = attention_scratch_bytes(layout);
  const int64_t table_at = pages_at + pages * layout.bytes();
  const auto run = [=](int64_t task, int64_t end, Worker& worker) {
    float* const scratch = reinterpret_cast<float*>(worker.scratch);
    uint8_t** const table = reinterpret_cast<uint8_t**>(worker.scratch + table_at);
    const Heads given = a.query, keys = a.key, values = a.value;
    for (; task < end; ++task) {
      const int64_t pair = floor_div(task, tiles), first = (task - pair * tiles) * size;
      const int64_t sequence = floor_div(pair, a.key_heads);
      const int64_t key_head = pair - sequence * a.key_heads;
      const int in_tile = lesser(size, count - first);
      Query queries[kMostQueries];
      int64_t number = floor_div(first, group), member = first - number * group;
      for (int i = 0; i < in_tile; ++i, ++member) {
        if (member == group) member = 0, ++number;
        const int64_t head = key_head * group + member, row = sequence * a.queries + number;
        describe(a.scoring, a.first_sequence + sequence, head, number, -skipped, seen, queries[i]);
        queries[i].data = given.at(row, head);
        queries[i].output = output + (row * heads + head) * a.value_width;
      }
      const AttentionTile tile = tile_of(a.scoring, queries, in_tile, 0, pages, false);
      if (std::exchange(worker.prepared, pair) != pair) std::fill_n(table, pages, nullptr);
      for (int64_t page = tile.first_page; page < tile.end_page; ++page) {
        if (table[page]) continue;
        table[page] = worker.scratch + pages_at + page * layout.bytes();
        const int64_t token = page * kPageTokens, row = sequence * a.keys + skipped + token;
        kernels->write_page(
            layout,
            {keys.at(row, key_head), values.at(row, key_head), keys.token_stride,
             values.token_stride, 0, static_cast<int>(lesser<int64_t>(seen - token, kPageTokens))},
            table[page], scratch);
      }
      kernels->attend({layout, table, 0, pages, 0}, tile, scratch);
    }
  };
  schedule.add(a.sequences * a.key_heads * tiles,
               a.sequences * a.queries * a.keys * heads * (a.key_width + a.value_width) / 8,
               table_at + pages * sizeof(uint8_t*), run);
}

}  // namespace

Mask::Mask(Array data, const int64_t (&sizes)[4], const int64_t (&strides)[3]) : data_(data) {
  require(data.dtype == Dtype::U8 || data.dtype == Dtype::F32, "a mask must be bytes or floats");
  require(*std::min_element(sizes, sizes + 4) >= 0 && sizes[3] <= INT32_MAX - kMostLanes,
          "a mask's sizes are out of range");
  std::copy_n(sizes, 4, sizes_);
  int64_t distinct[3], count = 1;
  for (int axis = 2; axis >= 0; --axis) {
    distinct[axis] = strides[axis] == 0 ? lesser<int64_t>(sizes[axis], 1) : sizes[axis];
    strides_[axis] = distinct[axis] == 1 ? 0 : strides[axis];
    row_strides_[axis] = distinct[axis] == 1 ? 0 : count;
    count *= distinct[axis];
  }
  rows_.resize(count);
  const auto scan = layer_kernels().attention.scan_mask;
  parallel_for(count, count * sizes[3] / 4, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const int64_t outer = floor_div(row, distinct[2]), sequence = floor_div(outer, distinct[1]);
      rows_[row] =
          scan(data + (sequence * strides_[0] + (outer - sequence * distinct[1]) * strides_[1] +
                       (row - outer * distinct[2]) * strides_[2]),
               sizes[3]);
    }
  });
}

bool Mask::is_causal(int64_t queries) const {
  for (size_t row = 0; row < rows_.size(); ++row) {
    const int64_t query = row_strides_[2] == 0 ? 0 : row % sizes_[2];
    if (rows_[row].end > greater<int64_t>(sizes_[3] - queries + query + 1, 0)) return false;
  }
  return true;
}

std::span<const MaskRow> Mask::rows_of(int64_t sequence) const {
  check_covers(sequence + 1, 1, 1);
  const int64_t count = row_strides_[0] == 0 ? rows_.size() : row_strides_[0];
  return std::span(rows_).subspan(sequence * row_strides_[0], count);
}

int64_t Mask::end_of_keys(int64_t sequence) const {
  int64_t end = 0;
  for (const MaskRow& row : rows_of(sequence)) end = greater(end, row.end);
  return end;
}

int64_t Mask::first_key(int64_t sequence) const {
  int64_t begin = sizes_[3];
  for (const MaskRow& row : rows_of(sequence)) {
    if (row.begin < row.end) begin = lesser(begin, row.begin);
  }
  return begin;
}

int64_t Mask::padding_of(int64_t sequence) const {
  int64_t begin = sizes_[3];
  for (const MaskRow& row : rows_of(sequence)) {
    if (row.begin < row.end && row.greatest > -kHidingBias) begin = lesser(begin, row.begin);
  }
  return begin;
}

void Mask::check_covers(int64_t sequences, int64_t heads, int64_t queries) const {
  const int64_t wanted[] = {sequences, heads, queries};
  for (int axis = 0; axis < 3; ++axis) {
    require(sizes_[axis] == 1 || sizes_[axis] >= wanted[axis],
            "the attention mask has too few sequences, heads or queries");
  }
}

// A sequence is summed just as it would be without its padding.
void add_attention(Schedule& schedule, const Attention& all, float* output) {
  const Scoring& scoring = all.scoring;
  const int64_t group = group_size(scoring, all.key_heads);
  require(all.key_width > 0 && all.value_width > 0, "attention's widths must be positive");
  require(std::min({all.sequences, all.queries, all.keys, all.first_sequence}) >= 0,
          "attention's sizes can't be negative");
  const Mask* const mask = scoring.mask;
  if (mask) mask->check_covers(all.first_sequence + all.sequences, scoring.heads, all.queries);
  const bool may_use_codes =
      layer_kernels().attention.multiplies_codes && all.queries * group >= kLeastQueriesForCodes &&
      !(scoring.generates && (scoring.is_causal || (mask && mask->is_causal(all.queries))));
  const auto method_of = [&](int64_t sequence) {
    sequence += all.first_sequence;
    const int64_t end = mask ? lesser(mask->end_of_keys(sequence), all.keys) : all.keys;
    const int64_t first = mask ? lesser(mask->first_key(sequence), end) : 0;
    return Method{first, may_use_codes && end - first >= kLeastKeysForCodes};
  };
  for (int64_t first = 0, end; first < all.sequences; first = end) {
    const Method method = method_of(first);
    for (end = first + 1; end < all.sequences && method_of(end) == method;) ++end;
    Attention some = all;
    some.sequences = end - first, some.first_sequence += first;
    some.query.data = all.query.at(first * all.queries, 0);
    some.key.data = all.key.at(first * all.keys, 0),
    some.value.data = all.value.at(first * all.keys, 0);
    add_alike(schedule, some, method,
              output + first * all.queries * scoring.heads * all.value_width);
  }
}

AttentionParts add_attention(Schedule& schedule, std::span<const CachedAttention> all) {
  const auto tasks = std::make_shared<const CachedTasks>(schedule, all);
  schedule.add(tasks->count(), tasks->work(), attention_scratch_bytes(all[0].cache->layout()),
               [tasks](int64_t task, int64_t end, Worker& worker) {
                 for (; task < end; ++task) tasks->run(task, worker);
               });
  return {[tasks](int64_t begin, int64_t end, float* output) { tasks->join(begin, end, output); },
          tasks->parts()};
}

}  // namespace torchq::cpu
