// Runs attention and its cache through the engine, for each instruction set that this processor
// has, against plain loops in double precision. An argument gives the number of rounds.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "check.h"
#include "engine/attention.h"

using namespace torchq;
using namespace torchq::cpu;

int threads = 1, allocations = 0;

void parallel_region(int64_t count, int64_t, RangeFunction function, void* context) {
  std::vector<std::jthread> team;
  const int64_t size = ceil_div(count, threads);
  for (int64_t begin = 0; begin < count; begin += size)
    team.emplace_back(function, begin, lesser(begin + size, count), context);
}

// Fresh memory is full of NaN, or of huge numbers.
Allocation allocate_workspace(size_t bytes) {
  void* data;
  CHECK(posix_memalign(&data, 64, bytes) == 0);
  return {memset(data, ++allocations % 3 ? 0xff : 0x7f, bytes), {data, free}};
}

Host torchq::cpu::host = {[] { return threads; }, parallel_region, allocate_workspace};

std::mt19937 random_bits;

int64_t below(int64_t count) { return random_bits() % count; }
float normal() { return std::normal_distribution<float>()(random_bits); }
int64_t random_width() { return below(2) ? 16 << below(4) : 1 + below(90); }

using Floats = std::vector<float>;

bool have_same_bits(const Floats& a, const Floats& b) {
  return a.size() == b.size() && (a.empty() || !memcmp(a.data(), b.data(), a.size() * 4));
}

// Random rows, with tokens or heads outermost. Gaps hold NaN, and nothing follows the last row.
struct Rows {
  Rows(int64_t tokens, int64_t heads, int64_t width) : width(width) {
    const int64_t inner = width + below(2) * below(5);
    below(2) ? (token_stride = heads * inner, head_stride = inner)
             : (token_stride = inner, head_stride = tokens * inner);
    data.assign(tokens == 0 ? 0 : tokens * heads * inner - inner + width, NAN);
    for (int64_t i = 0; i < tokens * heads; ++i) std::generate_n(&data[i * inner], width, normal);
  }

  Heads from(int64_t token = 0) {
    return {data.data() + token * token_stride, token_stride, head_stride};
  }
  float* at(int64_t token, int64_t head) { return from().at(token, head); }

  int64_t width, token_stride, head_stride;
  Floats data;
};

// Random options, with a mask of bytes or floats or none.
struct Options {
  Options(int64_t sequences, int64_t heads, int64_t queries, int64_t keys)
      : sizes{below(2) ? sequences : 1, below(3) ? 1 : heads, below(3) ? queries : 1, keys},
        kind(below(4)),
        sinks(heads) {
    scoring = {heads, 0.05f + below(10) / 64.0f, below(4) ? 0 : 2.5f, below(3) == 0};
    std::generate(sinks.begin(), sinks.end(), [] { return 3 * normal(); });
    if (below(3) == 0) scoring.sinks = sinks.data();
    if (kind == 0) return;
    const float hidden = kind == 1 || below(2) ? -INFINITY : -FLT_MAX;
    const int64_t holes = below(2), reach = below(2) ? keys : below(100);
    for (int64_t row = 0; row < sizes[0] * sizes[1] * sizes[2]; ++row) {
      const int64_t own = row % sizes[2] + keys - queries,
                    end = below(9) ? keys : below(2) * below(keys + 1);
      for (int64_t k = 0; k < keys; ++k) {
        const bool is_seen = k < end && std::abs(k - own) <= reach && !(holes && k % 7 == 3);
        biases.push_back(!is_seen ? hidden : kind == 3 ? 2 * normal() : 0);
        bytes.push_back(is_seen * (1 + below(255)));
      }
    }
    mask.emplace(kind == 1 ? Array{bytes.data(), Dtype::U8} : Array{biases.data()}, sizes, strides);
    scoring.mask = &*mask;
  }

