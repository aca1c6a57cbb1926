// Every layer kernel, for the instruction set whose matmul/plan.h was included before this one.
#pragma once

#include "kernels/cpu/layers/attention.h"
#include "kernels/cpu/layers/depthwise_and_pool.h"
#include "kernels/cpu/layers/float_linear.h"
#include "kernels/cpu/layers/im2col.h"
#include "kernels/cpu/layers/paged_attention.h"
#include "kernels/cpu/layers/quantize_input.h"
#include "kernels/cpu/layers/rnn_cell.h"
#include "kernels/cpu/layers/row_ops.h"
#include "kernels/cpu/layers/scans.h"
#include "kernels/cpu/layers/scores.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr LayerKernels kLayers = {
    extremes,          round,      round_planes, round_blocks, gather,     to_stored_order,
    recentre,          depthwise,  max_pool,     update_cell,  run_row_op, float_linear,
    short_convolution, delta_rule, state_space,  kAttention,   kScores};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
