// The arguments that the ops share, and typed calls to the leaves through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <array>
#include <optional>
#include <string_view>
#include <tuple>

#include "core/arithmetic.h"

namespace torchq {

using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Axis = std::optional<int64_t>;
using BlockSize = at::OptionalIntArrayRef;
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;
// Which of the input, the scale and the second parameter need a gradient.
using Wanted = std::array<bool, 3>;

inline const OptionalTensor kAbsent;

inline bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

struct Scheme {
  std::string_view qtype;
  Axis axis = {};
  BlockSize block_size = {};
};

struct OwnedCall;

// The operands of quantize, dequantize or fake_quantize, all borrowed. At most one of `zero_point`,
// `offset` and `tensor_scale` is given. With a seed, rounding is stochastic.
struct Call {
  const Tensor& input;
  const Tensor& scale;
  Scheme scheme;
  const OptionalTensor& zero_point = kAbsent;
  const OptionalTensor& offset = kAbsent;
  const OptionalTensor& tensor_scale = kAbsent;
  const OptionalTensor& seed = kAbsent;

  // Whichever of the zero point, the offset and the tensor scale is given, for code that treats
  // them alike.
  const OptionalTensor& second_parameter() const {
    return offset ? offset : tensor_scale ? tensor_scale : zero_point;
  }

  // The same parameters for another input, rounding to nearest.
  Call with_input(const Tensor& other) const {
    return {other, scale, scheme, zero_point, offset, tensor_scale};
  }

  // A call on another input, in which change(parameter) takes the place of each parameter. A
  // rotated matrix keeps its columns' scales.
  OwnedCall transformed(Tensor other, c10::function_ref<Tensor(const Tensor&)> change) const;
};

// Keeps a call's tensors alive. Its scheme is still borrowed.
struct OwnedCall {
  Tensor input, scale;
  Scheme scheme;
  OptionalTensor zero_point, offset, tensor_scale, seed;

  operator Call() const { return {input, scale, scheme, zero_point, offset, tensor_scale, seed}; }
};

// The leaves' schemas are released and can't change. They have a single argument, `zero_point`, for
// the second parameter: it holds an offset if `offsets` is set, and any tensor scale.
// This gives it its own name, and torch/ops/leaf_handle.h goes the other way.
Call call_from_schema(const Tensor& input, const Tensor& scale, const OptionalTensor& second,
                      const Scheme& scheme, bool offsets, const OptionalTensor& seed = kAbsent);

// Adapts a function that takes its arguments as a struct to the flat argument list of a schema. Any
// other function is left as it is.
template <auto function>
struct Flat {
  static constexpr auto call = function;
};

template <class Result, class... Rest, Result (*function)(const Call&, Rest...)>
struct Flat<function> {
  static Result call(const Tensor& input, const Tensor& scale, const OptionalTensor& second,
                     std::string_view qtype, Axis axis, BlockSize block_size, bool offsets,
                     const OptionalTensor& seed, Rest... rest) {
    return function(
        call_from_schema(input, scale, second, {qtype, axis, block_size}, offsets, seed), rest...);
  }
};

template <class Result, class... Rest, Result (*function)(const Tensor&, const Scheme&, Rest...)>
struct Flat<function> {
  static Result call(const Tensor& x, std::string_view qtype, Axis axis, BlockSize block_size,
                     Rest... rest) {
    return function(x, {qtype, axis, block_size}, rest...);
  }
};

#define TORCHQ_FLAT(...) TORCH_FN((::torchq::Flat<&__VA_ARGS__>::call))

const char* name_of(Op op);
Op op_named(std::string_view name);

namespace leaf {

Tensor map(Op op, const Call& call, ScalarType dtype, bool check);
void map_into(Op op, const Call& call, const Tensor& out);
TensorTriple backward(Op op, const Call& call, const Tensor& grad, Wanted wanted);
TensorTriple fused_backward(Op op, const Call& call, const Tensor& grad, Wanted wanted);
TensorPair choose_qparams(const Tensor& x, const Scheme& scheme, bool symmetric);
TensorTriple quantize_dynamic(const Tensor& x, const Scheme& scheme, bool symmetric, bool packed);
Tensor quantize_packed(const Call& call, bool check);
Tensor dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype);
Tensor unpack(const Tensor& packed, std::string_view qtype, c10::SymIntArrayRef size);

}  // namespace leaf
}  // namespace torchq
