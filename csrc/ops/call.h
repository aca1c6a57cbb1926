// The arguments that the ops share, and typed calls to the leaves through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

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
// Which of the input, the scale and the zero point need a gradient.
using Wanted = std::array<bool, 3>;

struct Scheme {
  std::string_view qtype;
  Axis axis;
  BlockSize block_size;
  bool offsets = false;  // the call's `zero_point` holds real-valued offsets
};

inline const OptionalTensor kNoSeed;

// Borrows everything. For a block format, `zero_point` is the tensor scale. With a seed, rounding
// is stochastic.
struct Call {
  const Tensor& input;
  const Tensor& scale;
  const OptionalTensor& zero_point;
  Scheme scheme;
  const OptionalTensor& seed = kNoSeed;

  bool has_seed() const { return seed.has_value() && seed->defined(); }
  bool has_zero_point() const { return zero_point.has_value() && zero_point->defined(); }
};

// Adapts `Result function(Call, Rest...)` to the flat argument list of a schema.
template <auto function>
struct Flat;

template <class Result, class... Rest, Result (*function)(const Call&, Rest...)>
struct Flat<function> {
  static Result call(const Tensor& input, const Tensor& scale, const OptionalTensor& zero_point,
                     std::string_view qtype, Axis axis, BlockSize block_size, bool offsets,
                     const OptionalTensor& seed, Rest... rest) {
    return function({input, scale, zero_point, {qtype, axis, block_size, offsets}, seed}, rest...);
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

template <class Signature>
auto find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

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
