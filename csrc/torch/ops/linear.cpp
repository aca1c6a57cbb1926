#include "torch/ops/linear.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linear.h>
#include <c10/util/accumulate.h>

#include "torch/ops/k_quants.h"
#include "torch/ops/leaf_handle.h"
#include "torch/ops/recording.h"
#include "torch/ops/rotated.h"

namespace torchq {
namespace {

void check_x(const Tensor& x, const Tensor& codes) {
  check_operand("x", x, codes);
  TORCH_CHECK(x.dim() > 0, "torchq: x must have at least one dimension, but has none");
}

void check_input_scheme(const InputScheme& input, const Tensor& x) {
  TORCH_CHECK(input.qtype == "int8" || input.qtype == "float8_e4m3fn",
              "torchq: input_qtype must be 'int8', 'float8_e4m3fn' or None, but got '", input.qtype,
              "'");
  TORCH_CHECK(input.block_size > 0 || input.block_size == Blocks::kWhole,
              "torchq: input_block_size must be positive, or -1 for a whole row, but got ",
              input.block_size);
  if (!is_given(input.scale)) return;
  TORCH_CHECK(input.block_size == Blocks::kWhole,
              "torchq: give input_scale or input_block_size, not both");
  check_floating("input_scale", input.scale->scalar_type());
  check_device("input_scale", *input.scale, x);
  TORCH_CHECK(is_single(*input.scale), "torchq: input_scale must have one element, but has shape ",
              input.scale->sym_sizes());
}

}  // namespace

std::optional<InputScheme> input_scheme_from_schema(std::optional<std::string_view> qtype,
                                                    int64_t block_size, const OptionalTensor& scale,
                                                    int64_t min_rows) {
  if (qtype) return InputScheme{*qtype, block_size, scale, min_rows};
  TORCH_CHECK(!is_given(scale) && block_size == Blocks::kWhole,
              "torchq: input_scale and input_block_size need an input_qtype, such as 'int8'");
  return {};
}

void check_operand(const char* name, const Tensor& operand, const Tensor& codes) {
  check_floating(name, operand.scalar_type());
  TORCH_CHECK(operand.device() == codes.device(), "torchq: ", name, " is on device ",
              operand.device(), " but the weights are on ", codes.device());
}

void check_bias(const OptionalTensor& bias, const Tensor& codes) {
  if (!is_given(bias)) return;
  check_operand("bias", *bias, codes);
  TORCH_CHECK(bias->dim() == 1 &&
                  bias->sym_size(0).sym_eq(codes.sym_size(0)).expect_true(__FILE__, __LINE__),
              "torchq: bias must have shape [", codes.sym_size(0), "], but has shape ",
              bias->sym_sizes());
}

Checked check_matrix(const Call& weights, const c10::SymInt& columns) {
  const Tensor& codes = weights.input;
  const QType& qtype = matrix_qtype_named(weights.scheme.qtype);
  TORCH_CHECK(codes.dim() == 2, "torchq: codes must be a matrix, but have shape ",
              codes.sym_sizes());
  const c10::SymInt size[] = {codes.sym_size(0), columns};
  if (qtype.is_rotated()) return check_rotated(weights, qtype, size);
  if (qtype.is_k_quant) return check_k_quant(weights, qtype, size);
  if (qtype.bits < 8) {
    check_packed(codes, qtype, size);
    return check_parameters(weights, size);
  }
  const ScalarType dtype = codes.scalar_type();
  TORCH_CHECK(
      dtype == storage_of(qtype) || is_real(dtype) || (dtype == at::kByte && !qtype.is_integer()),
      "torchq: ", qtype.name, " codes must be ", dtype_name(storage_of(qtype)), ", but got ",
      dtype_name(dtype));
  TORCH_SYM_CHECK(codes.sym_size(1).sym_eq(columns), "torchq: expected codes with ", columns,
                  " columns, one for each input, but they have shape ", codes.sym_sizes());
  return check_parameters(weights, size);
}

Checked check_linear(const LinearCall& call) {
  const Tensor& codes = call.weights.input;
  check_x(call.x, codes);
  Checked checked = check_matrix(call.weights, call.x.sym_size(-1));
  if (call.input) check_input_scheme(*call.input, call.x);
  TORCH_CHECK(!checked.qtype.is_rotated() || !is_given(call.calibrated_scale()),
              "torchq: ", checked.qtype.name, " takes no input_scale");
  check_bias(call.bias, codes);
  return checked;
}

Checked check_matmul(const MatmulCall& call) {
  const Tensor& codes = call.weights.input;
  check_x(call.x, codes);
  Checked checked = check_matrix(call.weights, call.columns);
  TORCH_SYM_CHECK(call.x.sym_size(-1).sym_eq(codes.sym_size(0)), "torchq: x must have ",
                  codes.sym_size(0), " columns, but has shape ", call.x.sym_sizes());
  return checked;
}

c10::SymDimVector with_last(const Tensor& x, c10::SymInt last) {
  c10::SymDimVector shape(x.sym_sizes().begin(), x.sym_sizes().end());
  shape.back() = std::move(last);
  return shape;
}

bool varies_by_row(const Tensor& parameter, const Blocks& blocks) {
  return blocks.extents()[0] != Blocks::kWhole && parameter.dim() > 0 && !is_single(parameter);
}

bool has_look_up_kernel(const Call& table, const Tensor& indices, ScalarType dtype) {
  const Tensor& second =
      is_given(table.second_parameter()) ? *table.second_parameter() : table.scale;
  const ScalarType index = indices.scalar_type();
  return table.input.is_cpu() && indices.is_cpu() && (index == at::kLong || index == at::kInt) &&
         table.input.element_size() == 1 && is_real(dtype) &&
         precision_of(Op::Dequantize, dtype, table.scale.scalar_type()) == at::kFloat &&
         !is_recording(table) &&
         !at::areAnyTensorSubclassLike({indices, table.input, table.scale, second});
}

bool quantizes_input(const LinearCall& call) {
  const c10::SymIntArrayRef size = call.x.sym_sizes();
  return call.input &&
         (call.input->min_rows <= 1 ||
          c10::multiply_integers(size.slice(0, size.size() - 1)) >= call.input->min_rows);
}

Tensor decoded_matrix(const Call& weights, const c10::SymInt& columns, ScalarType dtype) {
  const QType& qtype = matrix_qtype_named(weights.scheme.qtype);
  if (qtype.is_for_matrices()) {
    const Tensor& codes = weights.input;
    const Tensor rows = at::arange(codes.sym_size(0), codes.options().dtype(at::kLong));
    return has_look_up_kernel(weights, rows, dtype)
               ? leaf::look_up(weights, rows, columns.expect_int(), dtype)
           : qtype.is_k_quant ? decoded_k_quant(weights, columns, dtype)
                              : decoded_rotated(weights, columns, dtype);
  }
  if (qtype.bits >= 8) return leaf::map(Op::Dequantize, weights, dtype, true);
  return leaf::dequantize_packed(weights, {weights.input.sym_size(0), columns}, dtype);
}

Tensor rounded_input(const Tensor& x, const InputScheme& input) {
  const Scheme scheme{input.qtype, {}, is_given(input.scale) ? BlockSize() : input.block_size};
  const Tensor scale =
      is_given(input.scale) ? *input.scale : std::get<0>(leaf::choose_qparams(x, scheme, true));
  return leaf::map(Op::FakeQuantize, {x, scale, scheme}, x.scalar_type(), is_given(input.scale));
}

Tensor composed_linear(const LinearCall& call) {
  const ScalarType dtype = call.x.scalar_type();
  if (check_linear(call).qtype.is_rotated() && quantizes_input(call)) {
    const Tensor x = rounded_input(rotated_rows(call.x, call.weights.tensor_scale), *call.input);
    return at::linear(x, scaled_levels(call.weights, x.sym_size(-1), dtype),
                      is_given(call.bias) ? call.bias->to(x.scalar_type()) : OptionalTensor())
        .to(dtype);
  }
  return at::linear(quantizes_input(call) ? rounded_input(call.x, *call.input) : call.x,
                    decoded_matrix(call.weights, call.x.sym_size(-1), dtype),
                    is_given(call.bias) ? call.bias->to(dtype) : OptionalTensor());
}

Tensor composed_matmul(const MatmulCall& call) {
  check_matmul(call);
  return call.x.matmul(decoded_matrix(call.weights, call.columns, call.x.scalar_type()));
}

namespace leaf {

Tensor linear(const LinearCall& call) {
  static constinit CallHandle<Tensor, const Tensor&, const OptionalTensor&,
                              std::optional<std::string_view>, int64_t, const OptionalTensor&,
                              int64_t>
      leaf("torchq::_linear");
  const auto [qtype, block_size, min_rows] = fields_of(call.input);
  return leaf(call.weights, call.x, call.bias, qtype, block_size, call.calibrated_scale(),
              min_rows);
}

Tensor matmul(const MatmulCall& call) {
  static constinit CallHandle<Tensor, const Tensor&, c10::SymInt> leaf("torchq::_matmul");
  return leaf(call.weights, call.x, call.columns);
}

Tensor look_up(const Call& table, const Tensor& indices, int64_t columns, ScalarType dtype) {
  static constinit SeededHandle<Tensor, const Tensor&, int64_t, ScalarType> leaf(
      "torchq::_look_up");
  return leaf(table, table.seed, indices, columns, dtype);
}

}  // namespace leaf
}  // namespace torchq
