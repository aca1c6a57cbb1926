// The vector types of the instruction set being compiled. Arithmetic, comparisons and ?: are the
// compiler's own; each instruction set's header adds the rest:
//
//   load_raw, store_raw    integers of 8, 16 or 32 bits, widened to lanes or truncated from them
//   low_bytes              four vectors' low bytes, as one vector
//   join_bytes             the low bytes of two vectors' 16-bit halves, whose high bytes are zero
//   load_float16, store_float16
//   nearest_int            rounds to even; the low 16 bits of NaN's result are zero
//   bound                  clamps; NaN passes through
//   square_root
//   look_up                each lane's entry in a table of 16
//   evens, odds            alternate lanes of two vectors
//
// Where TORCHQ_X86 is defined, nearest_int gives INT32_MIN for NaN and on overflow, and there are:
//
//   fused_multiply_add
//   truncated_int          as nearest_int, but toward zero
//   saturated_words        two vectors as int16, in an order that saturated_bytes undoes
//   saturated_bytes        two of those as uint8
//   add_saturated, any     for Words
#pragma once

#include "core/half.h"

#ifdef __clang__
#define TORCHQ_SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TORCHQ_SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, Type{__VA_ARGS__})
#endif

namespace torchq::cpu::TORCHQ_ISA {

constexpr int kWidth = TORCHQ_VECTOR_BYTES / 4;

// The portable kernels serve only CPUs that have none of the other instruction sets. To shorten the
// build, their loops are unrolled and inlined only for the commonest dtypes.
#ifdef TORCHQ_PORTABLE
constexpr bool kUnrollsRareCases = false;
#define TORCHQ_INLINE_RARE_CASE TORCHQ_NOINLINE
#else
constexpr bool kUnrollsRareCases = true;
#define TORCHQ_INLINE_RARE_CASE TORCHQ_INLINE
#endif

typedef float F __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));
typedef int32_t I __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));
typedef uint32_t U __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));
typedef uint8_t Bytes __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));
typedef int16_t Words __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));
typedef uint16_t UnsignedWords __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));
typedef uint64_t Groups __attribute__((vector_size(TORCHQ_VECTOR_BYTES)));

// In place of a count: every lane. With a count below kWidth, the other lanes load as zero.
struct Whole {};

}  // namespace torchq::cpu::TORCHQ_ISA
