// Guesses a text's next tokens, so that the model can check several in one step.
//
// A wrong guess can't change the text, and only costs time. So a draft grows for as long as its
// next token is expected to raise the tokens a second. Both sides of that are measured as the text
// is made: how often each kind of guess has been right, and how long a step of each size has taken.
#pragma once

#include <array>
#include <chrono>

#include "generation/rules.h"

namespace torchq::cpu {

constexpr int kMostRowsInStep = 24;

// With neither an assistant nor heads, drafts are copied from earlier in the text.
struct DraftOptions {
  int64_t most_tokens = 0;
  // If not, there are drafts only where they cost nothing and change no bit.
  bool is_asked_for = false;
  Decoder* assistant = nullptr;
  // The model's own multi-token heads. They give [heads][vocabulary], where each head's logits
  // follow the best token of the head before it.
  std::function<std::vector<float>(const Texts&)> heads;
};

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Drafter {
 public:
  Drafter(const DraftOptions&, const Rules&, Decoder& model);

  // Appends a draft to the one text, and returns its length. The streams are marked if it has any.
  int64_t draft(Texts&);
  void note_step(int64_t rows, double seconds);
  // Is given the text once a step's tokens have been chosen.
  void learn(const Text&);

 private:
  // Guesses of one kind are about equally likely to be right.
  static constexpr int kKinds = 6;

  struct Guess {
    int64_t token;
    int kind;
  };

  // Counts that fade, so that they follow the text.
  struct Record {
    double right, all;

    double chance() const { return right / all; }
    void add(bool is_right) { right = 0.97 * right + is_right, all = 0.97 * all + 1; }
  };

  std::optional<Guess> look_up(const Text&) const;
  std::optional<Guess> ask_assistant(const Texts&);
  std::optional<Guess> ask_head(const Texts&, int64_t head);
  std::optional<Guess> guess_from(const Texts&, float* logits, int64_t vocabulary) const;
  void note_guess(double seconds);
  bool is_by_model() const { return options_.assistant || options_.heads; }
  double seconds_for(int64_t rows) const;

  const DraftOptions options_;
  const Rules& rules_;
  Decoder& model_;
  std::array<Record, kKinds> records_;
  Record overall_{1.4, 2};
  // Each is 0 until it has been measured.
  std::array<double, kMostRowsInStep + 1> step_seconds_{};
  double guess_seconds_ = 0;
  std::vector<Guess> guesses_;  // the last may have been left out of the draft
  std::vector<float> logits_of_heads_;
  int64_t first_guessed_ = 0, steps_without_guess_ = 0, timed_guesses_ = 0;
};

}  // namespace torchq::cpu
