// The ops of kernels/cpu/row_ops.h.
#pragma once

#include "kernels/cpu/layers/activations.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// One group of an operand. A float that repeats becomes a vector that is read again and again, so
// that one loop serves both cases.
class GroupOperand {
 public:
  TORCHQ_INLINE GroupOperand(const RowOperand& operand, int row, int group, F& spare)
      : data(operand.data + row * operand.row_stride + group * operand.group_stride),
        mask_(operand.repeats ? 0 : -1) {
    if (operand.repeats) spare = splat(*data), data = reinterpret_cast<float*>(&spare);
  }

  template <class Count>
  TORCHQ_INLINE F operator()(int64_t i, Count lanes) const {
    return load(data + (i & mask_), lanes);
  }
  TORCHQ_INLINE float operator[](int64_t i) const { return data[i & mask_]; }

  const float* data;

 private:
  const int64_t mask_;
};

// Calls visit(result, a, b, c) for each group. Operands that the op lacks are given as `a`.
template <int operands, class Visit>
TORCHQ_NOINLINE void for_each_group(const RowJob& given, Visit visit) {
  const RowJob job = given;
  for (int row = 0; row < job.rows; ++row) {
    for (int group = 0; group < job.groups; ++group) {
      F spare[3];
      const GroupOperand a(job.a, row, group, spare[0]);
      visit(job.result.data + row * job.result.row_stride + group * job.result.group_stride, a,
            operands > 1 ? GroupOperand(job.b, row, group, spare[1]) : a,
            operands > 2 ? GroupOperand(job.c, row, group, spare[2]) : a);
    }
  }
}

template <int operands, class Function>
TORCHQ_INLINE void map_groups(const RowJob& job, Function function) {
  for_each_group<operands>(
      job, [=, count = job.count](float* result, auto a, auto b, auto c) TORCHQ_INLINE_LAMBDA {
        for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
          store(result + i, function(a(i, lanes), b(i, lanes), c(i, lanes)), lanes);
        });
      });
}

template <class Term>
TORCHQ_INLINE float sum_of(int count, Term term) {
  F sums[4] = {};
  int i = 0;
  for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) sums[v] += term(i + v * kWidth, Whole{});
  }
  for_each_vector(i, count, [&](int j, auto lanes) TORCHQ_INLINE_LAMBDA {
    sums[0] += first_lanes(term(j, lanes), lanes);
  });
  return across_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), Add{})[0];
}

// The variance comes from a second pass, which keeps it exact for any mean.
TORCHQ_INLINE void normalize(int count, float epsilon, const GroupOperand& x,
                             const GroupOperand& weight, const GroupOperand& bias, float* result) {
  const float mean = sum_of(count, x) / count;
  const float squares = sum_of(count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    const F deviation = x(i, lanes) - mean;
    return deviation * deviation;
  });
  const float factor = 1 / __builtin_sqrtf(squares / count + epsilon);
  for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    store(result + i, multiply_add((x(i, lanes) - mean) * factor, weight(i, lanes), bias(i, lanes)),
          lanes);
  });
}

// As in torch, NaN is greater than any number.
TORCHQ_INLINE bool ranks_above(float a, float b) { return a > b || (a != a && b == b); }

TORCHQ_INLINE void find_greatest(const GroupOperand& scores, int count, int wanted, float* places) {
  for (int i = 0; i < count; ++i) {
    int rank = lesser(i, wanted);
    for (; rank > 0 && ranks_above(scores[i], scores[places[rank - 1]]); --rank) {
      if (rank < wanted) places[rank] = places[rank - 1];
    }
    if (rank < wanted) places[rank] = i;
  }
}

TORCHQ_INLINE int64_t index_within(float index, int limit) {
  return index > 0 ? lesser<float>(index, limit - 1) : 0;
}

#define TORCHQ_MAP(operands, ...)                                                \
  return map_groups<operands>(                                                   \
      job, [&]([[maybe_unused]] F a, [[maybe_unused]] F b, [[maybe_unused]] F c) \
               TORCHQ_INLINE_LAMBDA { return __VA_ARGS__; })
