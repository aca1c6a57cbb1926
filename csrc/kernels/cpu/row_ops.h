// The elementwise ops and reductions from which any norm, gate, rotation or router is made.
//
// An op goes over some rows. Each row has some *groups*, such as heads, of `count` floats. Truth
// values and indices are floats too.
#pragma once

#include "core/dtype.h"

namespace torchq::cpu {

// Each op, with its name in Python. Those before Add read only `a`.
// clang-format off
#define TORCHQ_ROW_OPS(X)                                                                      \
  X(Copy) X(Abs) X(Exp) X(Log) X(Sqrt) X(Rsqrt) X(Tanh) X(Sigmoid) X(Softplus) X(Erf)          \
  X(Gelu) X(GeluTanh) X(Silu) X(Hardswish)                                                     \
  X(Add) X(Sub) X(Mul) X(Div) X(Min) X(Max) X(Less) X(LessEqual) X(Equal)                      \
  X(MulAdd)     /* a * b + c */                                                                \
  X(Where)      /* a ? b : c */                                                                \
  X(Sum)        /* one float for each group: number * sum(a) */                                \
  X(SumSquares) /* number * sum(a * a) */                                                      \
  X(Greatest)   /* max(a) */                                                                   \
  X(LayerNorm)  /* normalizes each group, with `number` as its epsilon, then * b + c */        \
  X(TopK)       /* the places of the `limit` greatest of a, best first */                      \
  X(Gather)     /* a[b], where a has `limit` floats in a group */                              \
  X(Scatter)    /* result[b] = a, where the result has `limit` */                              \
  X(LookUp)     /* the row of `table` that a[0] names, which has `limit` rows */
// clang-format on

enum class RowOp : uint8_t {
#define TORCHQ_ENUMERATOR(name) name,
  TORCHQ_ROW_OPS(TORCHQ_ENUMERATOR)
#undef TORCHQ_ENUMERATOR
};

struct RowOperand {
  float* data;
  int64_t row_stride, group_stride;
  bool repeats;  // whether one float stands for its whole group
};

// An index beyond `limit` is held within it.
struct RowJob {
  RowOp op;
  int rows, groups, count, limit;
  float number;
  Array table;
  RowOperand result, a, b, c;
};

// output[rows][outputs] = input[rows][columns] * weights[outputs][columns]ᵀ + bias
struct FloatLinearJob {
  const float* input;
  Array weights, bias;
  float* output;
  int64_t rows, outputs, columns, output_stride;
};

}  // namespace torchq::cpu
