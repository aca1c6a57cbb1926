#include "generation/loops.h"

namespace torchq::cpu {
namespace {

// Appends a token to each text, and returns whether any goes on.
bool extend(const Rules& rules, float* scores, int64_t vocabulary, Texts& texts,
            std::vector<bool>& has_ended) {
  rules.process(texts, scores, vocabulary);
  Text chosen(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    chosen[i] = has_ended[i] && rules.padding
                    ? *rules.padding
                    : rules.choose({scores + i * vocabulary, vocabulary}, i, texts[i].size());
    texts[i].push_back(chosen[i]);
  }
  const std::vector<bool> ends = rules.find_ends(texts);
  for (size_t i = 0; i < texts.size(); ++i) has_ended[i] = has_ended[i] || ends[i];
  if (rules.streamer) rules.streamer(chosen);
  return std::ranges::count(has_ended, false) != 0;
}

// Leaves the model holding all but the last token, with no wrong draft.
void settle(Decoder& model, const Texts& texts) {
  const Text& text = texts[0];
  model.take_back(text.size() - 1);
  if (model.held() + 1 < std::ssize(text)) model.read({Text(text.begin(), text.end() - 1)});
}

}  // namespace

void sample(Decoder& model, const Rules& rules, const DraftOptions& options, Texts& texts) {
  std::vector<bool> has_ended(texts.size());
  Drafter drafter(options, rules, model);
  Text& text = texts[0];
  for (bool goes_on = true; goes_on;) {
    const int64_t count = texts.size() == 1 ? drafter.draft(texts) : 0;
    const int64_t rows = text.size() - model.held();
    if (rows != 0) {
      model.stream_for(texts, rows);
      const double start = seconds_now();
      model.read(texts);
      drafter.note_step(rows, seconds_now() - start);
    }
    // A token that was guessed right already has the logits that follow it.
    const Text draft(text.end() - count, text.end());
    text.resize(text.size() - count);
    bool has_changed = false;
    try {
      for (int64_t i = 0; i <= count; ++i) {
        goes_on = extend(rules, model.logits(count - i), model.vocabulary(), texts, has_ended);
        has_changed = rules.poll();
        if (!goes_on || has_changed || i == count || text.back() != draft[i]) break;
      }
    } catch (...) {
      // The caller may keep the cache, and go on from the tokens that it has been given.
      if (texts.size() == 1) settle(model, texts);
      throw;
    }
    model.take_back(text.size() - 1);
    if (has_changed) model.drop_stream();
    drafter.learn(text);
  }
  settle(model, texts);
}

}  // namespace torchq::cpu
