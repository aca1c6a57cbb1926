// Reads the records of torchq/_runtime/steps.py, which say what each field holds.
#pragma once

#include "engine/program.h"
#include "torch/bindings/weights.h"
#include "torch/ops/geometry.h"

namespace torchq::python {

class StepReader {
 public:
  StepReader(py::handle step, const std::vector<int64_t>& channels)
      : step_(step), kind_(step.attr("kind")), channels_(channels) {}

  cpu::Step read() {
    cpu::Step step{{}, extent_from(step_.attr("extent")), {}, {}, {}};
    for (const auto& [value, offset, head_stride] :
         step_.attr("inputs").cast<std::vector<std::tuple<int, int64_t, int64_t>>>()) {
      step.inputs.push_back({value, offset, head_stride});
    }
    step.outputs = step_.attr("outputs").cast<std::vector<int>>();
    if (const py::object chain = step_.attr("chain"); !chain.is_none())
      step.source = source_from(chain);
    if (!step.inputs.empty()) inputs_ = channels_.at(step.inputs[0].value);
    if (!step.outputs.empty()) outputs_ = channels_.at(step.outputs[0]);
    step.kind = kind();
    return step;
  }

 private:
  template <class T>
  T get(const char* name) const {
    return kind_.attr(name).cast<T>();
  }
  int64_t count(const char* name) const {
    const int64_t found = get<int64_t>(name);
    TORCH_CHECK(found > 0, "torchq: a step's ", name, " must be positive");
    return found;
  }

  static Array array_from(py::handle given, int64_t least) {
    if (given.is_none()) return {};
    const Tensor tensor = given.cast<Tensor>();
    const at::ScalarType dtype = tensor.scalar_type();
    TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() >= least &&
                    (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf),
                "torchq: expected ", least, " floats on the CPU, but got a ", tensor.toString(),
                " of shape ", tensor.sizes());
    return array_of(tensor);
  }

  static const float* floats_from(py::handle given, int64_t least) {
    const Array array = array_from(given, least);
    TORCH_CHECK(array.dtype == Dtype::F32, "torchq: a step's constants must be float32");
    return static_cast<const float*>(array.data);
  }

  static cpu::Extent extent_from(py::handle given) {
    const auto [samples, height, width] = given.cast<std::tuple<int, int, int>>();
    return {samples, height, width};
  }

  static cpu::Source source_from(py::handle chain) {
    cpu::Source source;
    std::vector<cpu::Register> registers;
    for (const py::handle each : chain.attr("registers")) {
      using Kind = cpu::Register::Kind;
      const auto kind = static_cast<Kind>(each.attr("kind").cast<int>());
      const int64_t width = each.attr("width").cast<int64_t>();
      registers.push_back({kind, width, floats_from(each.attr("constant"), width)});
      if (kind == Kind::Output) source.outputs.push_back(each.attr("value").cast<int>());
      if (kind != Kind::Input) continue;
      source.inputs.push_back({each.attr("value").cast<int>(),
                               each.attr("broadcast").cast<std::optional<std::pair<int, int>>>()});
    }
    std::vector<cpu::Instruction> instructions;
    for (const py::handle given : chain.attr("instructions")) {
      const auto [op, groups, count, limit, number, table, places] =
          given.cast<std::tuple<int, int, int, int, float, py::object,
                                std::vector<std::tuple<int, int, int, bool>>>>();
      cpu::Instruction& each =
          instructions.emplace_back(cpu::Instruction{static_cast<cpu::RowOp>(op),
                                                     groups,
                                                     count,
                                                     limit,
                                                     number,
                                                     array_from(table, int64_t{limit} * count),
                                                     {},
                                                     {},
                                                     {},
                                                     {}});
      cpu::Place* fields[] = {&each.result, &each.a, &each.b, &each.c};
      for (size_t i = 0; i < lesser<size_t>(places.size(), 4); ++i) {
        const auto [index, offset, stride, repeats] = places[i];
        *fields[i] = {index, offset, stride, repeats};
      }
    }
    source.chain = std::make_shared<cpu::RowChain>(std::move(registers), std::move(instructions),
                                                   chain.attr("result").cast<int>());
    return source;
  }

  static cpu::Projection projection_from(py::handle given) {
    const py::object held = given.attr("weights");
    const Weights& weights = held.cast<const Weights&>();
    const int64_t block = given.attr("input_block").cast<int64_t>();
    const int64_t min_rows = given.attr("min_rows").cast<int64_t>();
    TORCH_CHECK(weights.takes_blocks(block, min_rows), "torchq: a layer has no kernel");
    const WeightMatrix& matrix = weights.stored->weights;
    const float* scale = floats_from(given.attr("input_scale"), 1);
    TORCH_CHECK(0 <= block && block <= matrix.columns && (!scale || block == matrix.columns),
                "torchq: a calibrated scale must cover a whole row");
    return {matrix, array_from(given.attr("bias"), matrix.rows), block, min_rows,
            scale,  given.attr("may_round_input").cast<bool>()};
  }

  std::optional<cpu::Affine> calibrated() const {
    const auto given = get<std::optional<std::pair<float, int32_t>>>("calibrated");
    return given ? std::optional(cpu::Affine{given->first, given->second}) : std::nullopt;
  }

