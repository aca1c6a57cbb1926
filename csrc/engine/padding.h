// Lets a program pass over the padding at the ends of its sequences.
//
// A token can be left out if no query sees it, and if the caller doesn't need its results. A pass
// then works on the other tokens alone, as adjacent rows.
#pragma once

#include "engine/program.h"

namespace torchq::cpu {

class Padding {
 public:
  // The caller needs a sequence's first token, and each for which one of the `gates`, which are
  // inputs, is not all zeros. Gives nothing if no token can be left out.
  static std::optional<Padding> find(std::span<const Step>, std::span<const int> gates, const Run&);

  // Where the tokens that are kept of these sequences lie among all the rows.
  std::vector<int64_t> rows_of(int64_t first_sequence, int64_t end_sequence) const;

  Shape shape() const { return {std::ssize(lengths), tokens}; }

  int64_t tokens;
  std::vector<int64_t> lengths;
};

// Takes the places of some rows among all, which must last until the schedule has run. It fills the
// rows between them with zeros, up to `end`.
void add_scattering(Schedule&, std::span<const int64_t> places, int64_t end, const Value& some,
                    float* all);

}  // namespace torchq::cpu
