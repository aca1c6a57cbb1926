// One sequence's scores for its next token, and the ways to narrow them and to choose.
#pragma once

#include <span>
#include <vector>

#include "core/portability.h"

namespace torchq::cpu {

constexpr float kRuledOut = -__builtin_inff();

struct Candidate {
  float score;  // infinite for NaN, which torch also ranks above any number
  int32_t token;
};

class Scores {
 public:
  Scores(float* values, int64_t count) : values_(values, count) {}

  int64_t size() const { return values_.size(); }
  // A token that is not in the vocabulary is ignored.
  void set(int64_t token, float score);
  float operator[](int64_t token) const { return values_[token]; }

  void rule_out_all();
  void divide(float divisor);
  void to_log_probabilities();
  // Each keeps `least` tokens at any rate. The first also keeps any that tie with the last of them.
  void keep_best(int64_t least);
  void keep_mass(double probability, int64_t least);
  void keep_share_of_best(double share, int64_t least);

  // At least `count` candidates, from the best down, with all that tie with the last.
  std::vector<Candidate> best(int64_t count) const;
  int64_t first_of_best() const;
  // Takes a uniform number from 0 to 1. Throws unless the scores make a distribution.
  int64_t draw(double uniform) const;
  double probability_of(int64_t token) const;

 private:
  struct Distribution {
    float greatest;
    std::vector<float> masses;  // of each block, as multiples of the best token's
    double total;
  };

  std::vector<float> peaks() const;
  Distribution distribution() const;
  std::span<float> block(int64_t index) const;
  std::vector<Candidate> at_least(float score, std::span<const float> peaks) const;
  void keep(std::span<const Candidate>);

  std::span<float> values_;
};

}  // namespace torchq::cpu
