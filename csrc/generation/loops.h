// The loops that generate. Each leaves the model holding all but the last token of its texts.
#pragma once

#include "generation/drafts.h"

namespace torchq::cpu {

// Extends each text until all have ended. Only a single text can have drafts.
TORCHQ_EXPORT void sample(Decoder&, const Rules&, const DraftOptions&, Texts&);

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
