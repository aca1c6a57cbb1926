// Runs a program that was called for the next several tokens of some sequences, a few of those
// tokens at a time.
//
// All that a language model computes outside its program, such as rotations and masks, follows from
// the positions alone. So one call, with any tokens in place of those that have yet to be chosen,
// prepares many steps, and no step needs the caller.
#pragma once

#include "engine/program.h"

namespace torchq::cpu {

class TORCHQ_EXPORT Stream {
 public:
  // Whether each token's result depends only on that token and the earlier ones of its sequence.
  static bool can_run(const Program&, const Run&, const Shape& sequences);

  // The run's input `token_input` has the tokens, and only tables read it. The program's last
  // output is the result. For a single sequence, hidden states may come before that. The program
  // and the run's memory must outlive this.
  Stream(const Program&, const Run&, const Shape& sequences, int token_input);
  Stream(const Stream&) = delete;

  int64_t unread() const { return sequences_.pixels() - read_; }
  int64_t channels() const { return program_.channels_of(program_.outputs().back()); }
  bool has_hidden_states() const { return program_.outputs().size() == 2; }
  // [tokens][channels], for all that have been read, even if they were then taken back.
  std::span<const float> hidden_states() const { return hidden_states_; }
  bool has_states() const { return !run_.states.empty(); }
  // Whether a token's bits are the same however many are read at once.
  bool is_invariant() const { return is_invariant_; }

  // Whether the two can be read in one pass, which changes no bit of either's result.
  bool can_join(const Stream&) const;

  struct Reading {
    Stream* stream;
    std::span<const int64_t> tokens;  // [sequences][count]
  };
  // Writes each one's [sequences][count][channels] in turn. The streams can join, and their caches
  // grow.
  static void read(std::span<const Reading>, float* output);
  // Sequence i becomes what `sources[i]` was, which must have been given the same positions.
  void select(std::span<const int64_t> sources);

  // Lets `take_back` return to this point.
  void mark();
  // Forgets at least `count` of the tokens since the mark, and returns how many. A recurrent state
  // can only go all the way back.
  int64_t take_back(int64_t count);

 private:
  void advance(int64_t count);

  const Program& program_;
  Run run_;
  const Shape sequences_;
  std::vector<float> tokens_, hidden_states_;
  std::vector<KvCache*> written_;
  std::vector<uint8_t> saved_states_;
  Schedule schedule_;
  bool is_invariant_;
  int64_t read_ = 0, marked_ = 0;
};

}  // namespace torchq::cpu
