// vmap's rules. The batch becomes one more leading dimension of the block shape, so that a whole
// batch is one call.
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "torch/ops/block_formats.h"
#include "torch/ops/linear.h"

namespace torchq::batching {
namespace {

// The innermost vmap. While this object lives, the ops that are called skip that vmap's rules.
class Level {
 public:
  Level() : level_(current_level()) {}

  bool batches(const OptionalTensor& t) const { return at::functorch::isBatchedAtLevel(t, level_); }

  bool batches(const Call& call) const {
    return batches(call.input) || batches(call.scale) || batches(call.second_parameter()) ||
           batches(call.seed);
  }

  // The size of the batch, from whichever operand has it.
  c10::SymInt examples(std::initializer_list<OptionalTensor> operands) const {
    const auto has_batch = [&](const OptionalTensor& t) { return batches(t); };
    return unwrap(**std::find_if(operands.begin(), operands.end(), has_batch)).sym_size(0);
  }

  OptionalTensor example(const OptionalTensor& t, int64_t index) const {
    return batches(t) ? unwrap(*t)[index] : t;
  }

  // Gives the whole batch, as the first dimension. A tensor that is not batched gets a first
  // dimension of size 1.
  Tensor unwrap(const Tensor& tensor) const {
    const auto [value, dim] = at::functorch::unwrapTensorAtLevel(tensor, level_);
    return dim ? value.movedim(*dim, 0) : value.unsqueeze(0);
  }

  Tensor wrap(const Tensor& tensor, c10::SymIntArrayRef shape) const {
    return at::functorch::makeBatched(tensor.reshape_symint(prepend(tensor.sym_size(0), shape)), 0,
                                      level_);
  }

  static c10::SymDimVector prepend(c10::SymInt first, c10::SymIntArrayRef rest) {
    c10::SymDimVector shape{std::move(first)};
    shape.append(rest.begin(), rest.end());
    return shape;
  }

 private:
  static int64_t current_level() {
    const auto layer = at::functorch::maybeCurrentDynamicLayer();
    TORCH_CHECK(layer, "torchq: a batched tensor was used outside the vmap that it came from");
    return layer->layerId();
  }

  const c10::impl::ExcludeDispatchKeyGuard beneath_{c10::DispatchKey::FuncTorchBatched};
  const int64_t level_;
};

// One example's scheme, widened to the batch.
struct BatchScheme {
  BatchScheme(const Scheme& example, const Blocks& blocks, int64_t batch_extent)
      : qtype(example.qtype), extents{batch_extent} {
    extents.append(blocks.extents().begin(), blocks.extents().end());
  }

  operator Scheme() const { return {qtype, std::nullopt, extents}; }

