// Adds the steps in which a token's result depends on other tokens.
#include "engine/pass.h"
#include "engine/require.h"
#include "engine/scans.h"

namespace torchq::cpu {

// Positions count from a run's first token.
std::span<Pass::Member> Pass::members() {
  std::vector<Member>& found = members_.emplace_back();
  int64_t row = 0;
  for (const auto& [run, sequences, first, count] : ranges_) {
    found.push_back({*run, shape_of(step_->extent, run->numbers), first, {}});
    for (int64_t sequence = 0; sequence < sequences.samples; ++sequence, row += count)
      found.back().segments.push_back({sequence, row, count, first});
  }
  if (!ranges_.empty()) return found;
  found.push_back({run_, whole_, 0, {}});
  const int64_t tokens = whole_.pixels(), first = share(whole_.rows(), begin_);
  for (std::vector<Segment>& own = found[0].segments; row < shape_.rows();
       row += own.back().tokens) {
    const int64_t position = (first + row) % tokens;
    own.push_back(
        {(first + row) / tokens, row, lesser(tokens - position, shape_.rows() - row), position});
  }
  return found;
}

KvCache& Pass::Member::cache_at(Slot slot) const {
  KvCache& cache = *run.caches[slot];
  require(cache.sequences() == whole.samples, "the cache holds ", cache.sequences(),
          " sequences, but the input has ", whole.samples);
  return cache;
}

// The last of them may lie beyond the sequence's length, where this run writes.
static void check_tokens(KvCache& cache, int64_t sequence, int64_t first, int64_t end) {
  require(cache.start(sequence) <= first && first <= end, "the cache lacks the token ", first);
  cache.reserve(sequence, greater<int64_t>(end - cache.length(sequence), 0));
}

Array Pass::Member::state_at(Slot slot, int64_t elements_in_sequence, bool needs_float32) const {
  const State& state = run.states[slot];
  require(state.elements == whole.samples * elements_in_sequence &&
              (!needs_float32 || state.array.dtype == Dtype::F32),
          "a recurrent state doesn't fit an input of ", whole.samples, " sequences");
  return state.array;
}

// Makes room in the cache for the keys that the step writes.
std::vector<CachedQueries> Pass::queries_of(const Member& member, const steps::Attention& step,
                                            const Mask* mask) const {
  KvCache& cache = member.cache_at(*step.cache);
  const CacheFormat& format = cache.format();
  require(format.heads == step.keys.heads && format.key_width == step.keys.key_width &&
              format.value_width == step.keys.value_width,
          "the cache was made for another model");
  const int64_t first_key = member.run.numbers[step.first_key], tokens = member.whole.pixels();
  const int64_t end_key = member.run.numbers[step.end_key];
  const bool writes = step_->inputs.size() > 1;
  const bool is_being_written = streams_ && std::ranges::count(written_, *step.cache) != 0;
  std::vector<CachedQueries> queries;
  for (Segment segment : member.segments) {
    const int64_t sequence = segment.sequence, first_query = segment.position;
    const int64_t past = cache.length(sequence) - (is_being_written ? member.read : 0);
    require(!writes || past + tokens == end_key, "new keys don't follow those in the cache");
    if (writes && past + first_query == 0 && mask)
      cache.align(sequence, mask->padding_of(sequence));
    // Later passes have yet to write their keys.
    const int64_t end =
        is_being_written ? end_key - tokens + first_query + segment.tokens : end_key;
    check_tokens(cache, sequence, first_key, end);
    segment.position += past;
    queries.push_back({segment, first_query, first_key, end});
  }
  return queries;
}

void Pass::add(const steps::Attention& step) {
  const auto [key_heads, key_width, value_width] = step.keys;
  const auto scoring_in = [&](const Run& run) {
    Scoring scoring = step.scoring;
    if (step.mask) scoring.mask = &run.masks[*step.mask];
    return scoring;
  };
  const Scoring scoring = scoring_in(run_);
  const Heads query = heads(0, scoring.heads, key_width, whole_);
  if (!step.cache) {
    const int64_t end_key = run_.numbers[step.end_key];
    const Shape keys{whole_.samples, end_key};
    const Attention attention{scoring,
                              query,
                              heads(1, key_heads, key_width, keys),
                              heads(2, key_heads, value_width, keys),
                              shape_.samples,
                              shape_.pixels(),
                              end_key,
                              key_heads,
                              key_width,
                              value_width,
                              share(whole_.samples, begin_)};
    float* const result = output(scoring.heads * value_width);
    return padding_ ? add_by_length(attention, result)
                    : add_attention(schedule_, attention, result);
  }
  std::optional<Heads> new_keys, new_values;
  if (step_->inputs.size() > 1) {
    written_.push_back(*step.cache);
    new_keys = heads(1, key_heads, key_width, whole_);
    new_values = heads(2, key_heads, value_width, whole_);
  }
  std::vector<std::vector<CachedQueries>> queries;
  std::vector<CachedAttention> all;
  for (const Member& member : members()) {
    const Scoring own = scoring_in(member.run);
    queries.push_back(queries_of(member, step, own.mask));
    all.push_back(
        {own, &member.cache_at(*step.cache), queries.back(), query, new_keys, new_values});
  }
  const int number = step_->outputs.at(0);
  require(program_.channels_[number] == scoring.heads * value_width,
          "attention has other channels");
  unjoined_ = {number, add_attention(schedule_, all), whole_};
}

// Adjacent sequences of one length share a stage.
void Pass::add_by_length(Attention part, float* result) {
  const std::vector<int64_t>& lengths = padding_->lengths;
  for (const int64_t end = share(whole_.samples, end_); part.first_sequence < end;) {
    part.queries = part.keys = lengths[part.first_sequence];
    for (part.sequences = 1; part.first_sequence + part.sequences < end &&
                             lengths[part.first_sequence + part.sequences] == part.keys;) {
      ++part.sequences;
    }
    add_attention(schedule_, part, result);
    const int64_t rows = part.sequences * part.keys;
    for (Heads* each : {&part.query, &part.key, &part.value}) each->data = each->at(rows, 0);
    result += rows * part.scoring.heads * part.value_width;
    part.first_sequence += part.sequences;
  }
}

void Pass::add(const steps::WriteCache& step) {
  Member& member = members().front();
  KvCache& cache = member.cache_at(step.cache);
  const CacheFormat& format = cache.format();
  const std::span<Segment> all = member.segments;
  for (Segment& segment : all) {
    cache.reserve(segment.sequence, segment.tokens);
    segment.position = cache.length(segment.sequence);
  }
  add_cache_write(schedule_, cache, all, heads(0, format.heads, format.key_width, whole_),
                  heads(1, format.heads, format.value_width, whole_));
}

void Pass::add(const steps::ReadCache& step) {
  Member& member = members().front();
  KvCache& cache = member.cache_at(step.cache);
  const auto [count, key_width, value_width, key_bytes, value_bytes] = cache.format();
  const std::span<Segment> all = member.segments;
  for (Segment& segment : all) {
    segment.position = run_.numbers[step.first_key];
    check_tokens(cache, segment.sequence, segment.position, segment.position + segment.tokens);
  }
  add_cache_read(schedule_, cache, all, {output(count * key_width), count * key_width, key_width},
                 {output(count * value_width, 1), count * value_width, value_width});
}

void Pass::add(const steps::ShortConvolution& step) {
  const int64_t channels = program_.channels_[step_->outputs.at(0)];
  require(step.taps - 1 <= step.kept && step.kept <= kMostTaps, "a convolution is too long");
  float* const result = output(channels);
  for (const Member& member : members()) {
    const Array state =
        step.state ? member.state_at(*step.state, channels * step.kept, false) : Array{};
    add_scan(schedule_, member.segments,
             ShortConvolution{heads(0, 1, channels, whole_), step.filters, state, channels,
                              step.taps, step.kept},
             result);
  }
}

void Pass::add(const steps::DeltaRule& step) {
  const auto [key_heads, key_width, width] = step.keys;
  const int64_t count = program_.channels_[step_->outputs.at(0)] / width;
  require(count % key_heads == 0, "heads can't share the keys");
  float* const result = output(count * width);
  for (const Member& member : members()) {
    const Array state = member.state_at(step.state, count * key_width * width, true);
    add_scan(schedule_, member.segments,
             DeltaRule{heads(0, key_heads, key_width, whole_),
                       heads(1, key_heads, key_width, whole_), heads(2, count, width, whole_),
                       heads(3, count, step.has_one_decay ? 1 : key_width, whole_),
                       heads(4, count, 1, whole_), static_cast<float*>(state.data), count,
                       key_heads, key_width, width, step.has_one_decay},
             result);
  }
}

void Pass::add(const steps::StateSpace& step) {
  const int64_t width = program_.channels_[step_->outputs.at(0)] / step.heads;
  require(step.heads % step.groups == 0, "heads can't share the groups");
  float* const result = output(step.heads * width);
  for (const Member& member : members()) {
    const Array state = member.state_at(step.state, step.heads * width * step.size, true);
    add_scan(schedule_, member.segments,
             StateSpace{heads(0, step.heads, width, whole_), heads(1, step.heads, 1, whole_),
                        heads(2, step.groups, step.size, whole_),
                        heads(3, step.groups, step.size, whole_), step.rates,
                        static_cast<float*>(state.data), step.heads, step.groups, width, step.size,
                        step.has_one_rate},
             result);
  }
}

}  // namespace torchq::cpu