  // One query's biases, with -infinity for each key that is hidden.
  Floats row(int64_t sequence, int64_t head, int64_t query) const {
    Floats row(sizes[3]);
    if (kind != 0 && !row.empty()) {
      std::copy_n(&biases[sequence % sizes[0] * strides[0] + head % sizes[1] * strides[1] +
                          query % sizes[2] * strides[2]],
                  sizes[3], row.begin());
      const float greatest = *std::max_element(row.begin(), row.end());
      for (float& bias : row) bias = greatest - bias >= 1e8 ? -INFINITY : bias;
    }
    for (int64_t k = query + 1; scoring.is_causal && k < sizes[3]; ++k) row[k] = -INFINITY;
    return row;
  }

  const int64_t sizes[4];
  const int64_t strides[3] = {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3]};
  const int kind;
  Floats sinks, biases;
  std::vector<uint8_t> bytes;
  std::optional<Mask> mask;
  Scoring scoring;
};

// Compares one query's result with its attention to `count` keys from `first`.
void check_query(const float* actual, const float* query, Rows& keys, Rows& values, int64_t first,
                 int64_t count, int64_t key_head, const Scoring& scoring, int64_t head,
                 const Floats& biases, bool is_rounded) {
  std::vector<double> scores(count, -INFINITY), sums(values.width);
  const double sink = scoring.sinks ? scoring.sinks[head] : -INFINITY;
  double greatest = std::max<double>(sink, -DBL_MAX);
  for (int64_t k = 0; k < count; ++k) {
    if (biases[k] == -INFINITY) continue;
    const float* key = keys.at(first + k, key_head);
    double score = 0;
    for (int64_t i = 0; i < keys.width; ++i) score += double{scoring.scale} * query[i] * key[i];
    if (scoring.softcap != 0) score = scoring.softcap * std::tanh(score / scoring.softcap);
    greatest = std::max(greatest, scores[k] = score + biases[k]);
  }
  double total = std::exp(sink - greatest);
  for (int64_t k = 0; k < count; ++k) {
    if (biases[k] == -INFINITY) continue;
    const double weight = std::exp(scores[k] - greatest);
    const float* value = values.at(first + k, key_head);
    total += weight;
    for (int64_t i = 0; i < values.width; ++i) sums[i] += weight * value[i];
  }
  // Rounding a query and a key to int16 moves their score by about 1e-5 of scale * |q| * |k|.
  const double bound = is_rounded ? 3e-4 + 5e-5 * scoring.scale * keys.width : 1e-5;
  for (int64_t i = 0; i < values.width; ++i) {
    const double expected = total == 0 ? 0 : sums[i] / total;
    CHECK(std::isnan(actual[i]) == std::isnan(expected));
    if (std::isnan(expected)) continue;
    CHECK(std::abs(actual[i] - expected) <= (total == 0 ? 0 : bound));
  }
}

// Only the queries that see this token may give NaN.
void spoil(Rows& keys, Rows& values, int64_t token) {
  if (below(2))
    keys.at(token, 0)[below(keys.width)] = NAN;
  else
    std::fill_n(values.at(token, 0), values.width, NAN);
}

void check_uncached() {
  const int64_t sequences = 1 + below(2), key_heads = 1 + below(2), group = 1 + below(3);
  const int64_t heads = key_heads * group, queries = 1 + below(below(2) ? 20 : 140);
  const int64_t keys = below(2) ? below(70) : below(330), skipped = below(2);
  Rows query(sequences * queries, heads, random_width());
  Rows key(sequences * keys, key_heads, query.width),
      value(sequences * keys, key_heads, random_width());
  const Options options(skipped + sequences, heads, queries, keys);
  if (keys > 3 && below(3) == 0) spoil(key, value, 3);
  const auto run = [&](int count) {
    threads = count;
    Floats output(sequences * queries * heads * value.width, NAN);
    Schedule schedule;
    add_attention(schedule,
                  {options.scoring, query.from(), key.from(), value.from(), sequences, queries,
                   keys, key_heads, key.width, value.width, skipped},
                  output.data());
    schedule.run();
    return output;
  };
  const Floats output = run(1);
  CHECK(have_same_bits(output, run(3)));
  for (int64_t i = 0; i < sequences * queries * heads; ++i) {
    const int64_t row = i / heads, head = i % heads, sequence = row / queries;
    check_query(&output[i * value.width], query.at(row, head), key, value, sequence * keys, keys,
                head / group, options.scoring, head,
                options.row(skipped + sequence, head, row % queries), keys > 100);
  }
}

