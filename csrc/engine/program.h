// A list of layers that run together, with no tensor or Python between them. `torchq.fuse` builds
// programs. One can be run by several threads at once, and on inputs of any size.
#pragma once

#include "engine/product.h"

namespace torchq::cpu {

enum class StepKind : uint8_t {
  Round,
  RoundBlocks,
  Product,
  Depthwise,
  MaxPool,
  LayerNorm,
  Attention
};

// Values are numbered: first the program's inputs, and then each step's result. A step uses the
// fields that suit its kind, and their arrays must outlive the program.
struct Step {
  StepKind kind;
  std::vector<int> inputs;  // attention has a query, a key, a value and perhaps a mask
  std::optional<int> residual;
  std::optional<Affine> calibrated;   // makes the result codes
  int64_t channels = 0, outputs = 0;  // those of the input and the result, if the step fixes them
  Window window;
  Finishing finishing;  // a norm's weight and bias are here too
  std::optional<PackedMatrix> packed;
  std::optional<WeightMatrix> stored;
  const float* filters = nullptr;
  int64_t groups = 1, block = 0, heads = 0;
  float epsilon = 0, scale = 1;
  bool is_causal = false;
};

// A value, with the sizes that it has as a tensor whose channels are last.
struct Operand {
  Value value;
  std::vector<int64_t> sizes;
  bool is_image = false;
};

// Gives the floats of the program's output that has this position, and these sizes.
using MakeOutput = std::function<float*(size_t position, const Operand&)>;

class TORCHQ_EXPORT Program {
 public:
  Program(int inputs, std::vector<Step> steps, std::vector<int> outputs);

  // Throws if the inputs' sizes don't suit a step.
  void run(const std::vector<Operand>& inputs, const MakeOutput& make_output) const;

 private:
  int64_t samples_at_a_time(const std::vector<Operand>& inputs, int64_t batch) const;
  void add_steps(Schedule&, std::vector<Operand> values, const MakeOutput& make_output) const;

  const std::vector<Step> steps_;
  const std::vector<int> outputs_;
  std::vector<size_t> last_uses_;  // for each value, the last step that reads it
  std::vector<bool> needs_range_;  // for each value
  std::vector<bool> is_mask_;      // for each input
};

}  // namespace torchq::cpu
