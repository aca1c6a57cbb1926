// Gives torchq/_fusion the engine's programs, and the packing of their weights.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include "engine/program.h"
#include "torch/bindings/linear.h"
#include "torch/cpu/allocators.h"
#include "torch/cpu/stored_matrix.h"

namespace torchq::python {

// A matrix as the engine takes it, either stored or packed.
class Weights {
 public:
  Weights(const py::dict& parts, std::string_view qtype, std::optional<int64_t> axis,
          const std::optional<std::vector<int64_t>>& block_size, int64_t columns) {
    const auto part = [&](const char* name) { return parts[name].cast<OptionalTensor>(); };
    const Scheme scheme{qtype, axis, block_size ? BlockSize(*block_size) : std::nullopt};
    stored = cpu::stored_matrix({*part("codes"), *part("scale"), scheme, part("zero_point"),
                                 part("offset"), part("tensor_scale")},
                                columns);
  }

  bool takes_codes() const { return stored && cpu::can_multiply_codes(stored->weights); }
  bool can_pack() const { return stored && cpu::can_pack(stored->weights); }

  // A block of 0 stands for floats.
  bool takes_blocks(int64_t block) const {
    if (!stored) return false;
    return cpu::has_linear_kernel({stored->weights,
                                   1,
                                   {nullptr, block == 0 ? Dtype::F32 : Dtype::I8},
                                   {},
                                   {},
                                   nullptr,
                                   block});
  }

  // Lets go of the stored codes. The rows' scales are left to the caller.
  void pack(bool for_blocks, int64_t groups, int64_t taps) {
    TORCH_CHECK(can_pack() && groups > 0 && taps > 0 && stored->weights.rows % groups == 0 &&
                    stored->weights.columns % taps == 0,
                "torchq: these weights can't be packed");
    const WeightMatrix& matrix = stored->weights;
    packed = {&cpu::product_kernels(),
              for_blocks ? cpu::PackedFor::Blocks : cpu::PackedFor::Codes,
              groups,
              matrix.rows / groups,
              matrix.columns / taps,
              taps};
    const int64_t sums_at = round_up(packed->panel_bytes(), 64);
    bytes = sums_at + packed->sum_count() * sizeof(int32_t);
    memory_ = std::make_shared<c10::DataPtr>(cpu::resident_allocator().allocate(bytes));
    packed->panels = static_cast<uint8_t*>(memory_->get());
    packed->sums = reinterpret_cast<int32_t*>(packed->panels + sums_at);
    cpu::Schedule schedule;
    cpu::add_packing(schedule, matrix.codes, *packed);
    schedule.run();
    stored.reset();
  }

  std::optional<cpu::StoredMatrix> stored;
  std::optional<cpu::PackedMatrix> packed;
  int64_t bytes = 0;  // of the packed form

 private:
  std::shared_ptr<c10::DataPtr> memory_;
};

// Takes a `Step` of torchq/_fusion/steps.py, which says what each field holds.
inline cpu::Step step_from(py::handle given) {
  const auto has = [&](const char* name) { return !given.attr(name).is_none(); };
  const auto integer = [&](const char* name) { return given.attr(name).cast<int64_t>(); };
  const auto number = [&](const char* name) { return given.attr(name).cast<float>(); };
  const auto integers = [&](const char* name) {
    return given.attr(name).cast<std::vector<int64_t>>();
  };
  const auto floats = [&](const char* name, int64_t least) -> const float* {
    if (!has(name)) return nullptr;
    const Tensor values = given.attr(name).cast<Tensor>();
    TORCH_CHECK(values.is_cpu() && values.is_contiguous() && values.numel() >= least,
                "torchq: a step's ", name, " is malformed");
    return values.const_data_ptr<float>();
  };
  cpu::Step step{};
  step.kind = static_cast<cpu::StepKind>(integer("kind"));
  for (const int64_t input : integers("inputs")) step.inputs.push_back(input);
  if (has("residual")) step.residual = integer("residual");
  if (has("calibrated")) {
    const py::tuple affine = given.attr("calibrated");
    step.calibrated = {affine[0].cast<float>(), affine[1].cast<int32_t>()};
  }
  step.channels = integer("channels"), step.outputs = integer("outputs");
  step.groups = integer("groups"), step.block = integer("block"), step.heads = integer("heads");
  step.epsilon = number("epsilon"), step.scale = number("scale"),
  step.is_causal = integer("is_causal");
  const std::vector<int64_t> down = integers("down"), across = integers("across");
  step.window = {{down.at(0), down.at(1), down.at(2), down.at(3)},
                 {across.at(0), across.at(1), across.at(2), across.at(3)}};
  step.finishing = {floats("gain", step.outputs),
                    floats("bias", step.outputs),
                    {},
                    number("low"),
                    number("high"),
                    static_cast<cpu::Activation>(integer("activation"))};
  step.filters = floats("filters", step.window.taps() * step.channels + 16);
  if (has("weights")) {
    const py::object held = given.attr("weights");
    const Weights& weights = held.cast<const Weights&>();
    step.packed = weights.packed;
    if (weights.stored) step.stored = weights.stored->weights;
  }
  return step;
}

// How a program reads one of its inputs, as `Layout` in steps.py numbers them.
enum class Layout { Rows, Image, ImageOrPlanes };

class Program {
 public:
  Program(std::vector<int64_t> layouts, py::list steps, const std::vector<int64_t>& outputs)
      : layouts_(std::move(layouts)),
        owners_(steps),
        output_count_(outputs.size()),
        program_(layouts_.size(), converted(steps), {outputs.begin(), outputs.end()}) {}

