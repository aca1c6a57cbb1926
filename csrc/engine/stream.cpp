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

void Stream::read(std::span<const int64_t> tokens, float* output) {
  const int64_t count = tokens.size() / sequences_.samples;
  require(0 < count && count <= unread(), "a stream has no room for ", count, " tokens");
  for (int64_t sequence = 0; sequence < sequences_.samples; ++sequence) {
    std::copy_n(&tokens[sequence * count], count, &tokens_[sequence * sequences_.pixels() + read_]);
  }
  float* outputs[] = {nullptr, output};
  if (has_hidden_states()) {
    const size_t width = program_.channels_of(program_.outputs()[0]);
    hidden_states_.resize(greater(hidden_states_.size(), (read_ + count) * width));
    outputs[0] = &hidden_states_[read_ * width];
  }
  const auto wanted = std::span(outputs).last(program_.outputs().size());
  Pass(program_, run_, schedule_, wanted, {sequences_, read_, count}).run();
  schedule_.release_all();
  advance(count);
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