void append(KvCache& cache, int64_t sequence, int64_t tokens, const Heads& keys,
            const Heads& values) {
  const Segment segment{sequence, 0, tokens, cache.length(sequence)};
  cache.reserve(sequence, tokens);
  Schedule schedule;
  add_cache_write(schedule, cache, {&segment, 1}, keys, values);
  schedule.run();
  cache.set_length(sequence, segment.position + tokens);
}

std::pair<Rows, Rows> read(const KvCache& cache, int64_t sequence, int64_t begin, int64_t end) {
  const CacheFormat& format = cache.format();
  Rows keys(end - begin, format.heads, format.key_width);
  Rows values(end - begin, format.heads, format.value_width);
  const Segment segment{sequence, 0, end - begin, begin};
  Schedule schedule;
  add_cache_read(schedule, cache, {&segment, 1}, keys.from(), values.from());
  schedule.run();
  return {keys, values};
}

void check_rounding(const float* held, const float* given, int64_t width, int bytes) {
  for (int64_t i = 0; i < width; ++i)
    CHECK(std::abs(held[i] - given[i]) < (bytes == 1 ? 0.05 : 2.5e-4));
}

CacheFormat random_format() {
  return {1 + below(2), random_width(), random_width(), below(3) ? 2 : 1, below(3) ? 2 : 1};
}

Floats attend(const CachedAttention& attention, int64_t rows) {
  Floats output(rows * attention.scoring.heads * attention.cache->format().value_width, NAN);
  Schedule schedule;
  const AttentionParts parts = add_attention(schedule, {&attention, 1});
  schedule.add(rows, 1 << 20, 0,
               [&](int64_t begin, int64_t end, Worker&) { parts.join(begin, end, output.data()); });
  schedule.run();
  return output;
}

// Forks of one prefix go their own ways, and then take a step together.
void check_cached() {
  const CacheFormat format = random_format();
  const int64_t group = below(20) ? 1 + below(4) : 70, heads = format.heads * group;
  const int64_t sequences = 1 + below(4), start = below(2) * below(below(2) ? 100 : 2500);
  const int64_t prefix = below(below(2) ? 80 : 700),
                most = below(2) || group > 4 ? 1 : 1 + below(50);
  const bool has_new_keys = below(4) != 0;
  threads = 1 + below(3);
  KvCache cache(format, 1, start);
  Rows keys(prefix + 500, format.heads, format.key_width);
  Rows values(prefix + 500, format.heads, format.value_width);
  if (prefix > 3 && below(4) == 0) spoil(keys, values, 3);
  append(cache, 0, prefix, keys.from(), values.from());
  cache.select(std::vector<int64_t>(sequences, 0));
  std::vector<CachedQueries> step;
  int64_t rows = 0, most_keys = 0;
  const int64_t first_key = start + below(2) * below(prefix + 1), first_query = below(2) * prefix;
  for (int64_t s = 0; s < sequences; ++s) {
    append(cache, s, below(2) * below(100), keys.from(prefix + 100 * s),
           values.from(prefix + 100 * s));
    const int64_t tokens = 1 + below(most), length = cache.length(s);
    step.push_back(
        {{s, rows, tokens, length}, first_query, first_key, length + has_new_keys * tokens});
    if (has_new_keys) cache.reserve(s, tokens);
    rows += tokens, most_keys = greater(most_keys, step.back().end_key - first_key);
  }
  Rows query(rows, heads, format.key_width), new_keys(rows, format.heads, format.key_width);
  Rows new_values(rows, format.heads, format.value_width);
  const Options options(sequences, heads, first_query + most, most_keys + below(2) * below(9));
  CachedAttention attention{options.scoring, &cache, step, query.from()};
  if (has_new_keys) attention.new_keys = new_keys.from(), attention.new_values = new_values.from();
  const Floats output = attend(attention, rows);
  const int64_t row_floats = heads * format.value_width;
  for (const CachedQueries& q : step) {
    const Segment& segment = q.segment;
    auto [held_keys, held_values] = read(cache, segment.sequence, first_key, q.end_key);
    for (int64_t t = 0, row = segment.first_row; t < segment.tokens; ++t, ++row) {
      for (int64_t head = 0; head < heads; ++head) {
        check_query(&output[row * row_floats + head * format.value_width], query.at(row, head),
                    held_keys, held_values, 0, q.end_key - first_key, head / group, options.scoring,
                    head, options.row(segment.sequence, head, first_query + t), true);
      }
      for (int64_t head = 0, at = segment.position + t - first_key;
           has_new_keys && head < format.heads; ++head) {
        check_rounding(held_keys.at(at, head), new_keys.at(row, head), format.key_width,
                       format.key_bytes);
        check_rounding(held_values.at(at, head), new_values.at(row, head), format.value_width,
                       format.value_bytes);
      }
    }
    // A token has the same result alone, and on other threads.
    threads = 1 + below(3);
    const int64_t t = below(segment.tokens), row = segment.first_row + t;
    const CachedQueries one{{segment.sequence, 0, 1, 0}, first_query + t, first_key, q.end_key};
    const Floats alone = attend({options.scoring, &cache, {&one, 1}, query.from(row)}, 1);
    for (int64_t i = 0; i < row_floats; ++i) {
      const float batched = output[row * row_floats + i];
      CHECK(alone[i] == batched || (std::isnan(alone[i]) && std::isnan(batched)));
    }
  }
}

