#include "generation/drafts.h"

namespace torchq::cpu {
namespace {

// Something else may have had the processor, or a graph been captured. So a time rises only slowly.
void update_time(double& estimate, double seconds) {
  const bool starts_afresh = estimate == 0 || 2 * seconds < estimate;
  estimate = starts_afresh ? seconds : lesser(0.5 * (estimate + seconds), 1.02 * estimate);
}

}  // namespace

Drafter::Drafter(const DraftOptions& options, const Rules& rules, Decoder& model)
    : options_(options), rules_(rules), model_(model) {
  // The chances that are assumed at first, each with the weight of a few guesses.
  constexpr double kForLookUps[kKinds] = {0.05, 0.2, 0.35, 0.5, 0.7, 0.9};
  constexpr double kForModels[kKinds] = {0.2, 0.4, 0.55, 0.7, 0.85, 0.95};
  for (int kind = 0; kind < kKinds; ++kind)
    records_[kind] = {4 * (is_by_model() ? kForModels : kForLookUps)[kind], 4};
}

// Takes what followed the latest of the longest matches with the text's end.
std::optional<Drafter::Guess> Drafter::look_up(const Text& text) const {
  constexpr int64_t kLeastLengths[kKinds] = {1, 2, 3, 4, 6, 12},
                    kLongest = kLeastLengths[kKinds - 1];
  const int64_t size = text.size();
  int64_t longest = 0, token = 0;
  for (int64_t end = size - 1; end > longest && longest < kLongest; --end) {
    int64_t length = 0;
    while (length < lesser(end, kLongest) && text[end - 1 - length] == text[size - 1 - length])
      ++length;
    if (length > longest) longest = length, token = text[end];
  }
  if (longest == 0) return {};
  return Guess{token, static_cast<int>(std::ranges::upper_bound(kLeastLengths, longest) -
                                       kLeastLengths - 1)};
}

std::optional<Drafter::Guess> Drafter::guess_from(const Texts& texts, float* logits,
                                                  int64_t vocabulary) const {
  constexpr double kLeastProbabilities[kKinds] = {0, 0.2, 0.35, 0.5, 0.7, 0.9};
  rules_.process(texts, logits, vocabulary, true);
  const Scores scores(logits, vocabulary);
  const int64_t best = scores.first_of_best();
  if (!__builtin_isfinite(scores[best])) return {};
  const int64_t token = rules_.seed ? rules_.choose(scores, 0, texts[0].size()) : best;
  const double probability = scores.probability_of(token);
  return Guess{token, static_cast<int>(std::ranges::upper_bound(kLeastProbabilities, probability) -
                                       kLeastProbabilities - 1)};
}

std::optional<Drafter::Guess> Drafter::ask_assistant(const Texts& texts) {
  Decoder& assistant = *options_.assistant;
  const double start = seconds_now();
  const bool is_single = assistant.held() + 1 == std::ssize(texts[0]);
  assistant.read(texts);
  const std::optional<Guess> guess = guess_from(texts, assistant.logits(), assistant.vocabulary());
  if (is_single) note_guess(seconds_now() - start);
  return guess;
}

std::optional<Drafter::Guess> Drafter::ask_head(const Texts& texts, int64_t head) {
  const int64_t vocabulary = model_.vocabulary();
  if (head == 0) {
    const double start = seconds_now();
    logits_of_heads_ = options_.heads(texts);
    note_guess(seconds_now() - start);
  }
  if ((head + 1) * vocabulary > std::ssize(logits_of_heads_)) return {};
  float* const logits = &logits_of_heads_[head * vocabulary];
  const int64_t best = Scores(logits, vocabulary).first_of_best();
  const std::optional<Guess> guess = guess_from(texts, logits, vocabulary);
  if (guess && guess->token != best) logits_of_heads_.clear();
  return guess;
}

void Drafter::note_guess(double seconds) { update_time(guess_seconds_, seconds), ++timed_guesses_; }

// An untried size costs as much more for each row as the tried ones have. Until there are any, a
// row is taken to cost what it does on a slow CPU, so that only a likely guess finds out.
double Drafter::seconds_for(int64_t rows) const {
  const double alone = step_seconds_[1];
  double seconds = alone, for_row = (options_.is_asked_for ? 0.08 : 0.45) * alone;
  for (int64_t r = 2; r <= rows; ++r) {
    seconds = step_seconds_[r] == 0 ? seconds + for_row : greater(seconds, step_seconds_[r]);
    if (step_seconds_[r] != 0) for_row = greater(0.08 * alone, (seconds - alone) / (r - 1));
  }
  return seconds;
}

void Drafter::note_step(int64_t rows, double seconds) {
  if (rows <= kMostRowsInStep) update_time(step_seconds_[rows], seconds);
}

int64_t Drafter::draft(Texts& texts) {
  Text& text = texts[0];
  const int64_t length = text.size(), pending = length - model_.held();
  const int64_t most =
      std::min({options_.most_tokens, kMostRowsInStep - pending, rules_.max_length - 1 - length});
  guesses_.clear(), first_guessed_ = length;
  // The first step is timed alone.
  if (most <= 0 || pending == 0 || step_seconds_[1] == 0) return 0;
  const Stream* const stream = model_.stream_for(texts, pending + most);
  const bool has_states = stream && stream->has_states();
  if (options_.is_asked_for ? !model_.can_take_back(texts, pending + most)
                            : !stream || has_states || !stream->is_invariant()) {
    return 0;
  }

  Decoder* const assistant = options_.assistant;
  // Another model is tried at first, and now and then even if it hasn't been worth its time.
  const bool must_try = timed_guesses_ < 4 || ++steps_without_guess_ > 16;
  double tokens = 1, chance = 1, seconds = seconds_for(pending);
  for (int64_t count = 0; count < most; ++count) {
    const double for_row = seconds_for(pending + count + 1) - seconds_for(pending + count);
    const auto pays = [&](double gain, double cost) {
      return gain * seconds > greater(cost, 0.02 * seconds) * tokens;
    };
    // The heads guess all at once.
    const double for_guess = assistant || count == 0 ? guess_seconds_ : 0;
    if (is_by_model() && !(must_try && count == 0) &&
        !pays(chance * overall_.chance(), for_row + for_guess)) {
      break;
    }
    if (assistant) {
      if (!assistant->can_take_back(texts, length + most - assistant->held())) break;
      // Its first guess reads only tokens that are settled.
      if (count == 1) assistant->mark();
    }
    const std::optional<Guess> guess = assistant        ? ask_assistant(texts)
                                       : options_.heads ? ask_head(texts, count)
                                                        : look_up(text);
    steps_without_guess_ = 0, seconds += for_guess;
    if (!guess || guess->token < 0 || guess->token >= model_.vocabulary()) break;
    guesses_.push_back(*guess);
    chance *= records_[guess->kind].chance();
    // After a wrong guess, a recurrent state must read the step's right tokens again.
    if (!pays(chance, has_states ? 2 * for_row : for_row)) break;
    text.push_back(guess->token);
    tokens += chance, seconds += for_row;
  }
  if (std::ssize(text) > length) model_.mark();
  return text.size() - length;
}

void Drafter::learn(const Text& text) {
  int64_t position = first_guessed_;
  for (const Guess& guess : std::exchange(guesses_, {})) {
    if (position == std::ssize(text)) break;
    const bool is_right = guess.token == text[position++];
    records_[guess.kind].add(is_right), overall_.add(is_right);
    if (!is_right) break;
  }
  if (options_.assistant) options_.assistant->take_back(text.size() - 1);
}

}  // namespace torchq::cpu
