#include "engine/decoder.h"

#include <algorithm>

namespace torchq::cpu {
namespace {

// A long prompt goes through all the blocks in passes of this many rows, which bounds the memory.
constexpr int64_t kMostRowsInPass = 384;

// Some whole sequences of a call, or some tokens of one.
struct Pass {
  int64_t first_sequence, sequences, first_token, tokens;

  int64_t rows() const { return sequences * tokens; }
};

// The call's mask as the kernels read it. A sequence that hides nothing has none.
class PaddedMask {
 public:
  explicit PaddedMask(const DecoderCall& call) : rows_(call.sequences) {
    const int64_t tokens = call.past + call.tokens, given = lesser(call.mask_tokens, tokens);
    for (int64_t sequence = 0; call.mask && sequence < call.sequences; ++sequence) {
      const bool* row = call.mask + sequence * call.mask_tokens;
      if (std::count(row, row + given, true) == tokens) continue;
      rows_[sequence].resize(round_up(tokens, kPageTokens));
      std::copy_n(row, given, rows_[sequence].begin());
    }
  }

  const uint8_t* operator[](int64_t sequence) const {
    return rows_[sequence].empty() ? nullptr : rows_[sequence].data();
  }

 private:
  std::vector<std::vector<uint8_t>> rows_;
};

// One block's attention in one pass. A task is a tile of the queries that share a head of the
// cache. Where there are few of those, as for one new token, their pages are cut into parts as
// well.
class CachedAttention {
 public:
  CachedAttention(Schedule& schedule, const DecoderBlock& block, const BlockCache& cache,
                  const DecoderCall& call, const Pass& pass, const PaddedMask& mask, float* inputs)
      : block_(block),
        cache_(cache),
        rotation_(call.rotations[block.rotation]),
        mask_(mask),
        pass_(pass),
        inputs_(inputs),
        past_(call.past + pass.first_token),
        group_(block.heads / block.cached_heads),
        stride_((block.heads + 2 * block.cached_heads) * block.width),
        heads_(pass.sequences * block.cached_heads),
        tiles_(ceil_div(pass.tokens * group_, kQueriesInTask)),
        parts_(std::clamp<int64_t>(lesser(kMostParts / (heads_ * tiles_), pages_seen() / 2), 1,
                                   kMostParts)),
        token_floats_(block.heads * parts_ * part_floats(block.width)),
        outputs(schedule.borrow<float>(pass.rows() * token_floats_)) {}

  void add_to(Schedule& schedule) const {
    const int64_t scratch_bytes = cache_scratch_floats(cache_.first.layout) * sizeof(float);
    // The task that reads a single token's page can write it too.
    const bool writes_first = pass_.tokens > 1 || tiles_ > 1;
    if (writes_first) {
      const int64_t first_page = past_ / kPageTokens;
      const int64_t pages = page_of(pass_.tokens - 1) + 1 - first_page;
      schedule.add(heads_ * pages, 4 * heads_ * pass_.tokens * block_.width, scratch_bytes,
                   [=, *this](int64_t begin, int64_t end, Worker& worker) {
                     for (int64_t task = begin; task < end; ++task)
                       write(task / pages, first_page + task % pages, worker);
                   });
    }
    const int64_t work =
        pass_.rows() * block_.heads * block_.width * pages_seen() * kPageTokens / 2;
    schedule.add(heads_ * tiles_ * parts_, work, scratch_bytes,
                 [=, *this](int64_t begin, int64_t end, Worker& worker) {
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t head = task / parts_ / tiles_, part = task % parts_;
                     if (!writes_first && part == parts_ - 1) write(head, page_of(0), worker);
                     attend(head, task / parts_ % tiles_, part, worker);
                   }
                 });
  }

  RowSource rows() const {
    return [parts = outputs, stride = token_floats_, heads = block_.heads, count = parts_,
            width = block_.width, sinks = block_.sinks](int64_t row, float* values) {
      layer_kernels().join_parts(parts + row * stride, heads, count, width, sinks, values);
    };
  }