  std::string_view qtype;
  at::DimVector extents;
};

// Runs leaf(call) once, on the operands of the whole batch.
template <class Leaf>
Tensor on_batch(const Level& level, const Call& call, const Blocks& blocks, Leaf leaf) {
  const OptionalTensor& second = call.second_parameter();
  const bool own_parameters = level.batches(call.scale) || level.batches(second);
  const c10::SymInt examples = level.examples({call.input, call.scale, second, call.seed});
  // Noise follows an element's place in memory, so each example needs a call of its own.
  if (is_given(call.seed) && examples != 0) {
    std::vector<Tensor> results;
    for (int64_t i = 0; i < examples; ++i) {
      const auto of_example = [&](const Tensor& t) { return *level.example(t, i); };
      OwnedCall example = call.transformed(of_example(call.input), of_example);
      example.seed = of_example(*call.seed);
      results.push_back(leaf(example));
    }
    return at::stack(results);
  }
  c10::SymDimVector size = Level::prepend(examples, call.input.sym_sizes());
  c10::SymDimVector grid =
      Level::prepend(own_parameters ? examples : 1, blocks.grid(call.input.sym_sizes()));
  BatchScheme scheme(call.scheme, blocks, own_parameters ? 1 : Blocks::kWhole);
  // Packing runs along the last dimension, which must not be the batch.
  const bool needs_row = call.input.dim() == 0;
  if (needs_row) size.emplace_back(1), grid.emplace_back(1), scheme.extents.push_back(1);

  const auto on_grid = [&](const Tensor& parameter) {
    const Tensor batch = level.unwrap(parameter);
    c10::SymDimVector shape = grid;
    if (is_single(parameter)) std::fill(shape.begin(), shape.end(), 1);
    shape[0] = batch.sym_size(0);
    return batch.reshape_symint(shape).to(call.input.device()).expand_symint(grid);
  };
  const Tensor batch = level.unwrap(call.input);
  const Tensor input = (needs_row ? batch.unsqueeze(1) : batch).expand_symint(size);
  OwnedCall whole = call.transformed(input, on_grid);
  whole.scheme = scheme;
  whole.seed.reset();
  return leaf(whole);
}

template <Op op>
Tensor map(const Call& call, ScalarType dtype, bool check) {
  const Level level;
  const auto run = [&](const Call& operands) { return leaf::map(op, operands, dtype, check); };
  if (!level.batches(call)) return run(call);
  const Checked checked = check_map(op, call, dtype);
  return level.wrap(on_batch(level, call, checked.blocks, run), call.input.sym_sizes());
}

Tensor quantize_packed(const Call& call, bool check) {
  const Level level;
  const auto run = [&](const Call& operands) { return leaf::quantize_packed(operands, check); };
  if (!level.batches(call)) return run(call);
  const QType& qtype = qtype_named(call.scheme.qtype);
  const Checked checked = check_map(Op::Quantize, call, storage_of(qtype));
  return level.wrap(on_batch(level, call, checked.blocks, run),
                    packed_shape(call.input.sym_sizes(), qtype));
}

TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric) {
  const Level level;
  if (!level.batches(x)) return leaf::choose_qparams(x, scheme, symmetric);
  const Blocks blocks = check_choice(x, scheme, symmetric).blocks;
  const auto [scale, zero_point] =
      leaf::choose_qparams(level.unwrap(x), BatchScheme(scheme, blocks, 1), symmetric);
  const c10::SymDimVector shape = blocks.scale_shape(x.sym_sizes());
  return {level.wrap(scale, shape), level.wrap(zero_point, shape)};
}

TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed) {
  const Level level;
  if (!level.batches(x)) return leaf::quantize_dynamic(x, scheme, symmetric, packed);
  const auto [qtype, blocks] = check_choice(x, scheme, symmetric);
  BatchScheme of_batch(scheme, blocks, 1);
  Tensor batch = level.unwrap(x);
  if (x.dim() == 0) batch = batch.unsqueeze(1), of_batch.extents.push_back(1);
  const auto [codes, scale, zero_point] =
      leaf::quantize_dynamic(batch, of_batch, symmetric, packed);
  const c10::SymDimVector shape = blocks.scale_shape(x.sym_sizes());
  return {packed ? level.wrap(codes, packed_shape(x.sym_sizes(), qtype))
                 : level.wrap(codes, x.sym_sizes()),
          level.wrap(scale, shape), level.wrap(zero_point, shape)};
}

