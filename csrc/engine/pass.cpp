#include "engine/pass.h"

#include "engine/require.h"

namespace torchq::cpu {

Pass::Pass(const Program& program, const Run& run, Schedule& schedule, std::span<float*> outputs,
           const Passes& passes, const std::optional<Padding>& padding, int64_t index)
    : program_(program),
      run_(run),
      schedule_(schedule),
      outputs_(outputs),
      padding_(padding ? &*padding : nullptr),
      streams_(passes.streams),
      units_(passes.units),
      begin_(passes.units * index / passes.count),
      end_(passes.units * (index + 1) / passes.count) {
  const Shape sequences = padding ? padding->shape() : Shape{};
  if (padding)
    chosen_rows_ =
        padding->rows_of(share(sequences.samples, begin_), share(sequences.samples, end_));
  take_inputs(sequences);
}

Pass::Pass(const Program& program, Schedule& schedule, std::span<float*> outputs,
           std::span<const TokenRange> ranges)
    : program_(program),
      run_(*ranges[0].run),
      schedule_(schedule),
      outputs_(outputs),
      ranges_(ranges) {
  for (const auto& [run, sequences, first, count] : ranges) {
    for (int64_t sequence = 0; sequence < sequences.samples; ++sequence) {
      for (int64_t token = first; token < first + count; ++token)
        chosen_rows_.push_back(sequence * sequences.pixels() + token);
    }
    runs_of_rows_.resize(chosen_rows_.size(), run);
  }
  take_inputs(ranges[0].sequences);
}

void Pass::run() {
  // About a tenth of a second.
  constexpr int64_t kWorkBetweenPolls = int64_t{1} << 32;
  for (index_ = 0; index_ < program_.steps_.size(); ++index_) {
    step_ = &program_.steps_[index_];
    whole_ = shape_of(step_->extent, run_.numbers);
    shape_ = part_of(whole_);
    if (!std::holds_alternative<steps::Rows>(step_->kind) && !step_->source.chain) join_parts();
    std::visit([this](const auto& kind) { add(kind); }, step_->kind);
    for (const void* spent : std::exchange(spent_, {})) schedule_.release(spent);
    step_->for_each_input([&](int number) {
      if (program_.last_uses_[number] == index_) values_[number].value.release(schedule_);
    });
    if (schedule_.work() > kWorkBetweenPolls) schedule_.run(), run_.poll();
  }
  join_parts();
  if (padding_) scatter_outputs();
  schedule_.run();
}

Shape Pass::part_of(const Shape& whole) const {
  if (!chosen_rows_.empty()) return {std::ssize(chosen_rows_)};
  if (streams_) return {end_ - begin_};
  return {share(whole.samples, end_ - begin_), whole.height, whole.width};
}

// This pass's part of a value, which the step takes to have this shape.
Value Pass::part(int number, const Shape& whole) const {
  const Held& held = values_[number];
  require(held.all_rows == whole.rows(), "a fused layer expected ", whole.rows(), " rows, but got ",
          held.all_rows);
  Value value = held.value;
  Shape shape = part_of(whole);
  shape.channels = value.channels;
  if (shape != value) {
    const bool is_flat = value.form == Form::Floats || value.form == Form::Blocks;
    require(is_flat || shape.pixels() == value.pixels(), "a layer splits its input's images");
    value.extremes = nullptr;
  }
  static_cast<Shape&>(value) = shape;
  value.data = value.row(share(whole.rows(), begin_) - held.first).data;
  return value;
}

Value Pass::floats(int number, const Shape& whole) const {
  const Value value = part(number, whole);
  require(value.form == Form::Floats, "a step can read only floats");
  return value;
}

Heads Pass::heads(size_t input, int64_t count, int64_t width, const Shape& whole) const {
  const Slice& slice = step_->inputs.at(input);
  const Value value = floats(slice.value, whole);
  require(slice.offset >= 0 && slice.head_stride >= 0 &&
              slice.offset + (count - 1) * slice.head_stride + width <= value.channels,
          "a step reaches beyond its input");
  return {value.floats() + slice.offset, value.channels, slice.head_stride};
}

Shape Pass::shape_for(int number, const Shape& whole) const {
  Shape shape = part_of(whole);
  shape.channels = program_.channels_[number];
  return shape;
}

Value& Pass::hold(int number, const Value& value, const Shape& whole) {
  return (values_[number] = {value, share(whole.rows(), begin_), whole.rows()}).value;
}

// Makes room for floats, in the caller's memory if they are an output of the program.
Value& Pass::make(int number, const Shape& whole) {
  const Shape shape = shape_for(number, whole);
  const std::vector<int>& outputs = program_.outputs_;
  const size_t position = std::ranges::find(outputs, number) - outputs.begin();
  if (position == outputs.size() || padding_)
    return hold(number, Value::of_floats(schedule_, shape), whole);
  float*& output = outputs_[position];
  if (!output) output = run_.make_output(position, whole.rows(), shape.channels);
  const int64_t first = share(whole.rows(), begin_) * shape.channels;
  return hold(number, {shape, Form::Floats, output + first}, whole);
}

float* Pass::output(int64_t channels, size_t position) {
  const Value& value = make(step_->outputs.at(position), whole_);
  require(value.channels == channels, "a step's result has other channels than its value");
  return value.floats();
}

void Pass::take_inputs(const Shape& sequences) {
  values_.resize(program_.channels_.size());
  for (int number = 0; number < std::ssize(run_.inputs); ++number) {
    const Value& input = run_.inputs[number];
    values_[number] = {input, 0, input.rows()};
    const auto is_by_token = [&](const TokenRange& range) {
      return range.run->inputs[number].rows() == range.sequences.rows();
    };
    if (chosen_rows_.empty() || input.rows() != sequences.rows() ||
        !std::ranges::all_of(ranges_, is_by_token)) {
      continue;
    }
    require(input.form == Form::Floats, "a sequence can't be planes");
    const Value& some = make(number, sequences);
    schedule_.add(some.rows(), some.elements(), 0, [=, this](int64_t row, int64_t end, Worker&) {
      for (; row < end; ++row) {
        std::copy_n(run_of(row).inputs[number].floats(chosen_rows_[row]), some.channels,
                    some.floats(row));
      }
    });
  }
}

void Pass::scatter_outputs() {
  const int64_t rows = padding_->shape().rows();
  for (size_t position = 0; position < outputs_.size(); ++position) {
    const Value& some = values_[program_.outputs_[position]].value;
    if (!outputs_[position]) outputs_[position] = run_.make_output(position, rows, some.channels);
    add_scattering(schedule_, chosen_rows_, share(rows, end_), some, outputs_[position]);
  }
}

void Pass::join_parts() {
  if (!unjoined_) return;
  const auto [number, parts, whole] = *std::exchange(unjoined_, {});
  const Value& value = make(number, whole);
  schedule_.add(value.rows(), value.elements(), 0,
                [join = parts.join, output = value.floats()](int64_t begin, int64_t end, Worker&) {
                  join(begin, end, output);
                });
  schedule_.release(parts.parts);
}

Binding Pass::binding_of(const ChainInput& input) {
  if (unjoined_ && unjoined_->number == input.value) return {.write = unjoined_->parts.join};
  if (!input.divisor_and_modulus) return {floats(input.value, whole_).floats()};
  const bool chooses = !chosen_rows_.empty();
  const Held held = chooses ? Held{run_.inputs[input.value], 0, run_.inputs[input.value].rows()}
                            : values_[input.value];
  const int64_t divisor = run_.numbers[input.divisor_and_modulus->first];
  require(held.value.form == Form::Floats && divisor > 0 &&
              held.all_rows == run_.numbers[input.divisor_and_modulus->second],
          "a fused op can't broadcast ", held.all_rows, " rows");
  if (!chooses)
    return {held.value.floats(), share(whole_.rows(), begin_), divisor, held.all_rows, held.first};
  return {.write = [input, this](int64_t row, int64_t end, float* output) {
    for (; row < end; ++row) {
      const Run& run = run_of(row);
      const Value& all = run.inputs[input.value];
      const int64_t repeats = run.numbers[input.divisor_and_modulus->first];
      std::copy_n(all.floats(chosen_rows_[row] / repeats % all.rows()), all.channels,
                  output + row * all.channels);
    }
  }};
}

RowSource Pass::source(int64_t columns) {
  const Source& given = step_->source;
  if (!given.chain) {
    const Value x = floats(step_->inputs.at(0).value, whole_);
    require(x.channels == columns, "a fused layer expected ", columns, " features");
    return rows_of(x.floats(), columns);
  }
  require(given.chain->result_width() == columns, "a chain's result doesn't fit its step");
  const auto joins = [&](const ChainInput& input) {
    return input.value == unjoined_->number && !input.divisor_and_modulus;
  };
  if (unjoined_ &&
      (program_.last_uses_[unjoined_->number] != index_ ||
       unjoined_->whole.rows() != whole_.rows() || std::ranges::none_of(given.inputs, joins))) {
    join_parts();
  }
  std::vector<Binding> bindings;
  bindings.reserve(given.inputs.size() + given.outputs.size());
  size_t inputs = 0, outputs = 0;
  for (const Register& each : given.chain->registers()) {
    if (each.kind == Register::Kind::Input) {
      bindings.push_back(binding_of(given.inputs[inputs++]));
    } else if (each.kind == Register::Kind::Output) {
      bindings.push_back({make(given.outputs[outputs++], whole_).floats()});
    }
  }
  if (unjoined_) spent_.push_back(std::exchange(unjoined_, {})->parts.parts);
  return given.chain->bind(std::move(bindings));
}

}  // namespace torchq::cpu
