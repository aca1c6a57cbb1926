// The ops for recurrent layers and experts on the CPU. Both are made of the engine's projections.
#include <c10/util/strides.h>
#include <torch/library.h>

#include "engine/recurrence.h"
#include "engine/routing.h"
#include "torch/cpu/allocators.h"
#include "torch/cpu/stored_matrix.h"
#include "torch/ops/experts.h"
#include "torch/ops/leaves/operands.h"
#include "torch/ops/recurrence.h"

namespace torchq::cpu {
namespace {

// Keeps alive what a projection points into.
struct OwnedProjection {
  Projection projection;
  StoredMatrix matrix;
};

// Gives nothing if the engine has no kernel for these weights and inputs.
std::optional<OwnedProjection> projection_of(const Call& weights, int64_t columns,
                                             const std::optional<InputScheme>& input) {
  const std::optional<StoredMatrix> matrix = stored_matrix(weights, columns);
  if (!matrix || (input && input->qtype != "int8")) return {};
  const Projection projection{matrix->weights,
                              {},
                              input ? leaves::extent_within(input->block_size, columns) : 0,
                              input ? input->min_rows : 0};
  if (!has_kernels(projection)) return {};
  return OwnedProjection{projection, *matrix};
}

Tensor empty_floats(c10::SymIntArrayRef symbolic_shape) {
  const at::IntArrayRef shape = c10::asIntArrayRefUnchecked(symbolic_shape);
  return empty_dense(shape, c10::contiguous_strides(shape), at::kFloat);
}

Tensor contiguous_floats(const Tensor& tensor) { return tensor.to(at::kFloat).contiguous(); }

CellKind cell_kind_of(std::string_view mode) {
  return mode == "LSTM"       ? CellKind::Lstm
         : mode == "GRU"      ? CellKind::Gru
         : mode == "RNN_TANH" ? CellKind::Tanh
                              : CellKind::Relu;
}

TensorTriple recur(const RecurrenceCall& call) {
  check_recurrence(call);
  const ScalarType dtype = call.from_input.scalar_type();
  const auto recurrent = projection_of(call.weights, call.hidden.size(1), call.input);
  const auto projection = call.projection
                              ? projection_of(*call.projection, call.cell->size(1), call.input)
                              : std::nullopt;
  if (dtype == at::kDouble || call.hidden.numel() == 0 || !recurrent ||
      (call.projection && !projection)) {
    return composed_recurrence(call);
  }

  const auto copy_of = [](const Tensor& state) {
    return empty_floats(state.sym_sizes()).copy_(state);
  };
  const std::vector<int64_t> sizes = rows_of_steps(call);
  const Tensor from_input = contiguous_floats(call.from_input), hidden = copy_of(call.hidden);
  const Tensor cell = is_given(call.cell) ? copy_of(*call.cell) : hidden.new_empty(0);
  const Tensor bias = is_given(call.bias) ? contiguous_floats(*call.bias) : Tensor();
  const Tensor output = empty_floats(with_last(from_input, hidden.size(1)));
  Recurrence layer{cell_kind_of(call.mode),
                   recurrent->projection,
                   projection ? std::optional(projection->projection) : std::nullopt,
                   sizes,
                   call.reverse,
                   from_input.const_data_ptr<float>(),
                   hidden.mutable_data_ptr<float>(),
                   cell.mutable_data_ptr<float>(),
                   output.mutable_data_ptr<float>()};
  layer.recurrent.bias = array_of(bias);
  Tensor gains;
  if (gains_from_packing(layer)) {
    gains = contiguous_floats(call.weights.scale.reshape(-1).expand(call.weights.input.size(0)));
    layer.gains = gains.const_data_ptr<float>();
  }
  run_recurrence(layer);
  return {output.to(dtype), hidden.to(dtype), cell.to(dtype)};
}

Tensor expert_linear(const ExpertCall& call) {
  check_experts(call);
  if (call.columns || call.x.scalar_type() == at::kDouble) return composed_experts(call);
  const int64_t columns = call.x.size(2), outputs = call.weights.input.size(0) / call.experts;
  const auto stack = projection_of(call.weights, columns, call.input);
  if (!stack || call.choices.numel() == 0) return composed_experts(call);

  const Tensor x = contiguous_floats(call.x), choices = checked_choices(call);
  const auto routing = std::make_shared<const Routing>(
      std::span(choices.const_data_ptr<int64_t>(), choices.numel()), call.experts);
  const Tensor result = empty_floats({choices.size(0), choices.size(1), outputs});
  Schedule schedule;
  add_experts(schedule, routing, x.const_data_ptr<float>(), choices.size(1) / x.size(1),
              stack->projection, call.experts, result.mutable_data_ptr<float>());
  schedule.run();
  return result.to(call.x.scalar_type());
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) {
  m.impl("_recur", TORCHQ_FLAT(recur));
  m.impl("_expert_linear", TORCHQ_FLAT(expert_linear));
}

}  // namespace
}  // namespace torchq::cpu
