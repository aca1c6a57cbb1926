// Dense operands and fresh outputs on a Backend's device.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/strides.h>

#include "core/linear.h"
#include "ops/checks.h"
#include "ops/geometry.h"
#include "ops/value_checks.h"

namespace torchq::leaves {

// A call's parameters in the kernels' order, with the tensors that keep them alive.
class Bound {
 public:
  Bound(const Call& call, const Geometry& geometry, const QType& qtype, ScalarType precision)
      : parameters{qtype, precision == at::kDouble, {}, {}} {
    bind_all(call, [&](const Tensor& given) { return geometry.in_kernel_order(given); });
  }

  // For contiguous codes, in float32.
  Bound(const Call& call, const QType& qtype) : parameters{qtype, false, {}, {}} {
    bind_all(call, [](const Tensor& given) { return given.contiguous(); });
  }

  Parameters parameters;

 private:
  template <class Order>
  void bind_all(const Call& call, Order in_kernel_order) {
    const QType& qtype = parameters.qtype;
    Parameters& p = parameters;
    const auto bind = [&](const Tensor& given, Tensor& owner, Array& array, double& shared,
                          bool& one) {
      if (given.numel() == 1 && given.is_cpu()) {
        shared = only_value(given);
        return;
      }
      one = given.numel() == 1;
      owner = one ? given : in_kernel_order(given);
      array = array_of(owner);
    };
    bind(call.scale, scale_, p.scale, p.shared_scale, p.one_scale);
    p.shared_zero_point = qtype.is_block_format();
    if (!call.has_zero_point() || !(qtype.is_integer() || qtype.is_block_format())) return;
    p.offsets = call.scheme.offsets;
    bind(*call.zero_point, zero_point_, p.zero_point, p.shared_zero_point, p.one_zero_point);
  }

  Tensor scale_, zero_point_;
};

inline int64_t extent_within(int64_t extent, int64_t size) {
  return extent == Blocks::kWhole ? size : lesser(extent, size);
}

// For contiguous codes.
inline WeightMatrix matrix_of(const Tensor& codes, int64_t columns, const Blocks& blocks,
                              const Bound& bound) {
  const int64_t rows = codes.size(0);
  return {static_cast<const uint8_t*>(codes.const_data_ptr()),
          rows,
          columns,
          extent_within(blocks.extents()[0], rows),
          extent_within(blocks.extents()[1], columns),
          bound.parameters};
}

template <class Backend>
void check_values(const Call& call, Op op, const QType& qtype, ScalarType precision) {
  if (op != Op::Dequantize)
    Backend::check_values(call.scale, Requirement::of_scale(qtype, precision));
  if (!call.has_zero_point()) return;
  const auto requirement = Requirement::of_zero_point(qtype, call.scheme.offsets, op,
                                                      call.zero_point->scalar_type(), precision);
  if (requirement) Backend::check_values(*call.zero_point, *requirement);
}

template <class Backend>
Tensor empty(at::IntArrayRef size, ScalarType dtype, const Tensor& on) {
  return Backend::empty(size, c10::contiguous_strides(size), dtype, on.device());
}

template <class Backend>
Tensor empty_laid_out_as(const Tensor& dense, ScalarType dtype) {
  return Backend::empty(dense.sizes(), dense.strides(), dtype, dense.device());
}

template <class Backend>
Tensor empty_packed(const Tensor& x, const QType& qtype) {
  const c10::SymDimVector shape = packed_shape(x.sym_sizes(), qtype);
  return empty<Backend>(c10::asIntArrayRefUnchecked(shape), at::kByte, x);
}

template <class Backend>
Tensor contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  // Ops that autograd passes through, such as choose_qparams, get here while it is recording.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return empty<Backend>(tensor.sizes(), tensor.scalar_type(), tensor).copy_(tensor);
}

template <class Backend>
Tensor dense(const Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() ? tensor : contiguous<Backend>(tensor);
}

inline bool same_layout(const Tensor& a, const Tensor& b) {
  return a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous());
}

inline Packing packing_of(at::IntArrayRef size) {
  return {c10::multiply_integers(size), size.empty() ? 1 : size.back()};
}

}  // namespace torchq::leaves