 private:
  int64_t page_of(int64_t token) const { return (past_ + token) / kPageTokens; }
  int64_t first_page_seen_by(int64_t token) const {
    return greater<int64_t>(past_ + token + 1 - block_.window, 0) / kPageTokens;
  }
  int64_t pages_seen() const { return page_of(pass_.tokens - 1) + 1 - first_page_seen_by(0); }

  // Heads are counted through all the sequences of the pass.
  int64_t sequence_of(int64_t head) const { return head / block_.cached_heads; }
  float* inputs_of(int64_t head) const {
    return inputs_ + sequence_of(head) * pass_.tokens * stride_;
  }
  Pages pages_of(int64_t head) const {
    return cache_.of_head(pass_.first_sequence * block_.cached_heads + head);
  }

  Positioning positioning(const RmsNorm& norm, int64_t head) const {
    const int64_t first = (pass_.first_sequence + sequence_of(head)) * rotation_.sequence_stride +
                          pass_.first_token * rotation_.width;
    return {norm, rotation_.cos + first, rotation_.sin + first, rotation_.width};
  }

  void write(int64_t head, int64_t page, Worker& worker) const {
    float* keys = inputs_of(head) + (block_.heads + head % block_.cached_heads) * block_.width;
    const int64_t first = page * kPageTokens - past_;
    layer_kernels().write_cache(
        pages_of(head), {keys, keys + block_.cached_heads * block_.width, stride_, past_},
        positioning(block_.key_norm, head), greater<int64_t>(first, 0),
        lesser(first + kPageTokens, pass_.tokens), reinterpret_cast<float*>(worker.scratch));
  }

  void attend(int64_t head, int64_t tile, int64_t part, Worker& worker) const {
    const int64_t first = tile * kQueriesInTask,
                  count = lesser<int64_t>(pass_.tokens * group_ - first, kQueriesInTask);
    const int64_t first_page = first_page_seen_by(first / group_),
                  pages = page_of((first + count - 1) / group_) + 1 - first_page;
    const int64_t first_head = head % block_.cached_heads * group_,
                  head_floats = parts_ * part_floats(block_.width);
    layer_kernels().attend_to_cache(
        pages_of(head),
        {inputs_of(head) + first_head * block_.width, stride_, group_, past_,
         positioning(block_.query_norm, head), block_.scale, block_.window,
         mask_[pass_.first_sequence + sequence_of(head)]},
        {first, count, first_page + pages * part / parts_, first_page + pages * (part + 1) / parts_,
         outputs + sequence_of(head) * pass_.tokens * token_floats_ + first_head * head_floats +
             part * part_floats(block_.width),
         token_floats_, head_floats},
        reinterpret_cast<float*>(worker.scratch));
  }

  const DecoderBlock& block_;
  const BlockCache& cache_;
  const Rotation& rotation_;
  const PaddedMask& mask_;
  const Pass pass_;
  float* const inputs_;
  const int64_t past_, group_, stride_, heads_, tiles_, parts_, token_floats_;

 public:
  float* const outputs;
};

// Adds the stages of one pass to a schedule.
class PassStages {
 public:
  PassStages(Schedule& schedule, const DecoderCall& call, const Pass& pass, const PaddedMask& mask)
      : schedule_(schedule),
        call_(call),
        pass_(pass),
        mask_(mask),
        hidden_(call.hidden +
                (pass.first_sequence * call.tokens + pass.first_token) * call.channels) {}

  void add_attention(const DecoderBlock& block, const BlockCache& cache) {
    float* const inputs = add_inputs(block.before_attention, block.attention_inputs);
    const CachedAttention attention(schedule_, block, cache, call_, pass_, mask_, inputs);
    attention.add_to(schedule_);
    schedule_.release(inputs);
    add_update(attention.rows(), block.attention_output, block.after_attention, block.update_scale);
    schedule_.release(attention.outputs);
  }

  void add_mlp(const DecoderBlock& block) {
    if (block.router) {
      return add_mixture(schedule_, pass_.rows(), normed(block.before_mlp), *block.router,
                         block.mlp_inputs[0], block.gate, block.mlp_output, block.update_scale,
                         hidden_);
    }
    float* const inputs = add_inputs(block.before_mlp, block.mlp_inputs);
    add_update(block.gate.rows(inputs, block.mlp_output.weights.columns), block.mlp_output,
               block.after_mlp, block.update_scale);
    schedule_.release(inputs);
  }

