#include "torch/ops/recurrence.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include <numeric>

#include "torch/ops/leaf_handle.h"

namespace torchq {
namespace {

int64_t gates_of(std::string_view mode) {
  if (mode == "LSTM") return 4;
  if (mode == "GRU") return 3;
  TORCH_CHECK(mode == "RNN_TANH" || mode == "RNN_RELU",
              "torchq: mode must be 'LSTM', 'GRU', 'RNN_TANH' or 'RNN_RELU', but got '", mode, "'");
  return 1;
}

void check_state(const char* name, const Tensor& state, const RecurrenceCall& call,
                 const c10::SymInt& batch, const c10::SymInt& width) {
  check_operand(name, state, call.weights.input);
  TORCH_CHECK(state.dim() == 2 && state.sym_size(0).sym_eq(batch).expect_true(__FILE__, __LINE__) &&
                  state.sym_size(1).sym_eq(width).expect_true(__FILE__, __LINE__),
              "torchq: ", name, " must have shape [", batch, ", ", width, "], but has shape ",
              state.sym_sizes());
}

// Returns the new hidden state, before any projection, and replaces an LSTM's cell state.
Tensor updated(std::string_view mode, const Tensor& from_input, const Tensor& from_hidden,
               const Tensor& hidden, Tensor& cell) {
  if (mode == "GRU") {
    const std::vector<Tensor> x = from_input.chunk(3, 1), h = from_hidden.chunk(3, 1);
    const Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
    return candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate);
  }
  const Tensor total = from_input + from_hidden;
  if (mode != "LSTM") return mode == "RNN_TANH" ? total.tanh() : total.relu();
  const std::vector<Tensor> gates = total.chunk(4, 1);
  cell = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return gates[3].sigmoid() * cell.tanh();
}

TensorTriple recurrence_shapes_alone(const RecurrenceCall& call) {
  check_recurrence(call);
  const Tensor& like = call.from_input;
  return {like.new_empty_symint(with_last(like, call.hidden.sym_size(1))),
          like.new_empty_symint(call.hidden.sym_sizes()),
          is_given(call.cell) ? like.new_empty_symint(call.cell->sym_sizes()) : like.new_empty(0)};
}

TORCH_LIBRARY_IMPL(torchq, Meta, m) { m.impl("_recur", TORCHQ_FLAT(recurrence_shapes_alone)); }
TORCH_LIBRARY_IMPL(torchq, CUDA, m) { m.impl("_recur", TORCHQ_FLAT(composed_recurrence)); }

}  // namespace

void check_recurrence(const RecurrenceCall& call) {
  const Tensor &from_input = call.from_input, &codes = call.weights.input;
  const int64_t gates = gates_of(call.mode);
  const bool is_packed = is_given(call.batch_sizes);
  check_operand("from_input", from_input, codes);
  TORCH_CHECK(from_input.dim() == 3 - is_packed && call.hidden.dim() == 2, "torchq: expected ",
              3 - is_packed, " dimensions in from_input and 2 in hidden, but got the shapes ",
              from_input.sym_sizes(), " and ", call.hidden.sym_sizes());
  TORCH_SYM_CHECK(from_input.sym_size(0).sym_gt(0), "torchq: a sequence needs at least one step");
  TORCH_CHECK(is_given(call.cell) == (gates == 4) && (gates == 4 || !call.projection),
              "torchq: an LSTM needs a cell state, and no other mode takes one or a projection");
  const c10::SymInt size = from_input.sym_size(-1) / gates;
  const c10::SymInt batch = is_packed ? call.hidden.sym_size(0) : from_input.sym_size(1);
  if (call.projection) {
    check_device("projection_codes", call.projection->input, codes);
    check_matrix(*call.projection, size);
  }
  const c10::SymInt width = call.projection ? call.projection->input.sym_size(0) : size;
  check_state("hidden", call.hidden, call, batch, width);
  if (is_given(call.cell)) check_state("cell", *call.cell, call, batch, size);
  check_linear({call.weights, call.hidden, call.bias, call.input});
  TORCH_SYM_CHECK(codes.sym_size(0)
                      .sym_eq(from_input.sym_size(-1))
                      .sym_and(codes.sym_size(0).sym_eq(gates * size)),
                  "torchq: from_input has shape ", from_input.sym_sizes(),
                  ", but the weights have ", codes.sym_size(0), " rows for ", gates, " gates");
}

