// Every kernel, for the instruction set whose simd/ header was included before this one.
#pragma once

#include "core/division.h"
#include "core/packing.h"
#include "cpu/kernels.h"
#include "cpu/kernels/backward.h"
#include "cpu/kernels/choose.h"
#include "cpu/kernels/interval_check.h"
#include "cpu/kernels/look_up.h"
#include "cpu/kernels/map.h"
#include "cpu/kernels/pool.h"
#include "cpu/kernels/quantize_range.h"
#include "cpu/kernels/search.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr Kernels kKernels = {map,         choose,         choose_from_partials, backward,
                              pack,        quantize_range, look_up_rows,         pool_rows,
                              search_rows, first_outside};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
