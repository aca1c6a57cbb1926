#include "torch/ops/experts.h"

#include <ATen/ops/cat.h>
#include <torch/library.h>

#include "torch/ops/leaf_handle.h"

namespace torchq {
namespace {

c10::SymDimVector result_shape(const ExpertCall& call) {
  return {
      call.choices.sym_size(0), call.choices.sym_size(1),
      call.columns ? c10::SymInt(*call.columns) : call.weights.input.sym_size(0) / call.experts};
}

OwnedCall matrix_of_expert(const ExpertCall& call, const Blocks& blocks, int64_t expert) {
  const auto share = [&](const Tensor& whole) {
    const int64_t rows = whole.size(0) / call.experts;
    return whole.narrow(0, expert * rows, rows);
  };
  return call.weights.transformed(share(call.weights.input), [&](const Tensor& parameter) {
    const bool has_bands = varies_by_row(parameter, blocks) && parameter.size(0) > 1;
    return has_bands ? share(parameter) : parameter;
  });
}

Tensor experts_shape_alone(const ExpertCall& call) {
  check_experts(call);
  return call.x.new_empty_symint(result_shape(call));
}

TORCH_LIBRARY_IMPL(torchq, Meta, m) { m.impl("_expert_linear", TORCHQ_FLAT(experts_shape_alone)); }
TORCH_LIBRARY_IMPL(torchq, CUDA, m) { m.impl("_expert_linear", TORCHQ_FLAT(composed_experts)); }

}  // namespace

Checked check_experts(const ExpertCall& call) {
  const auto& [x, choices, weights, experts, input, columns] = call;
  TORCH_CHECK(choices.scalar_type() == at::kLong || choices.scalar_type() == at::kInt,
              "torchq: the chosen experts must be int64 or int32, but got ",
              dtype_name(choices.scalar_type()));
  const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  };
  TORCH_CHECK(x.dim() == 3 && choices.dim() == 2 && equal(x.sym_size(0), choices.sym_size(0)) &&
                  (x.sym_size(1) == 1 || equal(x.sym_size(1), choices.sym_size(1))),
              "torchq: chosen experts of shape ", choices.sym_sizes(),
              " don't fit an input of shape ", x.sym_sizes());
  check_operand("x", x, weights.input);
  const Checked checked =
      columns ? check_matrix(weights, *columns) : check_linear({weights, x, kAbsent, input});
  const c10::SymInt rows = weights.input.sym_size(0);
  const int64_t band = checked.blocks.extents()[0];
  TORCH_CHECK(experts > 0 && rows % experts == 0 &&
                  (band == Blocks::kWhole || band >= rows || rows / experts % band == 0),
              "torchq: the weights' ", rows, " rows, and their blocks, don't divide among ",
              experts, " experts");
  return checked;
}

Tensor checked_choices(const ExpertCall& call) {
  Tensor choices = call.choices.to(at::kCPU, at::kLong).contiguous();
  for (const int64_t expert : at::IntArrayRef(choices.const_data_ptr<int64_t>(), choices.numel())) {
    TORCH_CHECK_INDEX(0 <= expert && expert <= call.experts, "torchq: expert ", expert,
                      " is out of range for a layer of ", call.experts);
  }
  return choices;
}

Tensor composed_experts(const ExpertCall& call) {
  const Blocks blocks = check_experts(call).blocks;
  const c10::SymDimVector shape = result_shape(call);
  const Tensor choices = checked_choices(call).flatten();
  const Tensor order = choices.argsort(true, 0, false).to(call.x.device());
  const Tensor counts = choices.bincount({}, call.experts + 1);
  std::vector<Tensor> rows =
      call.x.expand({-1, call.choices.size(1), -1})
          .flatten(0, 1)
          .index_select(0, order)
          .split_with_sizes(at::IntArrayRef(counts.const_data_ptr<int64_t>(), counts.numel()));
  for (int64_t expert = 0; expert <= call.experts; ++expert) {
    Tensor& x = rows[expert];
    if (expert == call.experts || x.size(0) == 0) {
      x = x.new_zeros_symint(with_last(x, shape[2]));
      continue;
    }
    const OwnedCall matrix = matrix_of_expert(call, blocks, expert);
    x = call.columns ? leaf::matmul({matrix, x, *call.columns})
                     : leaf::linear({matrix, x, kAbsent, call.input});
  }
  return at::cat(rows).index_select(0, order.argsort()).view_symint(shape);
}

Tensor leaf::expert_linear(const ExpertCall& call) {
  static constinit Handle<decltype(Flat<&composed_experts>::call)> leaf("torchq::_expert_linear");
  const auto& [x, choices, weights, experts, input, columns] = call;
  const auto [input_qtype, input_block_size, input_min_rows] = fields_of(input);
  return leaf->call(x, choices, weights.input, weights.scale, weights.zero_point, weights.offset,
                    weights.tensor_scale, weights.scheme.qtype, weights.scheme.axis,
                    weights.scheme.block_size, experts, input_qtype, input_block_size,
                    input_min_rows, columns);
}

}  // namespace torchq