  // Images come back with their channels last in memory.
  std::vector<Tensor> run(std::vector<Tensor> inputs) const {
    TORCH_CHECK(inputs.size() == layouts_.size(),
                "torchq: a program got the wrong number of inputs");
    const py::gil_scoped_release unlocked;
    std::vector<cpu::Operand> operands;
    for (size_t i = 0; i < inputs.size(); ++i)
      operands.push_back(operand_of(inputs[i], static_cast<Layout>(layouts_[i])));
    std::vector<Tensor> outputs(output_count_);
    program_.run(std::move(operands), [&](size_t position, const cpu::Operand& operand) {
      Tensor& output = outputs[position] =
          cpu::empty_dense(operand.sizes, c10::contiguous_strides(operand.sizes), at::kFloat);
      if (operand.is_image) output = output.movedim(-1, 1);
      return output.mutable_data_ptr<float>();
    });
    return outputs;
  }

 private:
  static std::vector<cpu::Step> converted(const py::list& steps) {
    std::vector<cpu::Step> result;
    for (const py::handle step : steps) result.push_back(step_from(step));
    return result;
  }

  // Replaces the tensor with a dense copy, if it needs one.
  static cpu::Operand operand_of(Tensor& tensor, Layout layout) {
    const bool is_image = layout != Layout::Rows;
    TORCH_CHECK(tensor.is_cpu() && tensor.scalar_type() == at::kFloat &&
                    tensor.dim() >= (is_image ? 3 : 1) && (!is_image || tensor.dim() <= 4),
                "torchq: a fused layer can't take a ", tensor.toString(), " of shape ",
                tensor.sizes());
    const Tensor moved = is_image ? tensor.movedim(1, -1) : tensor;
    const bool has_planes =
        layout == Layout::ImageOrPlanes && !moved.is_contiguous() && tensor.is_contiguous();
    if (!has_planes) tensor = moved.contiguous();
    const at::IntArrayRef sizes = moved.sizes();
    cpu::Shape shape{c10::multiply_integers(sizes.begin(), sizes.end() - 1), 1, 1, sizes.back()};
    if (is_image)
      shape = {sizes[0], sizes.size() == 4 ? sizes[1] : 1, sizes.end()[-2], sizes.back()};
    return {{shape, has_planes ? cpu::Form::Planes : cpu::Form::Floats,
             const_cast<void*>(tensor.const_data_ptr())},
            sizes.vec(),
            is_image};
  }

  const std::vector<int64_t> layouts_;
  const py::tuple owners_;  // the steps, which hold the tensors that the program points into
  const size_t output_count_;
  const cpu::Program program_;
};

inline void bind_programs(py::module_& m) {
  py::class_<Weights>(m, "Weights")
      .def(py::init<const py::dict&, std::string_view, std::optional<int64_t>,
                    const std::optional<std::vector<int64_t>>&, int64_t>())
      .def("takes_codes", &Weights::takes_codes)
      .def("takes_blocks", &Weights::takes_blocks)
      .def("can_pack", &Weights::can_pack)
      .def("pack", &Weights::pack)
      .def_readonly("packed_bytes", &Weights::bytes);
  py::class_<Program>(m, "Program")
      .def(py::init<std::vector<int64_t>, py::list, const std::vector<int64_t>&>())
      .def("run", [](const Program& program, std::vector<Tensor> inputs) {
        HANDLE_TH_ERRORS
        return program.run(std::move(inputs));
        END_HANDLE_TH_ERRORS_PYBIND
      });
}

}  // namespace torchq::python
