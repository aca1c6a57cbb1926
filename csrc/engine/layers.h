// Adds the layers around the products to a schedule.
#pragma once

#include "engine/value.h"

namespace torchq::cpu {

// Rounds floats or planes to codes. Without a calibrated Affine, each sample gets the one that
// `choose_qparams` would give it.
Value add_rounding(Schedule&, const Value& x, std::optional<Affine> calibrated);

// Rounds floats to blocks.
void add_block_rounding(Schedule&, const Value& x, const Value& blocks);

// Also rounds each row while it is in cache, if there are `blocks` to take it.
void add_layer_norm(Schedule&, const NormJob&, int64_t rows, const std::optional<Value>& blocks);

// x is floats or codes, and `filters` is as LayerKernels::depthwise takes it.
void add_depthwise(Schedule&, const Value& x, const Window&, const float* filters, const Finishing&,
                   const Value& output);

// The output has the form of x, and if that is codes, the same Affines.
void add_max_pool(Schedule&, const Value& x, const Window&, const Value& output);

}  // namespace torchq::cpu
