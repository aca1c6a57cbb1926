#include "engine/program.h"

#include <deque>

#include "engine/layers.h"
#include "engine/padding.h"
#include "engine/passes.h"
#include "engine/require.h"
#include "engine/routing.h"
#include "engine/scans.h"

namespace torchq::cpu {
namespace {

// About a tenth of a second.
constexpr int64_t kWorkBetweenPolls = int64_t{1} << 32;

template <class Visit>
void for_each_input(const Step& step, Visit visit) {
  for (const Slice& input : step.inputs) visit(input.value);
  for (const ChainInput& input : step.source.inputs) visit(input.value);
}

void check_window(const Sweep& sweep, int64_t inputs, int64_t outputs, bool may_pad_more) {
  const int64_t room = inputs + 2 * sweep.padding - sweep.reach();
  require(may_pad_more || (room >= 0 && outputs <= room / sweep.stride + 1), "an input of size ",
          inputs, " with padding of ", sweep.padding, " is smaller than a window of ",
          sweep.reach());
}

}  // namespace

// Adds the stages of one pass to a schedule.
class Program::Pass {
 public:
  Pass(const Program& program, const Run& run, Schedule& schedule, std::vector<float*>& outputs,
       const Passes& passes, const std::optional<Padding>& padding, int64_t index)
      : program_(program),
        run_(run),
        schedule_(schedule),
        outputs_(outputs),
        passes_(passes),
        padding_(padding),
        begin_(passes.units * index / passes.count),
        end_(passes.units * (index + 1) / passes.count),
        values_(program.channels_.size()) {
    for (size_t i = 0; i < run.inputs.size(); ++i)
      values_[i] = {run.inputs[i], 0, run.inputs[i].rows()};
    if (padding) gather_inputs();
  }

  void run() {
    for (index_ = 0; index_ < program_.steps_.size(); ++index_) {
      step_ = &program_.steps_[index_];
      whole_ = shape_of(step_->extent, run_.numbers);
      shape_ = part_of(whole_);
      if (!std::holds_alternative<steps::Rows>(step_->kind) && !step_->source.chain) join_parts();
      std::visit([this](const auto& kind) { add(kind); }, step_->kind);
      for (const void* spent : std::exchange(spent_, {})) schedule_.release(spent);
      for_each_input(*step_, [&](int number) {
        if (program_.last_uses_[number] == index_) values_[number].value.release(schedule_);
      });
      if (schedule_.work() > kWorkBetweenPolls) schedule_.run(), run_.poll();
    }
    join_parts();
    if (padding_) scatter_outputs();
    schedule_.run();
  }

 private:
  // A value's memory starts at its row `first`, out of all those of the run.
  struct Held {
    Value value;
    int64_t first = 0, all_rows = -1;
  };

  // Attention's result, whose parts are best joined by the step that reads it.
  struct Unjoined {
    int number;
    AttentionParts parts;
    Shape whole;
  };

  int64_t share(int64_t count, int64_t units) const { return count / passes_.units * units; }

  Shape part_of(const Shape& whole) const {
    if (padding_) return {std::ssize(kept_rows_)};
    if (passes_.streams) return {end_ - begin_};
    return {share(whole.samples, end_ - begin_), whole.height, whole.width};
  }

