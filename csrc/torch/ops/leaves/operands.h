// Dense operands and fresh outputs on a Backend's device.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/strides.h>

#include "core/linear.h"
#include "torch/ops/checks.h"
#include "torch/ops/geometry.h"
#include "torch/ops/value_checks.h"

namespace torchq::leaves {

// Whether a tensor is in memory that the host can read. A Backend provides this.
using IsOnHost = bool (*)(const Tensor&);

inline bool is_cpu_tensor(const Tensor& tensor) { return tensor.is_cpu(); }

// Binds a tensor of one element, by value if the host can read it.
inline Parameter single_parameter(const Tensor& given, IsOnHost is_on_host) {
  return is_on_host(given) ? Parameter::number(only_value(given))
                           : Parameter::one_element(array_of(given));
}

// A call's parameters in the kernels' order, with the tensors that keep them alive.
class Bound {
 public:
  Bound(const Call& call, const Geometry& geometry, const QType& qtype, ScalarType precision,
        IsOnHost is_on_host)
      : parameters{qtype, precision == at::kDouble, {}} {
    bind_all(call, is_on_host,
             [&](const Tensor& given) { return geometry.in_kernel_order(given); });
  }

  // Binds the parameters of contiguous codes, for arithmetic in float32.
  Bound(const Call& call, const QType& qtype, IsOnHost is_on_host) : parameters{qtype, false, {}} {
    bind_all(call, is_on_host, [](const Tensor& given) { return given.contiguous(); });
  }

  Parameters parameters;

 private:
  template <class Order>
  void bind_all(const Call& call, IsOnHost is_on_host, Order in_kernel_order) {
    const auto bind = [&](const Tensor& given, Tensor& owner) {
      if (given.numel() == 1 && !parameters.qtype.is_k_quant)
        return single_parameter(given, is_on_host);
      owner = in_kernel_order(given);
      return Parameter::per_block(array_of(owner));
    };
    parameters.scale = bind(call.scale, scale_);
    // Other types accept a zero point too, but it has to be 0.
    if (is_given(call.zero_point) && parameters.qtype.is_integer()) {
      parameters.zero_point = bind(*call.zero_point, second_);
    }
    if (is_given(call.offset)) parameters.offset = bind(*call.offset, second_);
    if (is_given(call.tensor_scale)) parameters.tensor_scale = bind(*call.tensor_scale, second_);
    if (parameters.qtype.scaling == Scaling::StepsAndDrops) parameters.offset = parameters.scale;
  }

  Tensor scale_, second_;
};

inline int64_t extent_within(int64_t extent, int64_t size) {
  return extent == Blocks::kWhole ? size : lesser(extent, size);
}

// Describes contiguous codes to the linear and embedding kernels.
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
  // Any scale, offset or tensor scale can be decoded, including the NaN of a block that held one.
  if (op != Op::Dequantize) {
    Backend::check_values(call.scale, Requirement::of_scale(qtype, precision));
    if (is_given(call.offset)) Backend::check_values(*call.offset, finite("offset", precision));
    if (is_given(call.tensor_scale)) {
      Backend::check_values(*call.tensor_scale, Requirement::of_tensor_scale(precision));
    }
  }
  if (!is_given(call.zero_point)) return;
  const auto requirement = Requirement::of_zero_point(qtype, call.zero_point->scalar_type());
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
