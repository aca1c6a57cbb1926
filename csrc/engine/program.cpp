#include "engine/program.h"

#include <algorithm>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "engine/layers.h"

namespace torchq::cpu {
namespace {

std::ostream& operator<<(std::ostream& text, const std::vector<int64_t>& sizes) {
  text << '[';
  for (size_t d = 0; d < sizes.size(); ++d) text << (d == 0 ? "" : ", ") << sizes[d];
  return text << ']';
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) [[likely]]
    return;
  std::ostringstream text;
  (text << ... << message);
  throw std::runtime_error(text.str());
}

int64_t places_for(const Sweep& sweep, int64_t inputs) {
  require(inputs > 0 && inputs + 2 * sweep.padding >= sweep.reach(), "torchq: an input of size ",
          inputs, " with padding of ", sweep.padding, " is smaller than a window of ",
          sweep.reach());
  return (inputs + 2 * sweep.padding - sweep.reach()) / sweep.stride + 1;
}

// The step's result, with its shape but not yet any memory.
Operand shaped_result(const Step& step, const Operand& x) {
  require(step.channels == 0 || x.value.channels == step.channels,
          "torchq: a fused layer expected ", step.channels, " channels or features, but got ",
          x.value.channels);
  Operand result{{static_cast<const Shape&>(x.value)}, x.sizes, x.is_image};
  if (step.outputs != 0) result.sizes.back() = result.value.channels = step.outputs;
  if (x.is_image) {
    result.sizes.end()[-2] = result.value.width = places_for(step.window.across, x.value.width);
    result.value.height = places_for(step.window.down, x.value.height);
    if (x.sizes.size() == 4) result.sizes[1] = result.value.height;
  }
  return result;
}

Attention attention_of(const Step& step, const std::vector<Operand>& values, float* output) {
  const Operand &query = values[step.inputs[0]], &key = values[step.inputs[1]],
                &value = values[step.inputs[2]];
  require(query.sizes.size() == 3 && key.sizes.size() == 3 && key.sizes == value.sizes &&
              query.sizes[0] == key.sizes[0] && query.sizes[2] == key.sizes[2] &&
              query.sizes[2] % step.heads == 0,
          "torchq: attention can't take a query of shape ", query.sizes, ", keys of shape ",
          key.sizes, " and values of shape ", value.sizes);
  Attention attention{query.value.floats(),
                      key.value.floats(),
                      value.value.floats(),
                      output,
                      query.sizes[0],
                      query.sizes[1],
                      key.sizes[1],
                      step.heads,
                      query.sizes[2] / step.heads,
                      step.scale,
                      step.is_causal,
                      nullptr,
                      {}};
  if (step.inputs.size() == 3) return attention;
  const Operand& mask = values[step.inputs[3]];
  const int64_t wanted[] = {attention.sequences, attention.heads, attention.queries};
  int64_t stride = attention.keys;
  for (int d = 2; d >= 0; --d) {
    require(mask.sizes.size() == 4 && mask.sizes[3] == attention.keys &&
                (mask.sizes[d] == 1 || mask.sizes[d] == wanted[d]),
            "torchq: an attention mask of shape ", mask.sizes, " doesn't fit ", attention.queries,
            " queries and ", attention.keys, " keys");
    attention.mask_strides[d] = mask.sizes[d] == 1 ? 0 : stride;
    stride *= mask.sizes[d];
  }
  attention.mask = mask.value.floats();
  return attention;
}

// Keeps some entries of the first dimension.
void narrow(Operand& input, int64_t first, int64_t count) {
  const int64_t samples_in_entry = input.value.samples / input.sizes[0];
  input.value.data = input.value.floats(first * samples_in_entry * input.value.pixels());
  input.value.samples = count * samples_in_entry;
  input.sizes[0] = count;
}

Value blocks_for(Schedule& schedule, const Step& step, const Shape& shape) {
  return Value::of_blocks(schedule, shape, step.block);
}

}  // namespace

Program::Program(int inputs, std::vector<Step> steps, std::vector<int> outputs)
    : steps_(std::move(steps)),
      outputs_(std::move(outputs)),
      last_uses_(inputs + steps_.size()),
      needs_range_(last_uses_.size()),
      is_mask_(inputs) {
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    last_uses_[inputs + index] = index;
    if (step.kind == StepKind::Round && !step.calibrated) needs_range_.at(step.inputs[0]) = true;
    if (step.inputs.size() == 4) is_mask_.at(step.inputs[3]) = true;
    for (const int input : step.inputs) last_uses_.at(input) = index;
    if (step.residual) last_uses_.at(*step.residual) = index;
  }
}