TensorPair quantize_blocks(const BlockFormatCall& call) {
  const Level level;
  if (!level.batches(call.x) && !level.batches(call.tensor_scale))
    return leaf::quantize_blocks(call);
  const auto [qtype, blocks] = check_block_format(call);
  const c10::SymInt examples = level.examples({call.x, call.tensor_scale});
  const auto run = [&](const Tensor& x, const OptionalTensor& tensor_scale) {
    return leaf::quantize_blocks(
        {x, tensor_scale, call.qtype, call.encodes, call.packed, call.typed});
  };
  Tensor codes, scale;
  if (level.batches(call.tensor_scale) && examples != 0) {
    // The kernel takes one tensor scale.
    std::vector<Tensor> all_codes, scales;
    for (int64_t i = 0; i < examples; ++i) {
      std::tie(all_codes.emplace_back(), scales.emplace_back()) =
          run(*level.example(call.x, i), level.example(call.tensor_scale, i));
    }
    codes = at::stack(all_codes), scale = at::stack(scales);
  } else {
    const Tensor batch =
        level.unwrap(call.x).expand_symint(Level::prepend(examples, call.x.sym_sizes()));
    std::tie(codes, scale) =
        run(call.x.dim() == 0 ? batch.unsqueeze(1) : batch,
            level.batches(call.tensor_scale) ? std::nullopt : call.tensor_scale);
  }
  const c10::SymIntArrayRef size = call.x.sym_sizes();
  if (call.encodes)
    codes = call.packed ? level.wrap(codes, packed_shape(size, qtype)) : level.wrap(codes, size);
  return {call.encodes ? codes : codes.flatten(), level.wrap(scale, blocks.scale_shape(size))};
}

Tensor unpack(const Tensor& packed, std::string_view qtype, c10::SymIntArrayRef size) {
  const Level level;
  if (!level.batches(packed)) return leaf::unpack(packed, qtype, size);
  check_packed(packed, qtype_named(qtype), size);
  const Tensor batch = level.unwrap(packed);
  c10::SymDimVector batch_size = Level::prepend(batch.sym_size(0), size);
  if (size.empty()) batch_size.emplace_back(1);
  return level.wrap(leaf::unpack(batch, qtype, batch_size), size);
}

Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype) {
  const Tensor codes = unpack(call.input, call.scheme.qtype, size);
  return map<Op::Dequantize>(call.with_input(codes), dtype, true);
}

// A batch of inputs only adds rows to x. If any other operand is batched, the product is computed
// from ops that have rules of their own.
Tensor linear(const LinearCall& call) {
  {
    const Level level;
    const auto& [weights, x, bias, input] = call;
    if (!level.batches(weights) && !level.batches(bias) &&
        !level.batches(call.calibrated_scale())) {
      if (!level.batches(x)) return leaf::linear(call);
      check_linear(call);
      // One example's rows decide whether x is quantized, not the whole batch's.
      std::optional<InputScheme> settled = quantizes_input(call) ? input : std::nullopt;
      if (settled) settled->min_rows = 0;
      return level.wrap(leaf::linear({weights, level.unwrap(x), bias, settled}),
                        with_last(x, weights.input.sym_size(0)));
    }
  }
  return composed_linear(call);
}

Tensor matmul(const MatmulCall& call) {
  {
    const Level level;
    if (!level.batches(call.weights)) {
      if (!level.batches(call.x)) return leaf::matmul(call);
      check_matmul(call);
      return level.wrap(leaf::matmul({call.weights, level.unwrap(call.x), call.columns}),
                        with_last(call.x, call.columns));
    }
  }
  return composed_matmul(call);
}

TORCH_LIBRARY_IMPL(torchq, FuncTorchBatched, m) {
  m.impl("_linear", TORCHQ_FLAT(linear));
  m.impl("_matmul", TORCHQ_FLAT(matmul));
  m.impl("_quantize", TORCHQ_FLAT(map<Op::Quantize>));
  m.impl("_dequantize", TORCHQ_FLAT(map<Op::Dequantize>));
  m.impl("_fake_quantize", TORCHQ_FLAT(map<Op::FakeQuantize>));
  m.impl("choose_qparams", TORCHQ_FLAT(choose_qparams));
  m.impl("_quantize_dynamic", TORCHQ_FLAT(quantize_dynamic));
  m.impl("_quantize_blocks", TORCHQ_FLAT(quantize_blocks));
  m.impl("_quantize_packed", TORCHQ_FLAT(quantize_packed));
  m.impl("_dequantize_packed", TORCHQ_FLAT(dequantize_packed));
  m.impl("_unpack", TORCH_FN(unpack));
}

}  // namespace
}  // namespace torchq::batching
