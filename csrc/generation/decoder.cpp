#include "generation/decoder.h"

#include "engine/require.h"

namespace torchq::cpu {

Decoder::Decoder(ModelHost& host, int64_t held, std::span<const float> logits, int64_t vocabulary,
                 Dtype dtype)
    : host_(host),
      vocabulary_(vocabulary),
      sequences_(logits.size() / vocabulary),
      dtype_(dtype),
      held_(held),
      logits_(logits.begin(), logits.end()) {}

Stream* Decoder::stream_for(const Texts& texts, int64_t count) {
  if (can_stream_ && (!stream_ || stream_->unread() < count)) {
    stream_ = host_.stream(texts, held_, count);
    can_stream_ = stream_ != nullptr;
    require(!stream_ || stream_->channels() == vocabulary_, "a model's vocabulary has changed");
  }
  return stream_;
}

void Decoder::read(const Texts& texts) {
  const int64_t count = texts[0].size() - held_;
  if (count == 0) return;
  require(count == 1 || sequences_ == 1, "a batch is read one token at a time");
  logits_.resize(greater<size_t>(logits_.size(), sequences_ * count * vocabulary_));
  if (Stream* stream = stream_for(texts, count)) {
    Text tokens;
    for (const Text& text : texts) tokens.insert(tokens.end(), text.begin() + held_, text.end());
    Stream::read({{{stream, tokens}}}, logits_.data());
  } else {
    host_.read(texts, held_, logits_.data());
  }
  held_ += count, tokens_read_ = count;
}

void Decoder::read_together(std::span<Decoder* const> models, std::span<const int64_t> tokens) {
  std::vector<Stream::Reading> readings;
  for (size_t i = 0; i < models.size(); ++i)
    readings.push_back({models[i]->stream_, tokens.subspan(i, 1)});
  const int64_t vocabulary = models[0]->vocabulary_;
  std::vector<float>& all = models[0]->logits_;
  all.resize(greater<size_t>(all.size(), models.size() * vocabulary));
  Stream::read(readings, all.data());
  for (size_t i = 0; i < models.size(); ++i) {
    if (i > 0) std::copy_n(&all[i * vocabulary], vocabulary, models[i]->logits_.begin());
    ++models[i]->held_, models[i]->tokens_read_ = 1;
  }
}

float* Decoder::logits(int64_t back) {
  float* const scores = &logits_.at((tokens_read_ - 1 - back) * vocabulary_);
  layer_kernels().scores.round(scores, sequences_ * vocabulary_, dtype_);
  return scores;
}

void Decoder::select(std::span<const int64_t> sources) {
  stream_ ? stream_->select(sources) : host_.select(sources);
}

bool Decoder::can_take_back(const Texts& texts, int64_t count) {
  return stream_for(texts, count) || host_.can_take_back();
}

void Decoder::mark() {
  if (stream_) stream_->mark();
}

void Decoder::take_back(int64_t length) {
  if (length >= held_) return;
  if (stream_) return void(held_ -= stream_->take_back(held_ - length));
  host_.take_back(std::exchange(held_, length) - length);
}

}  // namespace torchq::cpu
