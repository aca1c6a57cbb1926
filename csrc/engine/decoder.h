// Runs all the blocks of a language model's decoder, with five stages a block for each new token.
#pragma once

#include <optional>

#include "engine/mixture.h"

namespace torchq::cpu {

// A norm whose weight is absent is left out.
struct DecoderBlock {
  RmsNorm before_attention, query_norm, key_norm, after_attention, before_mlp, after_mlp;
  // The outputs of the first are the queries, keys and values. Those of the second are the gates,
  // and then what they multiply.
  std::vector<Projection> attention_inputs, mlp_inputs;
  Projection attention_output, mlp_output;
  int64_t heads, cached_heads, width;
  int64_t window;  // how many tokens each one sees, with itself
  float scale;
  Gate gate;
  int64_t rotation;    // which of the call's rotations it takes
  Array sinks;         // one for each head, or absent
  float update_scale;  // multiplies what attention and the MLP add to the hidden state
  // With a router, the MLP is a mixture, and each of its two layers is a stack of experts.
  std::optional<Router> router;
};

// One block's pages, as [sequences][heads][count].
struct BlockCache {
  Pages first;
  int64_t count;

  Pages of_head(int64_t index) const {
    return {first.layout, first.data + index * count * first.layout.bytes(), first.first_page};
  }
};

// The cosines and sines of the tokens' angles, as [sequences][tokens][width].
struct Rotation {
  const float *cos, *sin;
  int64_t width, sequence_stride;  // the stride is 0 if all sequences share them
};

struct DecoderCall {
  float* hidden;  // [sequences][tokens][channels], which the result replaces
  int64_t sequences, tokens, channels;
  int64_t past;  // tokens that are already in the caches
  std::span<const BlockCache> caches;
  std::span<const Rotation> rotations;
  // [sequences][mask_tokens], or null. It hides each token that it has no true for.
  const bool* mask;
  int64_t mask_tokens;
};

// The sizes are trusted. The caches must have room for the new tokens.
TORCHQ_EXPORT void run_decoder(std::span<const DecoderBlock>, const RmsNorm& last,
                               const DecoderCall&);

// Copies floats of shape [heads][tokens][width] to the cache, or with `reads` out of it.
TORCHQ_EXPORT void copy_cache(const BlockCache&, int64_t heads, int64_t tokens, const Entries&,
                              bool reads);

}  // namespace torchq::cpu
