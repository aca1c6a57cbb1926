// What a call to `generate` asks for: how scores are changed, how a token is chosen, and when a
// text ends. Each does what transformers' processor or criterion of the same purpose does.
#pragma once

#include "generation/decoder.h"
#include "generation/scores.h"

namespace torchq::cpu {

struct Processor {
  // torchq/_runtime/generation.py says what each does with the fields.
  enum class Kind {
    Suppress,
    Force,
    Repetition,
    NoRepeat,
    Temperature,
    TopK,
    TopP,
    MinP,
    LogSoftmax,
    Custom
  };

  Kind kind;
  double number;
  int64_t count, end;
  std::vector<int64_t> values;
  // Changes [sequences][vocabulary].
  std::function<void(const Texts&, float* scores)> custom;
};

struct Rules {
  std::vector<Processor> processors;
  std::optional<uint64_t> seed;  // without one, the best token is chosen
  int64_t prompt_length, max_length;
  std::vector<int64_t> end_tokens;
  std::optional<int64_t> padding;  // follows a text that has ended
  // Flags the texts that end for any other reason. If there are `triggers`, it is asked only after
  // one of those tokens.
  std::function<std::vector<bool>(const Texts&)> custom_ends;
  std::optional<std::vector<bool>> triggers;
  // Is given each step's tokens, if it isn't empty.
  std::function<void(const Text&)> streamer;
  // Is called after each token, and may throw to end the loop. Returns whether the model has
  // changed.
  std::function<bool()> poll;

  // A guess at a token must not reach the caller's own processors, which may keep a state.
  void process(const Texts&, float* scores, int64_t vocabulary, bool is_guess = false) const;
  // A draw depends on the seed, the sequence's number and the count of its new tokens alone. So a
  // text is the same with drafts as without, and a draft that is drawn alike tends to be right.
  int64_t choose(const Scores&, int64_t sequence, int64_t length) const;
  std::vector<bool> find_ends(const Texts&) const;
};

}  // namespace torchq::cpu
