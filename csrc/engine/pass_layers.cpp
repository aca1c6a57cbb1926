// Adds the steps that work on rows or on images.
#include "engine/layers.h"
#include "engine/pass.h"
#include "engine/require.h"

namespace torchq::cpu {
namespace {

void check_window(const Sweep& sweep, int64_t inputs, int64_t outputs, bool may_pad_more) {
  const int64_t room = inputs + 2 * sweep.padding - sweep.reach();
  require(may_pad_more || (room >= 0 && outputs <= room / sweep.stride + 1), "an input of size ",
          inputs, " with padding of ", sweep.padding, " is smaller than a window of ",
          sweep.reach());
}

}  // namespace

void Pass::add(const steps::Rows&) { add_rows(schedule_, shape_.rows(), source(0)); }

void Pass::add(const steps::LookUp& step) {
  const int input = step_->inputs.at(0).value;
  require(run_.inputs.at(input).elements() == whole_.rows(),
          "a table takes one index for each row");
  std::vector<int64_t> rows(shape_.rows());
  for (int64_t r = 0; r < shape_.rows(); ++r) {
    const int64_t place = chosen_rows_.empty() ? share(whole_.rows(), begin_) + r : chosen_rows_[r];
    float index = run_of(r).inputs[input].floats()[place];
    if (0 <= index && index < std::ssize(step.replacements)) index = step.replacements[index];
    require(0 <= index && index < step.rows, "index ", index, " is out of range for a table of ",
            step.rows, " rows");
    rows[r] = index;
  }
  const int64_t columns = program_.channels_[step_->outputs.at(0)];
  add_look_up(schedule_, step.table, std::move(rows), columns, step.dtype, output(columns));
}

void Pass::add(const steps::Round& step) {
  const Value x = part(step_->inputs.at(0).value, whole_);
  require(x.form == Form::Floats || x.form == Form::Planes, "only floats can be rounded");
  hold(step_->outputs.at(0), add_rounding(schedule_, x, step.calibrated), whole_);
}

void Pass::add(const steps::RoundBlocks& step) {
  const int number = step_->outputs.at(0);
  if (!step_->source.chain && values_[step_->inputs.at(0).value].value.form == Form::Blocks) {
    values_[number] = std::exchange(values_[step_->inputs[0].value], {});
    return add_row_sums(schedule_, values_[number].value);
  }
  const Value blocks = Value::of_blocks(schedule_, shape_for(number, whole_), step.block);
  add_block_rounding(schedule_, source(blocks.channels), hold(number, blocks, whole_));
}

void Pass::add(const steps::Linear& step) {
  RowSource rows = source(step.layers.at(0).weights.columns);
  std::vector<float*> outputs(step.layers.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = output(step.layers[i].weights.rows, i);
  add_projections(schedule_, shape_.rows(), std::move(rows), step.layers, outputs);
}

void Pass::add(const steps::FloatLinear& step) {
  const Value x = floats(step_->inputs.at(0).value, whole_);
  const int64_t outputs = program_.channels_[step_->outputs.at(0)];
  add_float_linear(schedule_, {x.floats(), step.weights, step.bias, output(outputs), x.rows(),
                               outputs, x.channels, outputs});
}

void Pass::add(const steps::Experts& step) {
  const int number = step_->inputs.at(1).value;
  const Value x = floats(step_->inputs[0].value, whole_), choices = floats(number, whole_);
  if (number != routed_) {
    // The choices decide which stages come next.
    schedule_.run();
    std::vector<int64_t> experts(choices.elements());
    std::transform(choices.floats(), choices.floats(choices.rows()), experts.begin(),
                   [&](float choice) {
                     require(0 <= choice && choice <= step.count, "there is no expert ", choice);
                     return static_cast<int64_t>(choice);
                   });
    routing_ = std::make_shared<const Routing>(experts, step.count), routed_ = number;
  }
  const int64_t columns = step.stack.weights.columns, count = choices.channels;
  require(x.channels == columns || x.channels == count * columns, "experts can't take ", x.channels,
          " features");
  add_experts(schedule_, routing_, x.floats(), x.channels == columns ? count : 1, step.stack,
              step.count, output(count * step.stack.weights.rows / step.count));
}

// A product can round for the next step, if that alone reads it and each panel is a block.
bool Pass::writes_blocks(const steps::Product& step) const {
  const int number = step_->outputs.at(0);
  if (!step.packed || step.groups != 1 || program_.last_uses_[number] != index_ + 1 ||
      index_ + 1 == program_.steps_.size()) {
    return false;
  }
  const Step& next = program_.steps_[index_ + 1];
  const auto* rounding = std::get_if<steps::RoundBlocks>(&next.kind);
  return rounding && !next.source.chain && step.packed->input == PackedFor::Blocks &&
         rounding->block == step.packed->kernels->panel_outputs &&
         program_.channels_[number] % rounding->block == 0;
}

// A `block` makes the result blocks of that size.
Pass::Windowed Pass::start(const steps::Windowed& step, bool is_depthwise, int64_t block) {
  const Shape whole = shape_of(step.input, run_.numbers);
  require(whole.samples == whole_.samples, "a layer changes the number of samples");
  check_window(step.window.down, whole.height, whole_.height, is_depthwise);
  check_window(step.window.across, whole.width, whole_.width, is_depthwise);
  const int number = step_->outputs.at(0);
  Windowed layer{part(step_->inputs.at(0).value, whole), {}, step.finishing};
  const Shape shape = shape_for(number, whole_);
  if (step_->inputs.size() > 1) {
    const Value& residual = layer.finishing.residual.emplace(part(step_->inputs[1].value, whole_));
    require(residual.channels == shape.channels && (residual.form == Form::Floats || residual.wide),
            "a residual doesn't fit its layer");
  }
  Value& output = block != 0 ? hold(number, Value::of_blocks(schedule_, shape, block), whole_)
                  : step.calibrated
                      ? hold(number, Value::of_codes(schedule_, shape, step.calibrated), whole_)
                      : make(number, whole_);
  if (step.keeps_floats) output.wide = schedule_.borrow<BFloat16>(output.elements());
  // A layer that works a sample at a time can find its result's range as it writes it.
  const bool goes_by_sample = is_depthwise || (layer.x.form == Form::Codes && !layer.x.calibrated);
  if (program_.needs_range_[number] && goes_by_sample) {
    output.extremes = schedule_.allocate<Extremes>(output.samples);
    std::fill_n(output.extremes, output.samples, Extremes{});
  }
  layer.output = output;
  return layer;
}

void Pass::add(const steps::Product& step) {
  const auto [x, output, finishing] =
      start(step, false, writes_blocks(step) ? step.packed->kernels->panel_outputs : 0);
  const int64_t columns = step.packed ? step.packed->columns() : step.stored->columns;
  const bool takes_blocks = step.packed && step.packed->input == PackedFor::Blocks;
  require(
      x.form == (takes_blocks ? Form::Blocks : Form::Codes) &&
          x.channels * step.window.taps() == columns * step.groups &&
          output.channels == (step.packed ? step.packed->outputs * step.groups : step.stored->rows),
      "a product doesn't fit its input");
  step.packed
      ? add_product(schedule_, x, step.window, *step.packed, finishing, output)
      : add_product(schedule_, x, step.window, *step.stored, step.groups, finishing, output);
}

void Pass::add(const steps::Depthwise& step) {
  const auto [x, output, finishing] = start(step, true);
  require(x.channels == output.channels && (x.form == Form::Floats || x.form == Form::Codes),
          "a depthwise layer doesn't fit its input");
  add_depthwise(schedule_, x, step.window, step.filters, finishing, output);
}

void Pass::add(const steps::MaxPool& step) {
  const auto [x, output, finishing] = start(step, false);
  require(x.channels == output.channels && x.form == output.form, "a pool doesn't fit its input");
  values_[step_->outputs[0]].value.affines = x.affines;
  add_max_pool(schedule_, x, step.window, output);
}

void Pass::add(const steps::Mean& step) {
  const Value x = floats(step_->inputs.at(0).value, {whole_.samples, run_.numbers[step.rows]});
  add_mean(schedule_, x, output(x.channels));
}

}  // namespace torchq::cpu