  void add_last_norm(const RmsNorm& norm) {
    if (!norm.weight.data) return;
    add_for_each_row(normed(norm));
  }

 private:
  // Calls change(row, its hidden state).
  template <class Change>
  void add_for_each_row(Change change) {
    schedule_.add(pass_.rows(), pass_.rows() * call_.channels, 0,
                  [=, hidden = hidden_, count = call_.channels](int64_t row, int64_t end, Worker&) {
                    for (; row < end; ++row) change(row, hidden + row * count);
                  });
  }

  RowSource normed(const RmsNorm& norm) const {
    return [&norm, hidden = hidden_, count = call_.channels](int64_t row, float* values) {
      layer_kernels().rms_norm(norm, hidden + row * count, count, values);
    };
  }

  float* add_inputs(const RmsNorm& norm, std::span<const Projection> layers) {
    float* const outputs = schedule_.borrow<float>(pass_.rows() * outputs_of(layers));
    add_projections(schedule_, pass_.rows(), normed(norm), layers, outputs);
    return outputs;
  }

  void add_update(RowSource source, const Projection& layer, const RmsNorm& norm, float scale) {
    if (!norm.weight.data && scale == 1)
      return add_projections(schedule_, pass_.rows(), std::move(source), {&layer, 1}, hidden_,
                             true);
    float* const updates = schedule_.borrow<float>(pass_.rows() * call_.channels);
    add_projections(schedule_, pass_.rows(), std::move(source), {&layer, 1}, updates);
    add_for_each_row([=, &norm, count = call_.channels](int64_t row, float* hidden) {
      float* const update = updates + row * count;
      if (norm.weight.data) layer_kernels().rms_norm(norm, update, count, update);
      layer_kernels().add_scaled({update}, scale, count, hidden);
    });
    schedule_.release(updates);
  }

  Schedule& schedule_;
  const DecoderCall& call_;
  const Pass pass_;
  const PaddedMask& mask_;
  float* const hidden_;
};

// The size of each of the fewest pieces that are at most `most` long, if they are about equal.
int64_t even_piece(int64_t count, int64_t most) { return ceil_div(count, ceil_div(count, most)); }

}  // namespace

void run_decoder(std::span<const DecoderBlock> blocks, const RmsNorm& last,
                 const DecoderCall& call) {
  const PaddedMask mask(call);
  const int64_t tokens = even_piece(call.tokens, kMostRowsInPass);
  const int64_t sequences =
      tokens < call.tokens ? 1 : even_piece(call.sequences, kMostRowsInPass / tokens);
  for (int64_t sequence = 0; sequence < call.sequences; sequence += sequences) {
    for (int64_t token = 0; token < call.tokens; token += tokens) {
      const Pass pass{sequence, lesser(sequences, call.sequences - sequence), token,
                      lesser(tokens, call.tokens - token)};
      Schedule schedule;
      PassStages stages(schedule, call, pass, mask);
      for (size_t i = 0; i < blocks.size(); ++i) {
        stages.add_attention(blocks[i], call.caches[i]);
        stages.add_mlp(blocks[i]);
      }
      stages.add_last_norm(last);
      schedule.run();
    }
  }
}

void copy_cache(const BlockCache& cache, int64_t heads, int64_t tokens, const Entries& first,
                bool reads) {
  Schedule schedule;
  schedule.add(heads, 4 * heads * tokens * first.stride,
               cache_scratch_floats(cache.first.layout) * sizeof(float),
               [&](int64_t head, int64_t end, Worker& worker) {
                 float* const scratch = reinterpret_cast<float*>(worker.scratch);
                 for (; head < end; ++head) {
                   const int64_t at = head * tokens * first.stride;
                   const Entries entries{first.keys + at, first.values + at, first.stride,
                                         first.past};
                   const Pages pages = cache.of_head(head);
                   reads ? layer_kernels().read_cache(pages, entries, tokens, scratch)
                         : layer_kernels().write_cache(pages, entries, {}, 0, tokens, scratch);
                 }
               });
  schedule.run();
}

}  // namespace torchq::cpu