std::vector<int64_t> rows_of_steps(const RecurrenceCall& call) {
  const int64_t batch = call.hidden.sym_size(0).guard_int(__FILE__, __LINE__);
  const int64_t rows = call.from_input.sym_size(0).guard_int(__FILE__, __LINE__);
  if (!is_given(call.batch_sizes)) return std::vector<int64_t>(rows, batch);
  TORCH_CHECK(call.batch_sizes->scalar_type() == at::kLong && call.batch_sizes->dim() == 1 &&
                  call.batch_sizes->is_cpu(),
              "torchq: batch_sizes must be a vector of int64 on the CPU");
  const Tensor given = call.batch_sizes->contiguous();
  const int64_t* first = given.const_data_ptr<int64_t>();
  std::vector<int64_t> sizes(first, first + given.numel());
  TORCH_CHECK(!sizes.empty() && sizes[0] == batch && sizes.back() > 0 &&
                  std::is_sorted(sizes.rbegin(), sizes.rend()) &&
                  std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) == rows,
              "torchq: batch_sizes must fall from the state's ", batch,
              " rows, stay positive, and add up to the input's ", rows);
  return sizes;
}

TensorTriple composed_recurrence(const RecurrenceCall& call) {
  check_recurrence(call);
  const std::vector<int64_t> sizes = rows_of_steps(call);
  const ScalarType dtype = call.from_input.scalar_type(), wide = at::toOpMathType(dtype);
  const std::vector<Tensor> inputs =
      call.from_input.flatten(0, -2).to(wide).split_with_sizes(sizes);
  std::vector<Tensor> outputs(sizes.size());
  Tensor hidden = call.hidden.to(wide);
  Tensor cell = is_given(call.cell) ? call.cell->to(wide) : hidden.new_empty(0);
  for (size_t i = 0; i < sizes.size(); ++i) {
    const size_t step = call.reverse ? sizes.size() - 1 - i : i;
    // The other sequences have ended, or not begun, and keep their state.
    const int64_t rows = sizes[step];
    const auto with_others = [&](const Tensor& fresh, const Tensor& state) {
      return rows == sizes[0] ? fresh : at::cat({fresh, state.slice(0, rows)});
    };
    const Tensor previous = hidden.slice(0, 0, rows);
    Tensor new_cell = cell.slice(0, 0, rows);
    Tensor& output = outputs[step];
    output =
        updated(call.mode, inputs[step],
                leaf::linear({call.weights, previous, call.bias, call.input}), previous, new_cell);
    if (call.projection) output = leaf::linear({*call.projection, output, kAbsent, call.input});
    hidden = with_others(output, hidden);
    if (is_given(call.cell)) cell = with_others(new_cell, cell);
  }
  return {at::cat(outputs).view_symint(with_last(call.from_input, hidden.sym_size(1))).to(dtype),
          hidden.to(dtype), cell.to(dtype)};
}

TensorTriple leaf::recur(const RecurrenceCall& call) {
  static constinit Handle<decltype(Flat<&composed_recurrence>::call)> leaf("torchq::_recur");
  const Call &weights = call.weights, &projection = call.projection ? *call.projection : weights;
  const auto if_projecting = [&](const OptionalTensor& part) {
    return call.projection ? part : std::nullopt;
  };
  const auto [input_qtype, input_block_size, input_min_rows] = fields_of(call.input);
  return leaf->call(call.from_input, call.batch_sizes, call.hidden, call.cell, call.mode,
                    call.reverse, weights.input, weights.scale, weights.zero_point, weights.offset,
                    weights.tensor_scale, weights.scheme.qtype, weights.scheme.axis,
                    weights.scheme.block_size, call.bias, input_qtype, input_block_size,
                    input_min_rows, if_projecting(projection.input),
                    if_projecting(projection.scale), if_projecting(projection.zero_point),
                    if_projecting(projection.offset), if_projecting(projection.tensor_scale),
                    projection.scheme.qtype, projection.scheme.axis, projection.scheme.block_size);
}

}  // namespace torchq
