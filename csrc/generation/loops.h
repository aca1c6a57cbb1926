// The loops that generate. Each leaves the model holding all but the last token of its texts.
#pragma once

#include <exception>

#include "generation/drafts.h"

namespace torchq::cpu {

// Extends some texts, a step at a time. Only a single text can have drafts. The model and the rules
// must outlive it.
class TORCHQ_EXPORT Sampler {
 public:
  Sampler(Decoder&, const Rules&, const DraftOptions&, Texts);

  const Texts& texts() const { return texts_; }
  bool goes_on() const { return goes_on_; }

  // Adds at least one token to each text.
  void step();
  // Adds one token to the single text of each, with as few passes as their models allow. An error
  // ends only those that it concerns, and is kept for `rethrow`.
  static void step_together(std::span<Sampler* const>);
  void rethrow();

 private:
  // Chooses tokens for as long as they equal the last `drafted` of the text.
  void choose(int64_t drafted);
  bool extend(float* scores);
  void settle();

  Decoder& model_;
  const Rules& rules_;
  Drafter drafter_;
  Texts texts_;
  std::vector<bool> has_ended_;
  bool goes_on_ = true;
  std::exception_ptr error_;
};

struct BeamOptions {
  enum class Stopping { OnceFull, ByHeuristic, OnceCertain };

  int64_t beams, candidates;  // for each prompt
  double length_penalty;
  Stopping stopping;
};

struct Beam {
  Text text;
  float score;
  std::vector<int64_t> sources;  // for each new token, the sequence that it continued
  bool has_ended = false;
};

// Takes each prompt once for each of its beams, and returns as many results, from the best down.
TORCHQ_EXPORT std::vector<Beam> search_beams(Decoder&, const Rules&, const BeamOptions&, Texts);

}  // namespace torchq::cpu