// Equal and extreme rows come closest to overflowing the sums of codes.
void check_extremes() {
  const int64_t tokens = 128, width = random_width();
  for (const float size : {0.0f, 1e-20f, 1.0f, 1e6f}) {
    Floats ones(tokens * width, 1), values(tokens * width, -size), output(tokens * width);
    const Heads rows{ones.data(), width, 0};
    const float sink = std::log(tokens) + 1;
    Schedule schedule;
    add_attention(schedule,
                  {{1, 1.0f / width, 0, false, &sink},
                   rows,
                   rows,
                   {values.data(), width, 0},
                   1,
                   tokens,
                   tokens,
                   1,
                   width,
                   width},
                  output.data());
    schedule.run();
    for (const float x : output) CHECK(std::abs(x + size / 2) <= 2e-4 * size);
  }
}

// Random changes to a cache and to its copies, beside lists of the rows that each should hold.
void check_page_tables() {
  const CacheFormat format = random_format();
  Rows keys(300, format.heads, format.key_width), values(300, format.heads, format.value_width);
  using Lists = std::vector<std::vector<int64_t>>;
  std::vector<std::pair<KvCache, Lists>> copies;
  KvCache cache(format, 2, below(100));
  Lists lists(2, std::vector<int64_t>(cache.start(0)));
  for (int turn = 0; turn < 30; ++turn) {
    const int64_t s = below(cache.sequences()), start = cache.start(s), length = cache.length(s);
    const int64_t choice = below(8), token = start + below(length - start + 1);
    if (choice == 0) {
      std::vector<int64_t> sources(1 + below(4));
      Lists selected;
      for (int64_t& source : sources) selected.push_back(lists[source = below(lists.size())]);
      cache.select(sources), lists = selected;
    } else if (choice == 1) {
      cache.set_length(s, token), lists[s].resize(token);
    } else if (choice == 2) {
      cache.forget_before(s, token);
      CHECK(cache.start(s) <= token && token < cache.start(s) + kPageTokens);
    } else if (choice == 3) {
      cache.share_equal_pages(), copies.emplace_back(cache, lists);
    } else {
      const int64_t first = below(200), count = below(below(2) ? 3 : 100);
      append(cache, s, count, keys.from(first), values.from(first));
      for (int64_t i = 0; i < count; ++i) lists[s].push_back(first + i);
    }
  }
  copies.emplace_back(cache, lists);
  for (const auto& [copy, rows] : copies) {
    for (int64_t s = 0; s < copy.sequences(); ++s) {
      CHECK(copy.length(s) == std::ssize(rows[s]));
      auto [held_keys, held_values] = read(copy, s, copy.start(s), copy.length(s));
      for (int64_t t = 0, head = format.heads - 1; copy.start(s) + t < copy.length(s); ++t) {
        const int64_t row = rows[s][copy.start(s) + t];
        check_rounding(held_keys.at(t, head), keys.at(row, head), keys.width, format.key_bytes);
        check_rounding(held_values.at(t, head), values.at(row, head), values.width,
                       format.value_bytes);
      }
    }
  }
}

