// Adds the layers around the products to a schedule.
#pragma once

#include <variant>

#include "core/linear.h"
#include "engine/rows.h"
#include "engine/value.h"

namespace torchq::cpu {

using Table = std::variant<WeightMatrix, Array>;

// The rows must be in range. Their values are rounded to the dtype.
void add_look_up(Schedule&, const Table&, std::vector<int64_t> rows, int64_t columns, Dtype,
                 float* output);

// Rounds floats or planes to codes. Without a calibrated Affine, each sample gets the one that
// `choose_qparams` would give it.
TORCHQ_EXPORT Value add_rounding(Schedule&, const Value& x, std::optional<Affine> calibrated);

void add_block_rounding(Schedule&, RowSource, const Value& blocks);

// Completes blocks that a product has written.
void add_row_sums(Schedule&, const Value& blocks);

void add_float_linear(Schedule&, const FloatLinearJob&);

// Writes the mean of each sample's pixels.
void add_mean(Schedule&, const Value& x, float* output);

// x is floats or codes, and `filters` is as LayerKernels::depthwise takes it.
TORCHQ_EXPORT void add_depthwise(Schedule&, const Value& x, const Window&, const float* filters,
                                 const Finishing&, const Value& output);

// The output has the form of x, and if that is codes, the same Affines.
void add_max_pool(Schedule&, const Value& x, const Window&, const Value& output);

}  // namespace torchq::cpu
