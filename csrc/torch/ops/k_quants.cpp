#include "torch/ops/k_quants.h"

#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include "core/k_quants.h"
#include "torch/ops/leaf_handle.h"

namespace torchq {
namespace {

int64_t block_of(const QType& qtype) { return qtype.block ? qtype.block : 32; }

ScalarType scale_dtype_of(const QType& qtype) {
  if (qtype.scaling == Scaling::Real) return at::kHalf;
  return qtype.scaling == Scaling::Steps ? at::kChar : qtype.block == 16 ? at::kByte : at::kShort;
}

// `like` gives the device.
Tensor uneven_levels(const Tensor& like) {
  return at::tensor(at::ArrayRef<float>(kLevelTables.at[kIq4Table].level)).to(like.device());
}

Tensor uneven_levels_shape(const Tensor& like) {
  return like.new_empty({16}, like.options().dtype(at::kFloat));
}

Tensor levels_of(const Tensor& packed, const QType& qtype, const c10::SymInt& columns) {
  static constinit leaf::Handle<Tensor(const Tensor&)> table("torchq::_uneven_levels");
  const std::string element = c10::str(qtype.is_signed ? "int" : "uint", qtype.bits);
  const Tensor codes = leaf::unpack(packed, element, {packed.sym_size(0), columns});
  if (qtype.is_integer()) return codes.to(at::kFloat);
  return table->call(packed).index_select(0, codes.flatten().to(at::kInt)).view_as(codes);
}

TORCH_LIBRARY_IMPL(torchq, CompositeExplicitAutograd, m) {
  m.impl("_uneven_levels", uneven_levels);
}

TORCH_LIBRARY_IMPL(torchq, Meta, m) { m.impl("_uneven_levels", uneven_levels_shape); }

}  // namespace

Checked check_k_quant(const Call& weights, const QType& qtype, c10::SymIntArrayRef size) {
  const int64_t block = block_of(qtype), factors = factors_in_super_block(qtype);
  const int64_t unit = factors ? kSuperBlock : block;
  const int64_t columns = size[1].guard_int(__FILE__, __LINE__);
  TORCH_CHECK(columns % unit == 0, "torchq: ", qtype.name, " takes rows of a multiple of ", unit,
              " weights, but got ", columns);
  check_packed(weights.input, qtype, size);
  const Blocks blocks(weights.scheme, 2);
  TORCH_CHECK(blocks.extents()[0] == 1 && blocks.extents()[1] == block &&
                  is_given(weights.tensor_scale) == (factors > 0) &&
                  !is_given(weights.zero_point) && !is_given(weights.offset),
              "torchq: ", qtype.name, " takes block_size=", block, ", a scale",
              factors ? ", a tensor_scale" : "", " and no more");
  const auto check = [&](const char* name, const Tensor& given, ScalarType dtype, int64_t count) {
    check_device(name, given, weights.input);
    TORCH_CHECK(given.scalar_type() == dtype && given.dim() == 2 && given.sym_size(1) == count &&
                    given.sym_size(0).sym_eq(size[0]).expect_true(__FILE__, __LINE__),
                "torchq: ", name, " must be ", dtype_name(dtype), " of shape [", size[0], ", ",
                count, "] for ", qtype.name, " of shape ", size, ", but is ",
                dtype_name(given.scalar_type()), " of shape ", given.sym_sizes());
  };
  check("scale", weights.scale, scale_dtype_of(qtype), columns / block);
  if (factors) check("tensor_scale", *weights.tensor_scale, at::kHalf, columns / unit * factors);
  return {qtype, blocks};
}

Tensor decoded_k_quant(const Call& weights, const c10::SymInt& columns, ScalarType dtype) {
  const QType& qtype = matrix_qtype_named(weights.scheme.qtype);
  const int64_t block = block_of(qtype), factors = factors_in_super_block(qtype);
  const auto times_factor = [&](const Tensor& counts, int64_t which) {
    const Tensor factor = weights.tensor_scale->slice(1, which, {}, factors).to(at::kFloat);
    return factor.repeat_interleave(kSuperBlock / block, 1).mul(counts).unsqueeze(2);
  };
  const Tensor& scale = weights.scale;
  const Tensor levels = levels_of(weights.input, qtype, columns)
                            .unflatten_symint(1, {scale.sym_size(1), c10::SymInt(block)});
  const int shift = drop_shift(qtype);
  const Tensor values = factors == 0 ? levels.mul(scale.unsqueeze(2))
                        : factors == 1
                            ? levels.mul(times_factor(scale, 0))
                            : levels.mul(times_factor(scale.bitwise_and((1 << shift) - 1), 0))
                                  .sub(times_factor(scale.bitwise_right_shift(shift), 1));
  return values.flatten(1).to(dtype);
}

}  // namespace torchq
