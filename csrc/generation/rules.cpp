#include "generation/rules.h"

#include "core/noise.h"

namespace torchq::cpu {
namespace {

void penalize(std::span<const int64_t> seen, float penalty, Scores& scores) {
  // Reading all before writing any penalizes a token once, however often it has been seen.
  std::vector<std::pair<int64_t, float>> before;
  before.reserve(seen.size());
  for (const int64_t token : seen) {
    if (0 <= token && token < scores.size()) before.emplace_back(token, scores[token]);
  }
  for (const auto& [token, score] : before)
    scores.set(token, score < 0 ? score * penalty : score / penalty);
}

void rule_out_repeats(const Text& text, int64_t size, Scores& scores) {
  for (int64_t last = size - 1; last < std::ssize(text); ++last) {
    if (std::equal(text.end() - (size - 1), text.end(), text.begin() + last - (size - 1)))
      scores.set(text[last], kRuledOut);
  }
}

void apply(const Processor& p, const Text& text, int64_t sequence, Scores scores) {
  using enum Processor::Kind;
  const int64_t length = text.size();
  switch (p.kind) {
    case Suppress:
    case Force:
      if (length < p.count || length >= p.end) return;
      if (p.kind == Force) scores.rule_out_all();
      for (const int64_t token : p.values) scores.set(token, p.kind == Force ? 0 : kRuledOut);
      return;
    case Repetition:
      return penalize(
          std::span(text).subspan(std::clamp<int64_t>(p.values.at(sequence), 0, length)), p.number,
          scores);
    case NoRepeat:
      return rule_out_repeats(text, p.count, scores);
    case Temperature:
      return scores.divide(p.number);
    case TopK:
      return scores.keep_best(p.count);
    case TopP:
      return scores.keep_mass(p.number, p.count);
    case MinP:
      return scores.keep_share_of_best(p.number, p.count);
    case LogSoftmax:
      return scores.to_log_probabilities();
    case Custom:
      return;
  }
}

}  // namespace

void Rules::process(const Texts& texts, float* scores, int64_t vocabulary, bool is_guess) const {
  for (const Processor& each : processors) {
    if (each.custom && !is_guess) each.custom(texts, scores);
    for (size_t i = 0; i < texts.size(); ++i)
      apply(each, texts[i], i, {scores + i * vocabulary, vocabulary});
  }
}

int64_t Rules::choose(const Scores& scores, int64_t sequence, int64_t length) const {
  if (!seed) return scores.first_of_best();
  // One number alone is too coarse for the rarest tokens.
  const uint64_t place = (static_cast<uint64_t>(sequence) << 32) + 2 * (length - prompt_length);
  return scores.draw(noise_at(*seed, place) + (noise_at(*seed, place + 1) - 0.5) * 0x1p-23);
}

std::vector<bool> Rules::find_ends(const Texts& texts) const {
  const auto may_end = [&](const Text& text) {
    const uint64_t token = text.back();
    return !triggers || token >= triggers->size() || (*triggers)[token];
  };
  std::vector<bool> ends(texts.size());
  if (custom_ends && std::ranges::any_of(texts, may_end)) ends = custom_ends(texts);
  for (size_t i = 0; i < texts.size(); ++i) {
    if (std::ssize(texts[i]) >= max_length || std::ranges::count(end_tokens, texts[i].back()) != 0)
      ends[i] = true;
  }
  return ends;
}

}  // namespace torchq::cpu
