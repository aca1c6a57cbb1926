#include "generation/loops.h"

namespace torchq::cpu {

Sampler::Sampler(Decoder& model, const Rules& rules, const DraftOptions& options, Texts texts)
    : model_(model),
      rules_(rules),
      drafter_(options, rules, model),
      texts_(std::move(texts)),
      has_ended_(texts_.size()) {}

// Appends a token to each text, and returns whether any goes on.
bool Sampler::extend(float* scores) {
  const int64_t vocabulary = model_.vocabulary();
  rules_.process(texts_, scores, vocabulary);
  Text chosen(texts_.size());
  for (size_t i = 0; i < texts_.size(); ++i) {
    chosen[i] = has_ended_[i] && rules_.padding
                    ? *rules_.padding
                    : rules_.choose({scores + i * vocabulary, vocabulary}, i, texts_[i].size());
    texts_[i].push_back(chosen[i]);
  }
  const std::vector<bool> ends = rules_.find_ends(texts_);
  for (size_t i = 0; i < texts_.size(); ++i) has_ended_[i] = has_ended_[i] || ends[i];
  if (rules_.streamer) rules_.streamer(chosen);
  return std::ranges::count(has_ended_, false) != 0;
}

// Leaves the model holding all but the last token, with no wrong draft.
void Sampler::settle() {
  const Text& text = texts_[0];
  model_.take_back(text.size() - 1);
  if (model_.held() + 1 < std::ssize(text)) model_.read({Text(text.begin(), text.end() - 1)});
}

void Sampler::choose(int64_t drafted) {
  // A token that was guessed right already has the logits that follow it.
  Text& text = texts_[0];
  const Text draft(text.end() - drafted, text.end());
  text.resize(text.size() - drafted);
  bool has_changed = false;
  try {
    for (int64_t i = 0; i <= drafted; ++i) {
      goes_on_ = extend(model_.logits(drafted - i));
      has_changed = rules_.poll();
      if (!goes_on_ || has_changed || i == drafted || text.back() != draft[i]) break;
    }
  } catch (...) {
    // The caller may keep the cache, and go on from the tokens that it has been given.
    if (texts_.size() == 1) settle();
    throw;
  }
  model_.take_back(text.size() - 1);
  if (has_changed) model_.drop_stream();
  drafter_.learn(text);
  if (!goes_on_) settle();
}

void Sampler::step() {
  const int64_t drafted = texts_.size() == 1 ? drafter_.draft(texts_) : 0;
  if (const int64_t rows = texts_[0].size() - model_.held(); rows != 0) {
    model_.stream_for(texts_, rows);
    const double start = seconds_now();
    model_.read(texts_);
    drafter_.note_step(rows, seconds_now() - start);
  }
  choose(drafted);
}

void Sampler::step_together(std::span<Sampler* const> all) {
  const auto attempt = [](std::span<Sampler* const> concerned, auto work) {
    try {
      work();
    } catch (...) {
      for (Sampler* each : concerned)
        each->error_ = std::current_exception(), each->goes_on_ = false;
    }
  };
  std::vector<std::pair<const Stream*, std::vector<Sampler*>>> groups;
  for (Sampler* each : all) {
    attempt({&each, 1}, [&] {
      const bool has_one_token = each->model_.held() + 1 == std::ssize(each->texts_[0]);
      const Stream* const stream =
          all.size() > 1 && has_one_token ? each->model_.stream_for(each->texts_, 1) : nullptr;
      if (!stream) return each->step();
      const auto suits = [&](const auto& group) { return group.first->can_join(*stream); };
      const auto found = std::ranges::find_if(groups, suits);
      (found == groups.end() ? groups.emplace_back(stream, 0) : *found).second.push_back(each);
    });
  }
  for (const auto& [stream, group] : groups) {
    std::vector<Decoder*> models;
    Text tokens;
    for (Sampler* each : group)
      models.push_back(&each->model_), tokens.push_back(each->texts_[0].back());
    attempt(group, [&] { Decoder::read_together(models, tokens); });
    for (Sampler* each : group) {
      if (each->goes_on_) attempt({&each, 1}, [&] { each->choose(0); });
    }
  }
}

void Sampler::rethrow() {
  if (error_) std::rethrow_exception(std::exchange(error_, {}));
}

}  // namespace torchq::cpu