  // This pass's part of a value, which the step takes to have this shape.
  Value part(int number, const Shape& whole) const {
    const Held& held = values_[number];
    require(held.all_rows == whole.rows(), "a fused layer expected ", whole.rows(),
            " rows, but got ", held.all_rows);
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

  Value floats(int number, const Shape& whole) const {
    const Value value = part(number, whole);
    require(value.form == Form::Floats, "a step can read only floats");
    return value;
  }

  Heads heads(size_t input, int64_t count, int64_t width, const Shape& whole) const {
    const Slice& slice = step_->inputs.at(input);
    const Value value = floats(slice.value, whole);
    require(slice.offset >= 0 && slice.head_stride >= 0 &&
                slice.offset + (count - 1) * slice.head_stride + width <= value.channels,
            "a step reaches beyond its input");
    return {value.floats() + slice.offset, value.channels, slice.head_stride};
  }

  Shape shape_for(int number, const Shape& whole) const {
    Shape shape = part_of(whole);
    shape.channels = program_.channels_[number];
    return shape;
  }

  Value& hold(int number, const Value& value, const Shape& whole) {
    return (values_[number] = {value, share(whole.rows(), begin_), whole.rows()}).value;
  }

  // Makes room for floats, in the caller's memory if they are an output of the program.
  Value& make(int number, const Shape& whole) {
    const Shape shape = shape_for(number, whole);
    const std::vector<int>& outputs = program_.outputs_;
    const size_t position = std::ranges::find(outputs, number) - outputs.begin();
    if (position == outputs.size() || padding_)
      return hold(number, Value::of_floats(schedule_, shape), whole);
    float*& output = outputs_[position];
    if (begin_ == 0) output = run_.make_output(position, whole.rows(), shape.channels);
    const int64_t first = share(whole.rows(), begin_) * shape.channels;
    return hold(number, {shape, Form::Floats, output + first}, whole);
  }

  float* output(int64_t channels, size_t position = 0) {
    const Value& value = make(step_->outputs.at(position), whole_);
    require(value.channels == channels, "a step's result has other channels than its value");
    return value.floats();
  }

  Shape padded_shape() const { return {std::ssize(padding_->lengths), padding_->tokens}; }

  void gather_inputs() {
    const Shape whole = padded_shape();
    kept_rows_ = padding_->rows_of(share(whole.samples, begin_), share(whole.samples, end_));
    for (int number = 0; number < std::ssize(run_.inputs); ++number) {
      const Value& input = run_.inputs[number];
      if (input.rows() != whole.rows()) continue;
      require(input.form == Form::Floats, "a sequence can't be planes");
      add_gathering(schedule_, kept_rows_, input.floats(), make(number, whole));
    }
  }

  void scatter_outputs() {
    const int64_t rows = padded_shape().rows();
    for (size_t position = 0; position < outputs_.size(); ++position) {
      const Value& some = values_[program_.outputs_[position]].value;
      if (begin_ == 0) outputs_[position] = run_.make_output(position, rows, some.channels);
      add_scattering(schedule_, kept_rows_, share(rows, end_), some, outputs_[position]);
    }
  }

  void join_parts() {
    if (!unjoined_) return;
    const auto [number, parts, whole] = *std::exchange(unjoined_, {});
    const Value& value = make(number, whole);
    schedule_.add(value.rows(), value.elements(), 0,
                  [join = parts.join, output = value.floats()](
                      int64_t begin, int64_t end, Worker&) { join(begin, end, output); });
    schedule_.release(parts.parts);
  }

  Binding binding_of(const ChainInput& input) {
    if (unjoined_ && unjoined_->number == input.value) return {.write = unjoined_->parts.join};
    if (!input.divisor_and_modulus) return {floats(input.value, whole_).floats()};
    const Held held = padding_ ? Held{run_.inputs[input.value], 0, run_.inputs[input.value].rows()}
                               : values_[input.value];
    const int64_t divisor = run_.numbers[input.divisor_and_modulus->first];
    require(held.value.form == Form::Floats && divisor > 0 &&
                held.all_rows == run_.numbers[input.divisor_and_modulus->second],
            "a fused op can't broadcast ", held.all_rows, " rows");
    if (!padding_)
      return {held.value.floats(), share(whole_.rows(), begin_), divisor, held.all_rows,
              held.first};
    return {.write = [=, this](int64_t row, int64_t end, float* output) {
      for (const Value& all = held.value; row < end; ++row) {
        std::copy_n(all.floats(kept_rows_[row] / divisor % held.all_rows), all.channels,
                    output + row * all.channels);
      }
    }};
  }

  RowSource source(int64_t columns) {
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

  // The pass's tokens, sequence by sequence. Positions count from the run's first token.
  std::span<Segment> segments() {
    const int64_t tokens = whole_.pixels(), first = share(whole_.rows(), begin_);
    std::vector<Segment>& found = segments_.emplace_back();
    for (int64_t row = 0; row < shape_.rows(); row += found.back().tokens) {
      const int64_t position = (first + row) % tokens;
      found.push_back(
          {(first + row) / tokens, row, lesser(tokens - position, shape_.rows() - row), position});
    }
    return found;
  }

  KvCache& cache_at(Slot slot) const {
    KvCache& cache = *run_.caches[slot];
    require(cache.sequences() == whole_.samples, "the cache holds ", cache.sequences(),
            " sequences, but the input has ", whole_.samples);
    return cache;
  }

  // The last of them may lie beyond the sequence's length, where this run writes.
  static void check_tokens(KvCache& cache, int64_t sequence, int64_t first, int64_t end) {
    require(cache.start(sequence) <= first && first <= end, "the cache lacks the token ", first);
    cache.reserve(sequence, greater<int64_t>(end - cache.length(sequence), 0));
  }

  Array state_at(Slot slot, int64_t elements_in_sequence, bool needs_float32) const {
    const State& state = run_.states[slot];
    require(state.elements == whole_.samples * elements_in_sequence &&
                (!needs_float32 || state.array.dtype == Dtype::F32),
            "a recurrent state doesn't fit an input of ", whole_.samples, " sequences");
    return state.array;
  }

  void add(const steps::Rows&) { add_rows(schedule_, shape_.rows(), source(0)); }

  void add(const steps::Round& step) {
    const Value x = part(step_->inputs.at(0).value, whole_);
    require(x.form == Form::Floats || x.form == Form::Planes, "only floats can be rounded");
    hold(step_->outputs.at(0), add_rounding(schedule_, x, step.calibrated), whole_);
  }

  void add(const steps::RoundBlocks& step) {
    const int number = step_->outputs.at(0);
    if (!step_->source.chain && values_[step_->inputs.at(0).value].value.form == Form::Blocks) {
      values_[number] = std::exchange(values_[step_->inputs[0].value], {});
      return add_row_sums(schedule_, values_[number].value);
    }
    const Value blocks = Value::of_blocks(schedule_, shape_for(number, whole_), step.block);
    add_block_rounding(schedule_, source(blocks.channels), hold(number, blocks, whole_));
  }

  void add(const steps::Linear& step) {
    RowSource rows = source(step.layers.at(0).weights.columns);
    std::vector<float*> outputs(step.layers.size());
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = output(step.layers[i].weights.rows, i);
    add_projections(schedule_, shape_.rows(), std::move(rows), step.layers, outputs);
  }

  void add(const steps::FloatLinear& step) {
    const Value x = floats(step_->inputs.at(0).value, whole_);
    const int64_t outputs = program_.channels_[step_->outputs.at(0)];
    add_float_linear(schedule_, {x.floats(), step.weights, step.bias, output(outputs), x.rows(),
                                 outputs, x.channels, outputs});
  }

  void add(const steps::Experts& step) {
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
    require(x.channels == columns || x.channels == count * columns, "experts can't take ",
            x.channels, " features");
    add_experts(schedule_, routing_, x.floats(), x.channels == columns ? count : 1, step.stack,
                step.count, output(count * step.stack.weights.rows / step.count));
  }

  struct Windowed {
    Value x, output;
    Finishing finishing;
  };

  // A product can round for the next step, if that alone reads it and each panel is a block.
  bool writes_blocks(const steps::Product& step) const {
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
  Windowed start(const steps::Windowed& step, bool is_depthwise, int64_t block = 0) {
    const Shape whole = shape_of(step.input, run_.numbers);
    require(whole.samples == whole_.samples, "a layer changes the number of samples");
    check_window(step.window.down, whole.height, whole_.height, is_depthwise);
    check_window(step.window.across, whole.width, whole_.width, is_depthwise);
    const int number = step_->outputs.at(0);
    Windowed layer{part(step_->inputs.at(0).value, whole), {}, step.finishing};
    const Shape shape = shape_for(number, whole_);
    if (step_->inputs.size() > 1) {
      const Value& residual =
          layer.finishing.residual.emplace(part(step_->inputs[1].value, whole_));
      require(
          residual.channels == shape.channels && (residual.form == Form::Floats || residual.wide),
          "a residual doesn't fit its layer");
    }
    Value& output = block != 0 ? hold(number, Value::of_blocks(schedule_, shape, block), whole_)
                    : step.calibrated
                        ? hold(number, Value::of_codes(schedule_, shape, step.calibrated), whole_)
                        : make(number, whole_);
    if (step.keeps_floats) output.wide = schedule_.borrow<BFloat16>(output.elements());
    // A layer that works a sample at a time can find its result's range as it writes it.
    const bool goes_by_sample =
        is_depthwise || (layer.x.form == Form::Codes && !layer.x.calibrated);
    if (program_.needs_range_[number] && goes_by_sample) {
      output.extremes = schedule_.allocate<Extremes>(output.samples);
      std::fill_n(output.extremes, output.samples, Extremes{});
    }
    layer.output = output;
    return layer;
  }

  void add(const steps::Product& step) {
    const auto [x, output, finishing] =
        start(step, false, writes_blocks(step) ? step.packed->kernels->panel_outputs : 0);
    const int64_t columns = step.packed ? step.packed->columns() : step.stored->columns;
    const bool takes_blocks = step.packed && step.packed->input == PackedFor::Blocks;
    require(x.form == (takes_blocks ? Form::Blocks : Form::Codes) &&
                x.channels * step.window.taps() == columns * step.groups &&
                output.channels ==
                    (step.packed ? step.packed->outputs * step.groups : step.stored->rows),
            "a product doesn't fit its input");
    step.packed
        ? add_product(schedule_, x, step.window, *step.packed, finishing, output)
        : add_product(schedule_, x, step.window, *step.stored, step.groups, finishing, output);
  }

  void add(const steps::Depthwise& step) {
    const auto [x, output, finishing] = start(step, true);
    require(x.channels == output.channels && (x.form == Form::Floats || x.form == Form::Codes),
            "a depthwise layer doesn't fit its input");
    add_depthwise(schedule_, x, step.window, step.filters, finishing, output);
  }

  void add(const steps::MaxPool& step) {
    const auto [x, output, finishing] = start(step, false);
    require(x.channels == output.channels && x.form == output.form, "a pool doesn't fit its input");
    values_[step_->outputs[0]].value.affines = x.affines;
    add_max_pool(schedule_, x, step.window, output);
  }

  void add(const steps::Mean& step) {
    const Value x = floats(step_->inputs.at(0).value, {whole_.samples, run_.numbers[step.rows]});
    add_mean(schedule_, x, output(x.channels));
  }

  void add(const steps::Attention& step) {
    const auto [key_heads, key_width, value_width] = step.keys;
    const int64_t first_key = run_.numbers[step.first_key], end_key = run_.numbers[step.end_key];
    Scoring scoring = step.scoring;
    if (step.mask) scoring.mask = &run_.masks[*step.mask];
    const Heads query = heads(0, scoring.heads, key_width, whole_);
    if (!step.cache) {
      const Shape keys{whole_.samples, end_key};
      const Attention attention{scoring,
                                query,
                                heads(1, key_heads, key_width, keys),
                                heads(2, key_heads, value_width, keys),
                                shape_.samples,
                                shape_.pixels(),
                                end_key,
                                key_heads,
                                key_width,
                                value_width,
                                share(whole_.samples, begin_)};
      float* const result = output(scoring.heads * value_width);
      return padding_ ? add_by_length(attention, result)
                      : add_attention(schedule_, attention, result);
    }
    KvCache& cache = cache_at(*step.cache);
    const CacheFormat& format = cache.format();
    require(format.heads == key_heads && format.key_width == key_width &&
                format.value_width == value_width,
            "the cache was made for another model");
    std::vector<CachedQueries> queries;
    for (Segment segment : segments()) {
      const int64_t first_query = segment.position;
      if (first_query == 0) check_tokens(cache, segment.sequence, first_key, end_key);
      segment.position += cache.length(segment.sequence);
      // Later passes have yet to write their keys.
      const int64_t unwritten = whole_.pixels() - first_query - segment.tokens;
      queries.push_back({segment, first_query, first_key,
                         end_key - (is_being_written(*step.cache) ? unwritten : 0)});
    }
    CachedAttention attention{scoring, &cache, queries, query};
    if (step_->inputs.size() > 1) {
      for (const CachedQueries& each : queries) {
        require(cache.length(each.segment.sequence) + whole_.pixels() == end_key,
                "new keys don't follow those in the cache");
      }
      attention.new_keys = heads(1, key_heads, key_width, whole_);
      attention.new_values = heads(2, key_heads, value_width, whole_);
    }
    const int number = step_->outputs.at(0);
    require(program_.channels_[number] == scoring.heads * value_width,
            "attention has other channels");
    unjoined_ = {number, add_attention(schedule_, attention), whole_};
  }

  // Adjacent sequences of one length share a stage.
  void add_by_length(Attention part, float* result) {
    const std::vector<int64_t>& lengths = padding_->lengths;
    for (const int64_t end = share(whole_.samples, end_); part.first_sequence < end;) {
      part.queries = part.keys = lengths[part.first_sequence];
      for (part.sequences = 1; part.first_sequence + part.sequences < end &&
                               lengths[part.first_sequence + part.sequences] == part.keys;) {
        ++part.sequences;
      }
      add_attention(schedule_, part, result);
      const int64_t rows = part.sequences * part.keys;
      for (Heads* each : {&part.query, &part.key, &part.value}) each->data = each->at(rows, 0);
      result += rows * part.scoring.heads * part.value_width;
      part.first_sequence += part.sequences;
    }
  }

  // Whether this step or an earlier one adds its own tokens to the cache.
  bool is_being_written(Slot cache) {
    if (step_->inputs.size() > 1) written_.push_back(cache);
    return passes_.streams && std::ranges::count(written_, cache) != 0;
  }

  void add(const steps::WriteCache& step) {
    KvCache& cache = cache_at(step.cache);
    const CacheFormat& format = cache.format();
    const std::span<Segment> all = segments();
    for (Segment& segment : all) {
      cache.reserve(segment.sequence, segment.tokens);
      segment.position = cache.length(segment.sequence);
    }
    add_cache_write(schedule_, cache, all, heads(0, format.heads, format.key_width, whole_),
                    heads(1, format.heads, format.value_width, whole_));
  }

  void add(const steps::ReadCache& step) {
    KvCache& cache = cache_at(step.cache);
    const auto [count, key_width, value_width, key_bytes, value_bytes] = cache.format();
    const std::span<Segment> all = segments();
    for (Segment& segment : all) {
      segment.position = run_.numbers[step.first_key];
      check_tokens(cache, segment.sequence, segment.position, segment.position + segment.tokens);
    }
    add_cache_read(schedule_, cache, all, {output(count * key_width), count * key_width, key_width},
                   {output(count * value_width, 1), count * value_width, value_width});
  }

  void add(const steps::ShortConvolution& step) {
    const int64_t channels = program_.channels_[step_->outputs.at(0)];
    require(step.taps - 1 <= step.kept && step.kept <= kMostTaps, "a convolution is too long");
    const Array state = step.state ? state_at(*step.state, channels * step.kept, false) : Array{};
    add_scan(schedule_, segments(),
             ShortConvolution{heads(0, 1, channels, whole_), step.filters, state, channels,
                              step.taps, step.kept},
             output(channels));
  }

  void add(const steps::DeltaRule& step) {
    const auto [key_heads, key_width, width] = step.keys;
    const int64_t count = program_.channels_[step_->outputs.at(0)] / width;
    const Array state = state_at(step.state, count * key_width * width, true);
    require(count % key_heads == 0, "heads can't share the keys");
    add_scan(schedule_, segments(),
             DeltaRule{heads(0, key_heads, key_width, whole_),
                       heads(1, key_heads, key_width, whole_), heads(2, count, width, whole_),
                       heads(3, count, step.has_one_decay ? 1 : key_width, whole_),
                       heads(4, count, 1, whole_), static_cast<float*>(state.data), count,
                       key_heads, key_width, width, step.has_one_decay},
             output(count * width));
  }

  void add(const steps::StateSpace& step) {
    const int64_t width = program_.channels_[step_->outputs.at(0)] / step.heads;
    const Array state = state_at(step.state, step.heads * width * step.size, true);
    require(step.heads % step.groups == 0, "heads can't share the groups");
    add_scan(schedule_, segments(),
             StateSpace{heads(0, step.heads, width, whole_), heads(1, step.heads, 1, whole_),
                        heads(2, step.groups, step.size, whole_),
                        heads(3, step.groups, step.size, whole_), step.rates,
                        static_cast<float*>(state.data), step.heads, step.groups, width, step.size,
                        step.has_one_rate},
             output(step.heads * width));
  }

  const Program& program_;
  const Run& run_;
  Schedule& schedule_;
  std::vector<float*>& outputs_;
  const Passes& passes_;
  const std::optional<Padding>& padding_;
  const int64_t begin_, end_;  // in units
  std::vector<Held> values_;
  std::vector<int64_t> kept_rows_;  // if padding is left out
  std::optional<Unjoined> unjoined_;
  std::deque<std::vector<Segment>> segments_;
  std::vector<Slot> written_;
  std::shared_ptr<const Routing> routing_;
  int routed_ = -1;

  // The step that is being added.
  size_t index_ = 0;
  const Step* step_ = nullptr;
  Shape whole_, shape_;
  std::vector<const void*> spent_;
};

Program::Program(std::vector<int64_t> channels, std::vector<Step> all, std::vector<int> outputs,
                 std::optional<std::vector<int>> gates)
    : channels_(std::move(channels)),
      steps_(std::move(all)),
      outputs_(std::move(outputs)),
      gates_(std::move(gates)),
      last_uses_(channels_.size()),
      needs_range_(channels_.size()) {
  require(!steps_.empty(), "a program has no steps");
  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    for_each_input(step, [&](int number) { last_uses_.at(number) = index; });
    if (const auto* round = std::get_if<steps::Round>(&step.kind); round && !round->calibrated)
      needs_range_[step.inputs.at(0).value] = true;
    if (!step.source.chain) continue;
    size_t inputs = 0, written = 0;
    for (const Register& each : step.source.chain->registers()) {
      const int number = each.kind == Register::Kind::Input ? step.source.inputs.at(inputs++).value
                         : each.kind == Register::Kind::Output ? step.source.outputs.at(written++)
                                                               : -1;
      require(number < 0 || channels_.at(number) == each.width, "a register doesn't fit its value");
    }
  }
  for (const int output : outputs_) last_uses_.at(output) = steps_.size();
}

void Program::run(const Run& run) const {
  const Passes passes(steps_, run);
  const auto padding = gates_ ? Padding::find(steps_, *gates_, run) : std::nullopt;
  std::vector<float*> outputs(outputs_.size());
  Schedule schedule;
  for (int64_t index = 0; index < passes.count; ++index) {
    if (index != 0) run.poll();
    Pass(*this, run, schedule, outputs, passes, padding, index).run();
    schedule.release_all();
  }
}

}  // namespace torchq::cpu
