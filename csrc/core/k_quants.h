// llama.cpp's k-quants and its two types with uneven levels. Their codes are packed as any others.
//
// A row is *super-blocks* of 256 weights. Each block's scale is a small count of *steps*, and its
// offset a count of *drops*. A super-block has a float16 *factor* for each of those:
//
//   weight = level * (steps * step factor) - drops * drop factor
//
// `scale` holds each block's counts, with any drops in the upper half of its bits. `tensor_scale`
// is [rows][super-blocks * factors]. Every product above is exact in float32.
//
// iq4_nl has the levels of iq4_xs, but a plain float16 scale for each block of 32.
#pragma once

#include "core/qtype.h"

namespace torchq {

constexpr int kSuperBlock = 256;

constexpr QType k_quant(QType element, Scaling scaling, int block) {
  element.is_k_quant = true;
  return scaled(element, scaling, block);
}

constexpr QType uneven(const char* name) {
  QType qtype = tabulated(name, kIq4Table);
  qtype.has_integer_levels = true;
  return qtype;
}

// They are not among kQTypes, since only the ops on a stored matrix take them.
inline constexpr QType kKQuants[] = {
    k_quant({"q2_k", 2, false}, Scaling::StepsAndDrops, 16),
    k_quant({"q3_k", 3, true}, Scaling::Steps, 16),
    k_quant({"q4_k", 4, false}, Scaling::StepsAndDrops, 32),
    k_quant({"q5_k", 5, false}, Scaling::StepsAndDrops, 32),
    k_quant({"q6_k", 6, true}, Scaling::Steps, 16),
    k_quant(uneven("iq4_xs"), Scaling::Steps, 32),
    k_quant(uneven("iq4_nl"), Scaling::Real, 0),
};

TORCHQ_INLINE int factors_in_super_block(const QType& qtype) {
  return qtype.scaling == Scaling::StepsAndDrops ? 2 : qtype.scaling == Scaling::Steps;
}

// How far up the drops lie. Blocks of 16 have a nibble for each count, and blocks of 32 a byte.
TORCHQ_INLINE int drop_shift(const QType& qtype) { return qtype.block / 4; }

}  // namespace torchq