  cpu::steps::Windowed windowed() const {
    const auto sweep = [&](const char* name) {
      const auto [size, stride, padding, dilation] = get<std::array<int64_t, 4>>(name);
      TORCH_CHECK(size > 0 && stride > 0 && padding >= 0 && dilation > 0, "torchq: a bad window");
      return cpu::Sweep{size, stride, padding, dilation};
    };
    return {extent_from(kind_.attr("input_extent")),
            {sweep("down"), sweep("across")},
            {floats_from(kind_.attr("gain"), outputs_),
             floats_from(kind_.attr("bias"), outputs_),
             {},
             get<float>("low"),
             get<float>("high"),
             static_cast<cpu::Activation>(get<int>("activation"))},
            calibrated(),
            get<bool>("keeps_floats")};
  }

  cpu::steps::Keys keys() const {
    return {count("key_heads"), count("key_width"), count("value_width")};
  }

  decltype(cpu::Step::kind) kind() const {
    namespace steps = cpu::steps;
    using OptionalSlot = std::optional<int>;
    const std::string name = py::type::of(kind_).attr("__name__").cast<std::string>();
    if (name == "Rows") return steps::Rows{};
    if (name == "LookUp") {
      const py::object table = kind_.attr("table");
      const int64_t rows = count("rows");
      std::span<const float> replacements;
      if (const py::object given = kind_.attr("replacements"); !given.is_none())
        replacements = {floats_from(given, rows), py::len(given)};
      const Dtype dtype = array_from(kind_.attr("like"), 0).dtype;
      if (!py::isinstance<Weights>(table))
        return steps::LookUp{array_from(table, rows * outputs_), rows, replacements, dtype};
      const WeightMatrix& matrix = table.cast<const Weights&>().stored.value().weights;
      TORCH_CHECK(matrix.rows == rows && matrix.columns == outputs_,
                  "torchq: a table doesn't fit its step");
      return steps::LookUp{matrix, rows, replacements, dtype};
    }
    if (name == "Round") return steps::Round{calibrated()};
    if (name == "RoundBlocks") return steps::RoundBlocks{count("block")};
    if (name == "Linear") {
      steps::Linear linear;
      for (const py::handle layer : kind_.attr("layers")) {
        linear.layers.push_back(projection_from(layer));
        TORCH_CHECK(linear.layers.back().weights.columns == linear.layers[0].weights.columns,
                    "torchq: layers that share an input must have the same columns");
      }
      return linear;
    }
    if (name == "FloatLinear") {
      return steps::FloatLinear{array_from(kind_.attr("weight"), outputs_ * inputs_),
                                array_from(kind_.attr("bias"), outputs_)};
    }
    if (name == "Experts") {
      const steps::Experts experts{projection_from(kind_.attr("stack")), count("count")};
      const WeightMatrix& matrix = experts.stack.weights;
      TORCH_CHECK(
          matrix.block_rows == matrix.rows || matrix.rows / experts.count % matrix.block_rows == 0,
          "torchq: each expert must have blocks of its own");
      return experts;
    }
    if (name == "Product") {
      steps::Product product{windowed(), {}, {}, count("groups")};
      const py::object weights = kind_.attr("weights");
      if (py::isinstance<PackedWeights>(weights)) {
        product.packed = weights.cast<const PackedWeights&>().matrix;
      } else {
        product.stored = weights.cast<const Weights&>().stored.value().weights;
      }
      return product;
    }
    if (name == "Depthwise") {
      const steps::Windowed layer = windowed();
      return steps::Depthwise{
          layer, floats_from(kind_.attr("filters"), layer.window.taps() * outputs_ + 16)};
    }
    if (name == "MaxPool") return steps::MaxPool{windowed()};
    if (name == "Mean") return steps::Mean{get<int>("rows")};
    if (name == "Attention") {
      const int64_t heads = count("heads");
      TORCH_CHECK(heads % count("key_heads") == 0, "torchq: heads can't share the keys");
      return steps::Attention{
          {heads, get<float>("scale"), get<float>("softcap"), get<bool>("is_causal"),
           floats_from(kind_.attr("sinks"), heads), nullptr, get<bool>("generates")},
          keys(),
          get<OptionalSlot>("mask"),
          get<OptionalSlot>("cache"),
          get<int>("first_key"),
          get<int>("end_key")};
    }
    if (name == "WriteCache") return steps::WriteCache{get<int>("cache")};
    if (name == "ReadCache") return steps::ReadCache{get<int>("cache"), get<int>("first_key")};
    if (name == "ShortConvolution") {
      return steps::ShortConvolution{floats_from(kind_.attr("filters"), count("taps") * outputs_),
                                     count("taps"), get<int64_t>("kept"),
                                     get<OptionalSlot>("state")};
    }
    if (name == "DeltaRule")
      return steps::DeltaRule{keys(), get<bool>("has_one_decay"), get<int>("state")};
    TORCH_CHECK(name == "StateSpace", "torchq: there is no step ", name);
    const bool has_one_rate = get<bool>("has_one_rate");
    const int64_t rates = count("heads") * (has_one_rate ? 1 : count("size"));
    return steps::StateSpace{floats_from(kind_.attr("rates"), rates),
                             count("heads"),
                             count("groups"),
                             count("size"),
                             has_one_rate,
                             get<int>("state")};
  }

  const py::handle step_;
  const py::object kind_;
  const std::vector<int64_t>& channels_;
  int64_t inputs_ = 0, outputs_ = 0;  // the channels of the first of each
};

}  // namespace torchq::python
