#include "torch/ops/rotated.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <cmath>

#include "core/rotated.h"
#include "torch/ops/leaf_handle.h"
#include "torch/ops/recording.h"

namespace torchq {
namespace {

const Trellis& check_codes(const Tensor& codes, std::string_view name, int64_t columns) {
  const QType& qtype = matrix_qtype_named(name);
  TORCH_CHECK(qtype.is_rotated() && codes.dim() == 2, "torchq: expected a rotated matrix");
  check_packed(codes, qtype, {codes.sym_size(0), qtype.stored_codes(columns)});
  return trellis_of(qtype.bits);
}

// Takes [rows][planes][places], and gives [rows][chains][places].
Tensor fields_of(const Tensor& planes, int bits) {
  std::vector<Tensor> fields;
  for (int shift = 0; shift < 8; shift += bits)
    fields.push_back(planes.bitwise_right_shift(shift).bitwise_and_((1 << bits) - 1));
  return at::cat(fields, 1);
}

Tensor trellis_levels(const Tensor& packed, std::string_view name, int64_t columns) {
  const Trellis& trellis = check_codes(packed, name, columns);
  const int64_t length = ceil_div(columns, trellis.chains());
  const Tensor planes = packed.unflatten(1, {1 + trellis.high_planes(), length});
  const Tensor codes = fields_of(planes.narrow(1, 0, 1), trellis.low_bits());
  if (trellis.high_bits())
    codes.add_(fields_of(planes.slice(1, 1), trellis.high_bits()), 1 << trellis.low_bits());
  const Tensor lowest = at::constant_pad_nd(codes.bitwise_and(1), {4, 0});
  const auto earlier = [&](int back) { return lowest.narrow(2, 4 - back, length); };
  const Tensor indices =
      codes.bitwise_xor(earlier(1)).bitwise_xor(earlier(4)).add(earlier(2), trellis.count());
  const Tensor table = at::empty({2 * trellis.count()}, at::kShort);
  int16_t* const levels = table.mutable_data_ptr<int16_t>();
  for (int i = 0; i < trellis.count(); ++i)
    levels[i] = trellis.level_at(i), levels[i + trellis.count()] = -levels[i];
  const Tensor wanted = indices.flatten(1).narrow(1, 0, columns).to(at::kInt);
  return table.to(packed.device()).index_select(0, wanted.flatten()).view_as(wanted);
}

Tensor trellis_levels_shape(const Tensor& packed, std::string_view name, int64_t columns) {
  check_codes(packed, name, columns);
  return packed.new_empty_symint({packed.sym_size(0), columns}, packed.options().dtype(at::kShort));
}

// `like` gives the device.
Tensor rotation_signs(const Tensor& like, int64_t count) {
  const Tensor signs = at::empty({count}, at::kChar);
  for (uint32_t place = 0; place < count; ++place)
    signs.mutable_data_ptr<int8_t>()[place] = flips_sign(place) ? -1 : 1;
  return signs.to(like.device());
}

Tensor rotation_signs_shape(const Tensor& like, int64_t count) {
  return like.new_empty({count}, like.options().dtype(at::kChar));
}

// It rounds as the CPU's kernel does.
Tensor hadamard(Tensor x, int64_t size) {
  x = x.mul(x.scalar_type() == at::kDouble ? 1 / std::sqrt(double(size))
                                           : 1 / std::sqrt(float(size)));
  for (int64_t distance = 1; distance < size; distance *= 2) {
    const std::vector<Tensor> halves =
        x.unflatten(-1, {size / distance / 2, 2, distance}).unbind(-2);
    x = at::stack({halves[0].add(halves[1]), halves[0].sub(halves[1])}, -2).flatten(-3);
  }
  return x;
}

Tensor composed_rotation(Tensor x, bool is_inverse) {
  static constinit leaf::Handle<Tensor(const Tensor&, int64_t)> signs_for(
      "torchq::_rotation_signs");
  const int64_t columns = x.sym_size(-1).guard_int(__FILE__, __LINE__);
  if (columns == 0) return x;
  const int64_t size = transform_size(columns), rest = columns - size;
  if (rest == 0) return hadamard(x, size);
  const auto first_turned = [&](const Tensor& all) {
    return at::cat({hadamard(all.narrow(-1, 0, size), size), all.narrow(-1, size, rest)}, -1);
  };
  const auto pairs_mixed = [&](const Tensor& all) {
    const Tensor pairs =
        hadamard(at::stack({all.narrow(-1, 0, rest), all.narrow(-1, size, rest)}, -1), 2);
    return at::cat({pairs.select(-1, 0), all.narrow(-1, rest, size - rest), pairs.select(-1, 1)},
                   -1);
  };
  const Tensor signs = signs_for->call(x.new_empty({0}, x.options().dtype(at::kChar)), size);
  x = is_inverse ? pairs_mixed(x) : first_turned(x);
  const Tensor last = x.narrow(-1, rest, size);
  x = at::cat({x.narrow(-1, 0, rest),
               is_inverse ? hadamard(last, size).mul(signs) : hadamard(last.mul(signs), size)},
              -1);
  return is_inverse ? first_turned(x) : pairs_mixed(x);
}

ScalarType precision_for(ScalarType dtype) { return dtype == at::kDouble ? dtype : at::kFloat; }

Tensor levels_of(const Call& weights, const c10::SymInt& columns, ScalarType dtype) {
  static constinit leaf::Handle<Tensor(const Tensor&, std::string_view, int64_t)> levels(
      "torchq::_trellis_levels");
  return levels->call(weights.input, weights.scheme.qtype, columns.guard_int(__FILE__, __LINE__))
      .to(precision_for(dtype));
}

TORCH_LIBRARY_IMPL(torchq, CompositeExplicitAutograd, m) {
  m.impl("_trellis_levels", trellis_levels);
  m.impl("_rotation_signs", rotation_signs);
}

TORCH_LIBRARY_IMPL(torchq, Meta, m) {
  m.impl("_trellis_levels", trellis_levels_shape);
  m.impl("_rotation_signs", rotation_signs_shape);
}

TORCH_LIBRARY_IMPL(torchq, CompositeImplicitAutograd, m) { m.impl("_rotate", rotated_rows); }

}  // namespace

Checked check_rotated(const Call& weights, const QType& qtype, c10::SymIntArrayRef size) {
  check_codes(weights.input, qtype.name, size[1].guard_int(__FILE__, __LINE__));
  TORCH_CHECK(
      weights.scheme.axis == 0 && !weights.scheme.block_size && is_given(weights.tensor_scale) &&
          !is_given(weights.zero_point) && !is_given(weights.offset),
      "torchq: ", qtype.name,
      " takes axis=0, a scale for each row and a tensor_scale for each column, and no more");
  const auto check_scales = [&](const char* name, const Tensor& scales, const c10::SymInt& count) {
    check_floating(name, scales.scalar_type());
    check_device(name, scales, weights.input);
    TORCH_CHECK(
        scales.dim() == 1 && scales.sym_size(0).sym_eq(count).expect_true(__FILE__, __LINE__),
        "torchq: ", name, " must have shape [", count, "] for ", qtype.name, " of shape ", size,
        ", but has shape ", scales.sym_sizes());
  };
  check_scales("scale", weights.scale, size[0]);
  check_scales("tensor_scale", *weights.tensor_scale, size[1]);
  return {qtype, Blocks(weights.scheme, 2)};
}

Tensor rotated_rows(const Tensor& x, const OptionalTensor& scales) {
  static constinit leaf::Handle<Tensor(const Tensor&, const OptionalTensor&)> kernel(
      "torchq::_rotate_on_cpu");
  const Tensor wide = x.to(precision_for(x.scalar_type()));
  const auto suits_kernel = [](const Tensor& each) {
    return each.is_cpu() && each.scalar_type() != at::kDouble && !is_recording(each) &&
           !at::isTensorSubclassLike(each);
  };
  if (suits_kernel(wide) && (!is_given(scales) || suits_kernel(*scales)))
    return kernel->call(wide, scales);
  return composed_rotation(is_given(scales) ? wide.mul(scales->to(wide.scalar_type())) : wide,
                           false);
}

Tensor scaled_levels(const Call& weights, const c10::SymInt& columns, ScalarType dtype) {
  return levels_of(weights, columns, dtype)
      .mul(weights.scale.to(precision_for(dtype)).unsqueeze(1));
}

Tensor decoded_rotated(const Call& weights, const c10::SymInt& columns, ScalarType dtype) {
  const ScalarType precision = precision_for(dtype);
  return composed_rotation(levels_of(weights, columns, dtype), true)
      .mul(weights.scale.to(precision).unsqueeze(1))
      .mul(weights.tensor_scale->to(precision))
      .to(dtype);
}

}  // namespace torchq
