// Every layer kernel, for the instruction set whose linear/plan.h was included before this one.
#pragma once

#include "cpu/layers/attention.h"
#include "cpu/layers/cached_attention.h"
#include "cpu/layers/cells.h"
#include "cpu/layers/gate.h"
#include "cpu/layers/norm.h"
#include "cpu/layers/patches.h"
#include "cpu/layers/rounding.h"
#include "cpu/layers/routing.h"
#include "cpu/layers/windows.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr LayerKernels kLayers = {
    extremes,          round,           round_planes, round_blocks, gather,
    to_stored_order,   recentre,        depthwise,    max_pool,     layer_norm,
    prepare_attention, attend,          update_cell,  rms_norm,     gate,
    clamp_and_gate,    multiply_floats, add_scaled,   write_cache,  read_cache,
    attend_to_cache,   join_parts};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
