// A language model as the loops that generate see it: it reads tokens, and gives logits.
#pragma once

#include "engine/stream.h"

namespace torchq::cpu {

using Text = std::vector<int64_t>;
using Texts = std::vector<Text>;  // all of one length

// The owner of a model and its cache, which holds the tokens of the texts up to `held`.
class ModelHost {
 public:
  // Ends any earlier stream. Returns one that has room for `count` tokens, or null if the model
  // can't be streamed.
  virtual Stream* stream(const Texts&, int64_t held, int64_t count) = 0;
  // The rest serve where there is no stream. This reads the rest of the texts, and writes those
  // tokens' logits.
  virtual void read(const Texts&, int64_t held, float* logits) = 0;
  virtual void select(std::span<const int64_t> sources) = 0;
  virtual bool can_take_back() = 0;
  virtual void take_back(int64_t count) = 0;

 protected:
  ~ModelHost() = default;
};

class TORCHQ_EXPORT Decoder {
 public:
  // The model has read `held` tokens, which gave `logits` as [sequences][vocabulary]. Its logits
  // have this dtype.
  Decoder(ModelHost&, int64_t held, std::span<const float> logits, int64_t vocabulary, Dtype);

  int64_t vocabulary() const { return vocabulary_; }
  int64_t held() const { return held_; }
  // The stream that the next `count` tokens would go through, if there is one.
  Stream* stream_for(const Texts&, int64_t count);

  // Makes the next step ask for a new stream, as it must once the model has changed.
  void drop_stream() { stream_ = nullptr; }

  // Reads the tokens that it doesn't hold yet, if there are any.
  void read(const Texts&);
  // Has each of several models read one more token, in one pass. Their streams have room for it,
  // and can join.
  static void read_together(std::span<Decoder* const>, std::span<const int64_t> tokens);
  // The scores of each sequence's next token, which the caller may change. A single sequence
  // also has those from `back` tokens before its last.
  float* logits(int64_t back = 0);
  void select(std::span<const int64_t> sources);
  // Whether the next `count` tokens could be taken back once they have been read.
  bool can_take_back(const Texts&, int64_t count);
  void mark();
  // Forgets the tokens from `length` on, and perhaps all those since the mark.
  void take_back(int64_t length);

 private:
  ModelHost& host_;
  const int64_t vocabulary_, sequences_;
  const Dtype dtype_;
  int64_t held_;
  Stream* stream_ = nullptr;
  bool can_stream_ = true;
  std::vector<float> logits_;
  int64_t tokens_read_ = 1;  // of each sequence, in `logits_`
};

}  // namespace torchq::cpu
