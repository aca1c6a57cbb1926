#include <cmath>

#include "generation/loops.h"

namespace torchq::cpu {
namespace {

// As in transformers, this keeps a beam from being chosen while any other can be.
constexpr float kLastResort = -1e9f;

// A beam with one more token.
struct Continuation {
  float score;
  int64_t source, token;
};

// The search for one prompt, whose beams are the sequences from `first` on.
class BeamSearch {
 public:
  BeamSearch(const BeamOptions& options, const Rules& rules, int64_t first, const Text& prompt)
      : ended(options.beams, {prompt, kLastResort, {}}),
        running(ended),
        options_(options),
        rules_(rules),
        first_(first) {
    running[0].score = 0;
  }

  // Lists the best continuations, from the log-probabilities of all sequences.
  void propose(float* scores, int64_t vocabulary, Texts& texts) {
    proposed_.clear();
    for (int64_t beam = 0; beam < options_.beams; ++beam) {
      const Scores row(scores + (first_ + beam) * vocabulary, vocabulary);
      std::vector<Candidate> best = row.best(options_.candidates);
      best.resize(lesser(options_.candidates, vocabulary));
      for (const Candidate& each : best)
        proposed_.push_back({each.score + running[beam].score, beam, each.token});
    }
    std::ranges::stable_sort(proposed_, std::greater{}, &Continuation::score);
    proposed_.resize(lesser<size_t>(proposed_.size(), options_.candidates));
    for (const Continuation& each : proposed_)
      texts.emplace_back(running[each.source].text).push_back(each.token);
  }

  // Takes whether each of the proposed texts has ended, and moves past those flags.
  void advance(std::vector<bool>::const_iterator& ends) {
    const int64_t length = running[0].text.size() + 1;
    const bool takes_more = may_improve && !is_settled();
    for (int64_t i = 0; i < std::ssize(proposed_); ++i) {
      if (!*ends++) continue;
      if (i < options_.beams && takes_more) add_ended(proposed_[i], length);
      proposed_[i].score += kLastResort;
    }
    std::ranges::stable_sort(proposed_, std::greater{}, &Continuation::score);
    std::vector<Beam> next;
    for (int64_t i = 0; i < options_.beams; ++i) next.push_back(continued(proposed_.at(i)));
    running = std::move(next);

    using enum BeamOptions::Stopping;
    const bool may_gain = options_.stopping == OnceCertain && options_.length_penalty > 0;
    const float hope = normalized(running[0].score, may_gain ? rules_.max_length : length);
    may_improve = may_improve && hope > (is_full() ? ended.back().score : kLastResort);
  }

  bool is_settled() const {
    return options_.stopping == BeamOptions::Stopping::OnceFull && is_full();
  }

  std::vector<Beam> ended, running;  // each from the best down
  bool may_improve = true;

 private:
  bool is_full() const { return std::ranges::all_of(ended, &Beam::has_ended); }

  float normalized(float score, int64_t length) const {
    return score /
           static_cast<float>(std::pow(length - rules_.prompt_length, options_.length_penalty));
  }

  Beam continued(const Continuation& by) const {
    Beam beam = running[by.source];
    beam.text.push_back(by.token), beam.sources.push_back(first_ + by.source);
    beam.score = by.score;
    return beam;
  }

  void add_ended(const Continuation& by, int64_t length) {
    Beam beam = continued(by);
    beam.score = normalized(beam.score, length), beam.has_ended = true;
    const auto place = std::ranges::upper_bound(ended, beam.score, std::greater{}, &Beam::score);
    ended.insert(place, std::move(beam));
    ended.pop_back();
  }

  const BeamOptions& options_;
  const Rules& rules_;
  const int64_t first_;
  std::vector<Continuation> proposed_;
};

}  // namespace

std::vector<Beam> search_beams(Decoder& model, const Rules& rules, const BeamOptions& options,
                               Texts texts) {
  std::vector<BeamSearch> searches;
  for (size_t first = 0; first < texts.size(); first += options.beams)
    searches.emplace_back(options, rules, first, texts[first]);
  for (bool goes_on = true; goes_on;) {
    model.read(texts);
    float* const scores = model.logits();
    rules.process(texts, scores, model.vocabulary());
    Texts proposed;
    for (BeamSearch& search : searches) search.propose(scores, model.vocabulary(), proposed);
    const std::vector<bool> ends = rules.find_ends(proposed);
    std::vector<int64_t> sources;
    auto next_end = ends.begin();
    for (BeamSearch& search : searches) {
      search.advance(next_end);
      for (const Beam& beam : search.running) {
        texts[sources.size()] = beam.text;
        sources.push_back(beam.sources.back());
      }
    }
    model.select(sources);
    goes_on = std::ranges::count(ends, false) != 0 &&
              std::ranges::any_of(searches, &BeamSearch::may_improve) &&
              !std::ranges::all_of(searches, &BeamSearch::is_settled);
    if (rules.poll()) model.drop_stream();
  }
  std::vector<Beam> results;
  for (const BeamSearch& search : searches)
    results.insert(results.end(), search.ended.begin(), search.ended.end());
  return results;
}

}  // namespace torchq::cpu