void check_beams_share_and_reuse_pages() {
  const CacheFormat format = random_format();
  Rows keys(151, format.heads, format.key_width), values(151, format.heads, format.value_width);
  KvCache cache(format, 4, 0);
  const int64_t page = format.heads * cache.layout().bytes();
  for (int64_t s = 0; s < 4; ++s) append(cache, s, 150, keys.from(s / 3), values.from(s / 3));
  CHECK(cache.bytes() == 12 * page);
  cache.share_equal_pages();
  CHECK(cache.bytes() == 6 * page);
  for (int token = 0; token < 9; ++token) {
    const int before = allocations;
    cache.select(std::vector<int64_t>(4, below(3)));
    for (int64_t s = 0; s < 4; ++s) cache.reserve(s, 1);
    CHECK(cache.bytes() == 6 * page && allocations == before);
  }
}

void check_causal_masks() {
  uint8_t rows[] = {1, 1, 0, 0, 0, 1, 1, 0, 1, 0, 1, 1};
  const auto mask = [&](int64_t queries) {
    return Mask({rows, Dtype::U8}, {1, 1, queries, 4}, {0, 0, 4});
  };
  CHECK(mask(3).is_causal(3) && mask(1).is_causal(3) && !mask(1).is_causal(4));
  rows[7] = 1;
  CHECK(!mask(3).is_causal(3));
}

template <class Call>
bool is_refused(Call call) {
  try {
    call();
  } catch (const std::runtime_error&) {
    return true;
  }
  return false;
}

void check_refusals() {
  Rows rows(9, 2, 8);
  KvCache cache({2, 8, 8, 2, 2}, 1, 5);
  append(cache, 0, 3, rows.from(), rows.from());
  CHECK(is_refused([] { KvCache({1, 8, 8, 4, 2}, 1, 0); }));
  CHECK(is_refused([&] { cache.select(std::vector<int64_t>{1}); }));
  CHECK(is_refused([&] { cache.set_length(0, 4); }) && is_refused([&] { cache.set_length(0, 9); }));
  CHECK(is_refused([&] { read(cache, 0, 4, 8); }) && is_refused([&] { read(cache, 0, 5, 9); }));
  const CachedQueries step{{0, 0, 1, 8}, 2, 5, 9};
  CachedAttention attention{{2}, &cache, {&step, 1}, rows.from(), rows.from(), rows.from()};
  const auto run = [&] { attend(attention, 1); };
  CHECK(is_refused(run));
  cache.reserve(0, 1);
  CHECK(!is_refused(run));
  const Mask too_short({rows.data.data()}, {1, 1, 2, 4}, {0, 0, 4});
  for (const Scoring& scoring : {Scoring{3}, Scoring{2, 1, 0, false, nullptr, &too_short}}) {
    attention.scoring = scoring;
    CHECK(is_refused(run));
  }
  attention.scoring = {2};
  const KvCache fork = cache;
  CHECK(is_refused(run));
}

int main(int count, char** arguments) {
  for (const std::string& isa : supported_isas()) {
    use_isa(isa);
    for (int round = count > 1 ? atoi(arguments[1]) : 4; round > 0; --round) {
      check_uncached();
      check_cached();
      check_extremes();
      check_page_tables();
      check_beams_share_and_reuse_pages();
    }
    check_causal_masks();
    check_refusals();
    puts(isa.c_str());
  }
}