void Program::run(const std::vector<Operand>& inputs, const MakeOutput& make_output) const {
  const int64_t batch = inputs[steps_.front().inputs[0]].sizes[0];
  const int64_t share = samples_at_a_time(inputs, batch);
  std::vector<float*> outputs(outputs_.size());
  Schedule schedule;
  int64_t first = 0;
  do {
    std::vector<Operand> parts = inputs;
    for (Operand& part : parts) {
      if (share < batch && part.sizes[0] == batch)
        narrow(part, first, lesser(share, batch - first));
    }
    add_steps(schedule, std::move(parts), [&](size_t position, Operand whole) {
      if (share < batch) whole.sizes[0] = batch;
      if (first == 0) outputs[position] = make_output(position, whole);
      return outputs[position] + first * std::accumulate(whole.sizes.begin() + 1, whole.sizes.end(),
                                                         int64_t{1}, std::multiplies{});
    });
  } while ((first += share) < batch);
  schedule.run();
}

// No step mixes the entries of a first dimension. Taking a few at a time through all the steps
// keeps their values in cache, and the workspace the same size for any batch.
int64_t Program::samples_at_a_time(const std::vector<Operand>& inputs, int64_t batch) const {
  // Less than this would spend too much of its time on reading the weights.
  constexpr int64_t kLeastElements = 400'000, kLeastRows = 512;
  int64_t parts = 1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Operand& input = inputs[i];
    if (is_mask_[i] && (input.sizes[0] == 1 || input.sizes[0] == batch)) continue;
    if (input.sizes.size() < 2 || input.sizes[0] != batch) return batch;
    parts = greater(
        parts, lesser(input.value.elements() / kLeastElements, input.value.rows() / kLeastRows));
  }
  return ceil_div(batch, parts);
}

void Program::add_steps(Schedule& schedule, std::vector<Operand> values,
                        const MakeOutput& make_output) const {
  values.reserve(last_uses_.size());
  // The blocks that a norm has already written for the step after it.
  std::optional<Value> joined;
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    const int number = values.size();
    const Value x = values[step.inputs[0]].value;
    Operand result = shaped_result(step, values[step.inputs[0]]);
    Value& output = result.value;
    Finishing finishing = step.finishing;
    if (step.residual) {
      const Operand& residual = values[*step.residual];
      require(residual.sizes == result.sizes, "torchq: can't add a residual of shape ",
              residual.sizes, " to a result of shape ", result.sizes,
              ", both with their channels last");
      finishing.residual = residual.value;
    }

    const size_t position = std::find(outputs_.begin(), outputs_.end(), number) - outputs_.begin();
    if (position < outputs_.size()) {
      output.data = make_output(position, result);
    } else if (step.kind == StepKind::Round) {
      output = add_rounding(schedule, x, step.calibrated);
    } else if (step.kind == StepKind::RoundBlocks) {
      output = joined ? *joined : blocks_for(schedule, step, x);
    } else {
      output = step.calibrated ? Value::of_codes(schedule, output, step.calibrated)
                               : Value::of_floats(schedule, output);
    }

    // A layer that works a sample at a time can find its result's range as it writes it.
    const bool goes_by_sample =
        step.kind == StepKind::Depthwise ||
        (step.kind == StepKind::Product && x.form == Form::Codes && !x.calibrated);
    if (needs_range_[number] && goes_by_sample) {
      output.extremes = schedule.allocate<Extremes>(output.samples);
      std::fill_n(output.extremes, output.samples, Extremes{});
    }

    switch (step.kind) {
      case StepKind::Round:
        break;
      case StepKind::RoundBlocks:
        if (!std::exchange(joined, {})) add_block_rounding(schedule, x, output);
        break;
      case StepKind::Product:
        step.packed
            ? add_product(schedule, x, step.window, *step.packed, finishing, output)
            : add_product(schedule, x, step.window, *step.stored, step.groups, finishing, output);
        break;
      case StepKind::Depthwise:
        add_depthwise(schedule, x, step.window, step.filters, finishing, output);
        break;
      case StepKind::MaxPool:
        output.affines = x.affines;
        add_max_pool(schedule, x, step.window, output);
        break;
      case StepKind::LayerNorm:
        if (const Step* next = &step + 1; index + 1 < steps_.size() &&
                                          next->kind == StepKind::RoundBlocks &&
                                          next->inputs[0] == number) {
          joined = blocks_for(schedule, *next, x);
        }
        add_layer_norm(
            schedule,
            {x.floats(), finishing.gain, finishing.bias, output.floats(), x.channels, step.epsilon},
            x.rows(), joined);
        break;
      case StepKind::Attention:
        add_attention(schedule, attention_of(step, values, output.floats()));
        break;
    }

    values.push_back(std::move(result));
    for (const int input : step.inputs) {
      if (last_uses_[input] == index) values[input].value.release(schedule);
    }
    if (step.residual && last_uses_[*step.residual] == index)
      values[*step.residual].value.release(schedule);
  }
}

}  // namespace torchq::cpu