#define TORCHQ_EACH_GROUP(operands, ...)                                                \
  return for_each_group<operands>(                                                      \
      job, [=](float* result, auto a, [[maybe_unused]] auto b, [[maybe_unused]] auto c) \
               TORCHQ_INLINE_LAMBDA { __VA_ARGS__; })

void run_row_op(const RowJob& job) {
  const int count = job.count, limit = job.limit;
  const float number = job.number;
  // clang-format off
  switch (job.op) {
    case RowOp::Copy: TORCHQ_MAP(1, a);
    case RowOp::Abs: TORCHQ_MAP(1, magnitude_of(a));
    case RowOp::Exp: TORCHQ_MAP(1, unbounded_exponential(a));
    case RowOp::Log: TORCHQ_MAP(1, logarithm(a));
    case RowOp::Sqrt: TORCHQ_MAP(1, square_root(a));
    case RowOp::Rsqrt: TORCHQ_MAP(1, 1 / square_root(a));
    case RowOp::Tanh: TORCHQ_MAP(1, hyperbolic_tangent(a));
    // A router may count on a sigmoid of minus infinity being 0.
    case RowOp::Sigmoid: TORCHQ_MAP(1, a < -87 ? F{} : sigmoid(a));
    case RowOp::Softplus: TORCHQ_MAP(1, softplus(a));
    case RowOp::Erf: TORCHQ_MAP(1, error_function(a));
    case RowOp::Gelu: TORCHQ_MAP(1, activate<Activation::Gelu>(a));
    case RowOp::GeluTanh: TORCHQ_MAP(1, activate<Activation::GeluTanh>(a));
    case RowOp::Silu: TORCHQ_MAP(1, activate<Activation::Silu>(a));
    case RowOp::Hardswish: TORCHQ_MAP(1, activate<Activation::Hardswish>(a));
    case RowOp::Add: TORCHQ_MAP(2, a + b);
    case RowOp::Sub: TORCHQ_MAP(2, a - b);
    case RowOp::Mul: TORCHQ_MAP(2, a * b);
    case RowOp::Div: TORCHQ_MAP(2, a / b);
    case RowOp::Min: TORCHQ_MAP(2, ((a < b) | (a != a)) ? a : b);
    case RowOp::Max: TORCHQ_MAP(2, ((a > b) | (a != a)) ? a : b);
    case RowOp::Less: TORCHQ_MAP(2, a < b ? splat(1.0f) : F{});
    case RowOp::LessEqual: TORCHQ_MAP(2, a <= b ? splat(1.0f) : F{});
    case RowOp::Equal: TORCHQ_MAP(2, a == b ? splat(1.0f) : F{});
    case RowOp::MulAdd: TORCHQ_MAP(3, multiply_add(a, b, c));
    case RowOp::Where: TORCHQ_MAP(3, a != 0 ? b : c);
    case RowOp::Sum: TORCHQ_EACH_GROUP(1, *result = number * sum_of(count, a));
    case RowOp::SumSquares:
      TORCHQ_EACH_GROUP(1, *result = number * sum_of(count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        return a(i, lanes) * a(i, lanes);
      }));
    case RowOp::Greatest: TORCHQ_EACH_GROUP(1, find_greatest(a, count, 1, result), *result = a[*result]);
    case RowOp::LayerNorm: TORCHQ_EACH_GROUP(3, normalize(count, number, a, b, c, result));
    case RowOp::TopK: TORCHQ_EACH_GROUP(1, find_greatest(a, count, limit, result));
    case RowOp::Gather: TORCHQ_EACH_GROUP(2, for (int i = 0; i < count; ++i) result[i] = a[index_within(b[i], limit)]);
    case RowOp::Scatter: TORCHQ_EACH_GROUP(2, for (int i = 0; i < count; ++i) result[index_within(b[i], limit)] = a[i]);
    case RowOp::LookUp: {
      const Array table = job.table;
      TORCHQ_EACH_GROUP(1, read(table + index_within(a[0], limit) * count, count, result));
    }
  }
  // clang-format on
}

#undef TORCHQ_MAP
#undef TORCHQ_EACH_GROUP

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
