// Every layer kernel, for the instruction set whose matmul/plan.h was included before this one.
#pragma once

#include "kernels/cpu/layers/attention.h"
#include "kernels/cpu/layers/depthwise_and_pool.h"
#include "kernels/cpu/layers/experts.h"
#include "kernels/cpu/layers/gated_mlp.h"
#include "kernels/cpu/layers/im2col.h"
#include "kernels/cpu/layers/norm.h"
#include "kernels/cpu/layers/paged_attention.h"
#include "kernels/cpu/layers/quantize_input.h"
#include "kernels/cpu/layers/rnn_cell.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr LayerKernels kLayers = {
    extremes,          round,           round_planes, round_blocks, gather,
    to_stored_order,   recentre,        depthwise,    max_pool,     layer_norm,
    update_cell, kAttention, rms_norm, gate, clamp_and_gate, multiply_floats, add_scaled};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
