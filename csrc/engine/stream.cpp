#include "engine/stream.h"

#include <cstring>

#include "engine/pass.h"
#include "engine/require.h"

namespace torchq::cpu {
namespace {

int64_t bytes_of(const State& state) { return state.elements * element_size(state.array.dtype); }

bool depends_on_rows(const Step& step) {
  const auto has_threshold = [](const Projection& layer) { return layer.min_rows > 1; };
  const auto* linear = std::get_if<steps::Linear>(&step.kind);
  const auto* experts = std::get_if<steps::Experts>(&step.kind);
  return (linear && std::ranges::any_of(linear->layers, has_threshold)) ||
         (experts && has_threshold(experts->stack));
}

}  // namespace

bool Stream::can_run(const Program& program, const Run& run, const Shape& sequences) {
  const int64_t inputs = run.inputs.size();
  const auto suits = [&](const Step& step) {
    const Shape shape = shape_of(step.extent, run.numbers);
    const auto repeats_a_result = [&](const ChainInput& input) {
      return input.divisor_and_modulus && input.value >= inputs;
    };
    return (shape == sequences || shape == Shape{sequences.rows()}) &&
           std::ranges::none_of(step.source.inputs, repeats_a_result);
  };
  const size_t outputs = program.outputs().size();
  return (outputs == 1 || (outputs == 2 && sequences.samples == 1)) &&
         Passes(program.steps(), run).streams && std::ranges::all_of(program.steps(), suits);
}

Stream::Stream(const Program& program, const Run& run, const Shape& sequences, int token_input)
    : program_(program),
      run_(run),
      sequences_(sequences),
      tokens_(sequences.rows()),
      is_invariant_(std::ranges::none_of(program.steps(), depends_on_rows)) {
  require(
      can_run(program, run, sequences) && run.inputs.at(token_input).elements() == sequences.rows(),
      "this program can't take its tokens one at a time");
  run_.inputs[token_input].data = tokens_.data();
  for (const Step& step : program.steps()) {
    const auto* attention = std::get_if<steps::Attention>(&step.kind);
    if (attention && step.inputs.size() > 1) written_.push_back(run.caches[*attention->cache]);
  }
}

bool Stream::can_join(const Stream& other) const {
  return &program_ == &other.program_ && is_invariant_ && !has_hidden_states() &&
         std::ranges::equal(run_.caches, other.run_.caches, {}, &KvCache::format, &KvCache::format);
}

void Stream::read(std::span<const Reading> readings, float* output) {
  Stream& first = *readings.front().stream;
  std::vector<TokenRange> ranges;
  for (const auto& [stream, tokens] : readings) {
    const Shape& sequences = stream->sequences_;
    const int64_t count = tokens.size() / sequences.samples;
    require(0 < count && count <= stream->unread(), "a stream has no room for ", count, " tokens");
    for (int64_t sequence = 0; sequence < sequences.samples; ++sequence) {
      std::copy_n(&tokens[sequence * count], count,
                  &stream->tokens_[sequence * sequences.pixels() + stream->read_]);
    }
    ranges.push_back({&stream->run_, sequences, stream->read_, count});
  }
  const Program& program = first.program_;
  float* outputs[] = {nullptr, output};
  if (first.has_hidden_states()) {
    std::vector<float>& hidden = first.hidden_states_;
    const size_t width = program.channels_of(program.outputs()[0]);
    hidden.resize(greater<size_t>(hidden.size(), (first.read_ + ranges[0].count) * width));
    outputs[0] = &hidden[first.read_ * width];
  }
  Pass(program, first.schedule_, std::span(outputs).last(program.outputs().size()), ranges).run();
  first.schedule_.release_all();
  for (size_t i = 0; i < ranges.size(); ++i) readings[i].stream->advance(ranges[i].count);
}

void Stream::advance(int64_t count) {
  for (KvCache* cache : written_) {
    for (int64_t sequence = 0; sequence < sequences_.samples; ++sequence)
      cache->set_length(sequence, cache->length(sequence) + count);
  }
  read_ += count;
}

void Stream::select(std::span<const int64_t> sources) {
  for (KvCache* cache : run_.caches) cache->select(sources);
  for (const State& state : run_.states) {
    auto* const rows = static_cast<uint8_t*>(state.array.data);
    const int64_t bytes = bytes_of(state) / sequences_.samples;
    saved_states_.assign(rows, rows + bytes_of(state));
    for (int64_t i = 0; i < sequences_.samples; ++i) {
      if (sources[i] != i) memcpy(rows + i * bytes, &saved_states_[sources[i] * bytes], bytes);
    }
  }
}

void Stream::mark() {
  marked_ = read_;
  saved_states_.clear();
  for (const State& state : run_.states) {
    const auto* bytes = static_cast<const uint8_t*>(state.array.data);
    saved_states_.insert(saved_states_.end(), bytes, bytes + bytes_of(state));
  }
}

int64_t Stream::take_back(int64_t count) {
  require(0 <= count && count <= read_ - marked_, "a stream can't go back beyond its mark");
  if (count > 0 && has_states()) {
    count = read_ - marked_;
    const uint8_t* saved = saved_states_.data();
    for (const State& state : run_.states) {
      memcpy(state.array.data, saved, bytes_of(state));
      saved += bytes_of(state);
    }
  }
  advance(-count);
  return count;
}

}  // namespace torchq::cpu
