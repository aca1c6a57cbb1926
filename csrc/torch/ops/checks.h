// Checks of dtypes, shapes and devices. They read no data, so every device and Meta share them.
#pragma once

#include "torch/ops/blocks.h"
#include "torch/ops/types.h"

namespace torchq {

// The qtype and the blocks of a scheme that has passed its checks.
struct Checked {
  const QType& qtype;
  Blocks blocks;
};

inline bool is_single(const Tensor& tensor) {
  const c10::SymInt count = tensor.sym_numel();
  // A symbolic comparison is a call into libtorch, which shows in the time of a small op.
  if (const auto known = count.maybe_as_int()) return *known == 1;
  return TORCH_GUARD_OR_FALSE(count.sym_eq(1));
}

void check_floating(const char* name, ScalarType dtype);
void check_device(const char* name, const Tensor& parameter, const Tensor& input);
void check_result_codes(ScalarType dtype, const QType& qtype);
void check_takes_tensor_scale(const QType& qtype);
// Raises for a block format, whose scales are bytes and have ops of their own.
void check_real_scales(const QType& qtype);
Checked check_parameters(const Call& call, c10::SymIntArrayRef size);

Checked check_choice(const Tensor& x, const Scheme& scheme, bool symmetric);

// In these, `dtype` is the dtype of the result.
Checked check_map(Op op, const Call& call, ScalarType dtype);
Checked check_map_into(Op op, const Call& call, const Tensor& out);
Checked check_backward(Op op, const Call& call, const Tensor& grad, Wanted wanted);
Checked check_dequantize_packed(const Call& call, c10::SymIntArrayRef size, ScalarType dtype);

// The shape of the bytes that hold codes of this shape. Raises for a type that isn't packed.
c10::SymDimVector packed_shape(c10::SymIntArrayRef size, const QType& qtype);
c10::SymDimVector check_pack(const Tensor& codes, const QType& qtype);
void check_packed(const Tensor& packed, const QType& qtype, c10::SymIntArrayRef size);

}  // namespace torchq
