// Every kernel, for the instruction set whose simd/ header was included before this one.
#pragma once

#include "core/division.h"
#include "core/packing.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/elementwise/backward.h"
#include "kernels/cpu/elementwise/choose_qparams.h"
#include "kernels/cpu/elementwise/embedding.h"
#include "kernels/cpu/elementwise/embedding_bag.h"
#include "kernels/cpu/elementwise/interval_check.h"
#include "kernels/cpu/elementwise/map.h"
#include "kernels/cpu/elementwise/quantize_range.h"
#include "kernels/cpu/elementwise/searches.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr Kernels kKernels = {map,          choose,         choose_from_partials, backward,
                              pack,         quantize_range, look_up_rows,         pool_rows,
                              search_clips, round_columns,  search_trellis,       first_outside};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
