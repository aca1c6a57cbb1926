// A list of steps that run together, with no tensor or Python between them. One program can be run
// by several threads at once, and on inputs of any size.
//
// Each value is rows of floats or codes. A program fixes each one's channels. Its other sizes come
// with each run, as a list of numbers in which the steps look theirs up.
#pragma once

#include <memory>
#include <variant>

#include "engine/layers.h"
#include "engine/product.h"
#include "engine/projections.h"

namespace torchq::cpu {

// A position in the run's numbers, masks, caches or states.
using Slot = int;

struct Extent {
  Slot samples, height, width;  // a sequence is a sample that is one token wide
};

// Some heads of each row of a value.
struct Slice {
  int value;
  int64_t offset, head_stride;
};

// A value that a chain reads, with the numbers by which it is broadcast, if it is.
struct ChainInput {
  int value;
  std::optional<std::pair<Slot, Slot>> divisor_and_modulus;
};

// The rows that a step works on: the result of a chain of ops, or else the step's first input.
struct Source {
  std::shared_ptr<const RowChain> chain;
  std::vector<ChainInput> inputs;
  std::vector<int> outputs;  // the other values that the chain writes
};

// The steps. Their arrays must outlive the program.
namespace steps {

struct Rows {};
// Its input, which is one of the program's, has the indices. The rows are rounded to `dtype`.
struct LookUp {
  Table table;
  int64_t rows;
  std::span<const float> replacements;  // the row for each index, unless it is empty
  Dtype dtype;
};
struct Round {
  std::optional<Affine> calibrated;
};
struct RoundBlocks {
  int64_t block;
};
// Has an output for each layer.
struct Linear {
  std::vector<Projection> layers;
};
struct FloatLinear {
  Array weights, bias;
};
// Its second input has each row's choices of experts. The first has a part for each, or just one.
struct Experts {
  Projection stack;
  int64_t count;
};
// The second input of a product or a depthwise layer is a residual.
struct Windowed {
  Extent input;
  Window window;
  Finishing finishing;
  std::optional<Affine> calibrated;  // makes the result codes
  bool keeps_floats;                 // gives those codes a `wide` form too
};
struct Product : Windowed {
  std::optional<PackedMatrix> packed;
  std::optional<WeightMatrix> stored;
  int64_t groups;
};
struct Depthwise : Windowed {
  const float* filters;
};
struct MaxPool : Windowed {};
// The mean of each sample's rows.
struct Mean {
  Slot rows;
};
struct Keys {
  int64_t heads, key_width, value_width;
};
// Its slices are the queries, and any keys and values. With a cache, those are added to it first.
struct Attention {
  Scoring scoring;
  Keys keys;
  std::optional<Slot> mask, cache;
  Slot first_key, end_key;
};
// Its slices are keys and values.
struct WriteCache {
  Slot cache;
};
// Has the keys and the values as outputs.
struct ReadCache {
  Slot cache, first_key;
};
// The rest take their slices in the order of engine/scans.h.
struct ShortConvolution {
  const float* filters;
  int64_t taps, kept;
  std::optional<Slot> state;
};
struct DeltaRule {
  Keys keys;
  bool has_one_decay;
  Slot state;
};
struct StateSpace {
  const float* rates;
  int64_t heads, groups, size;
  bool has_one_rate;
  Slot state;
};

}  // namespace steps

struct Step {
  std::variant<steps::Rows, steps::LookUp, steps::Round, steps::RoundBlocks, steps::Linear,
               steps::FloatLinear, steps::Experts, steps::Product, steps::Depthwise, steps::MaxPool,
               steps::Mean, steps::Attention, steps::WriteCache, steps::ReadCache,
               steps::ShortConvolution, steps::DeltaRule, steps::StateSpace>
      kind;
  Extent extent;  // of its outputs, and of what its source writes
  std::vector<Slice> inputs;
  std::vector<int> outputs;
  Source source;

  template <class Visit>
  void for_each_input(Visit visit) const {
    for (const Slice& input : inputs) visit(input.value);
    for (const ChainInput& input : source.inputs) visit(input.value);
  }
};

struct State {
  Array array;
  int64_t elements;
};

// What one run is given.
struct Run {
  std::vector<Value> inputs;  // the first values, as floats or planes
  std::span<const int64_t> numbers;
  std::span<const Mask> masks;
  std::span<KvCache* const> caches;  // each has room for what is written, and keeps its lengths
  std::span<const State> states;
  // Gives the memory for the output with this position, and these rows and channels.
  std::function<float*(size_t, int64_t, int64_t)> make_output;
  // Is called several times a second, and may throw to end the run.
  std::function<void()> poll;
};

class TORCHQ_EXPORT Program {
 public:
  // With `gates`, the outputs are needed for some tokens alone, as engine/padding.h says.
  Program(std::vector<int64_t> channels, std::vector<Step> steps, std::vector<int> outputs,
          std::optional<std::vector<int>> gates);

  // Throws if the run doesn't suit a step.
  void run(const Run&) const;

  int64_t channels_of(int value) const { return channels_.at(value); }
  std::span<const Step> steps() const { return steps_; }
  std::span<const int> outputs() const { return outputs_; }

 private:
  friend class Pass;

  const std::vector<int64_t> channels_;
  const std::vector<Step> steps_;
  const std::vector<int> outputs_;
  const std::optional<std::vector<int>> gates_;
  std::vector<size_t> last_uses_;  // for each value, the last step that reads it
  std::vector<bool> needs_range_;  // for each value
};

}  // namespace torchq::cpu
