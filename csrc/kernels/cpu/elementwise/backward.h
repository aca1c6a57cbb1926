// The fused backward pass: the input's gradient and both parameters' sums from one read.
//
// A block's sums run in 16 lanes on every instruction set, so that they round alike.
#pragma once

#include "kernels/cpu/elementwise/float64.h"
#include "kernels/cpu/elementwise/fold.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

struct Plus {
  template <class V>
  TORCHQ_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

// Rows of any floating dtype, or also of any integer one if they `hold_codes`. The branch is
// predictable and hides behind the division.
template <bool hold_codes>
struct AnyRow {
  Array array;

  template <class Count>
  TORCHQ_INLINE_RARE_CASE F get(int i, Count count) const {
    const auto typed = [&](const auto* data) TORCHQ_INLINE_LAMBDA { return load(data + i, count); };
    if constexpr (hold_codes) {
      return as_codes(array, typed);
    } else {
      return as_values(array, typed);
    }
  }

  template <class Count>
  TORCHQ_INLINE_RARE_CASE void set(int i, F value, Count count) const {
    as_values(array, [&](auto* data) TORCHQ_INLINE_LAMBDA { store(data + i, value, count); });
  }

  TORCHQ_INLINE void fetch(int i) const { prefetch<1>((array + i).data, kPrefetchBytes); }
};

template <class T>
struct TypedRow {
  Array array;

  template <class Count>
  TORCHQ_INLINE F get(int i, Count count) const {
    return load(static_cast<const T*>(array.data) + i, count);
  }

  template <class Count>
  TORCHQ_INLINE void set(int i, F value, Count count) const {
    store(static_cast<T*>(array.data) + i, value, count);
  }

  TORCHQ_INLINE void fetch(int i) const {
    prefetch<1>(static_cast<const T*>(array.data) + i, kPrefetchBytes);
  }
};

struct Sums {
  Accumulator<float> scale, shift;

  TORCHQ_INLINE void add(int lane, F for_scale, F for_shift) {
    scale.add(lane, for_scale, Plus{});
    shift.add(lane, for_shift, Plus{});
  }
};

template <Op op, bool integer, bool has_offset, class InputRow, class GradRow = InputRow>
void backward_row(const BackwardJob& job, const Grid& grid, const Strip& strip, int64_t first,
                  int columns, Sums& sums) {
  const InputRow input{job.input + first};
  const GradRow grad{job.grad + first};
  const GradRow grad_input{job.grad_input.data ? job.grad_input + first : Array{}};
  const float qmin = job.parameters.qtype.qmin(), qmax = job.parameters.qtype.qmax();
  const AnyLevels<Memory> levels(job.parameters.qtype);
  const auto shares = [&](int i, auto count, const Lanes& lanes) TORCHQ_INLINE_LAMBDA {
    const F x = input.get(i, count);
    const F operand = op == Op::Dequantize ? x - lanes.zero_point
                                           : (has_offset ? x - lanes.offset : x) / lanes.scale;
    const auto share = straight_through<op>(
        grad.get(i, count), operand, lanes.scale,
        grid_of<integer>(levels, qmin - lanes.zero_point, qmax - lanes.zero_point), has_offset);
    if (grad_input.array.data) grad_input.set(i, share.input, count);
    return share;
  };

  if (strip.spread) {
    return for_each_vector(0, columns, [&](int i, auto count) TORCHQ_INLINE_LAMBDA {
      const auto share = shares(i, count, grid.of_columns(i));
      sums.add(i, first_lanes(share.scale, count), first_lanes(share.shift, count));
    });
  }
  constexpr int kVectors = kWidestVector / kWidth;
  const int size = lesser<int64_t>(strip.block, columns);
  for (int block = 0, i = 0; i < columns; ++block) {
    Lanes lanes = grid.of_block(block);
    const int end = lesser(i + size, columns);
    F for_scale[kVectors] = {}, for_shift[kVectors] = {};
    for (; i + kWidestVector <= end; i += kWidestVector) {
      input.fetch(i);
      grad.fetch(i);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const auto share = shares(i + v * kWidth, Whole{}, lanes);
        for_scale[v] += share.scale;
        for_shift[v] += share.shift;
      }
    }
    const int lane = block * kWidestVector;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums.add(lane + v * kWidth, for_scale[v], for_shift[v]);
    for_each_vector(i, end, [&](int at, auto count) TORCHQ_INLINE_LAMBDA {
      const auto share = shares(at, count, lanes);
      sums.add(lane + at - i, first_lanes(share.scale, count), first_lanes(share.shift, count));
    });
    i = end;
  }
}

template <class T>
void write_sums(const BackwardJob& job, const Task& task, const T* scale, const T* shift) {
  const int64_t first = task.part * job.tiling.blocks() + task.strip.first;
  if (job.grad_scale.data) write(scale, task.strip.blocks, job.grad_scale + first);
  if (job.grad_shift.data) write(shift, task.strip.blocks, job.grad_shift + first);
}

using BackwardRow = void(const BackwardJob&, const Grid&, const Strip&, int64_t, int, Sums&);
using BackwardTile = void(const BackwardJob&, const Strip&, const Tile&, double*, double*);

void backward_task_wide(BackwardTile* kernel, const BackwardJob& job, Task& task) {
  double scale[kMaxSlots], shift[kMaxSlots];
  fill(scale, task.strip.blocks, 0.0);
  fill(shift, task.strip.blocks, 0.0);
  for (Tile tile; task.next(tile);) kernel(job, task.strip, tile, scale, shift);
  write_sums(job, task, scale, shift);
}

void backward_task(BackwardRow* row, const BackwardJob& job, const Grid& grid, Task& task) {
  const Strip& strip = task.strip;
  Sums sums;
  sums.scale.clear(strip, kWidestVector);
  sums.shift.clear(strip, kWidestVector);
  for (Tile tile; task.next(tile);) {
    for (int r = 0; r < tile.rows; ++r) {
      row(job, grid, strip, tile.offset + r * tile.row_stride, tile.columns, sums);
    }
  }
  if (job.grad_scale.data) sums.scale.fold<F>(strip, kWidestVector, Plus{});
  if (job.grad_shift.data) sums.shift.fold<F>(strip, kWidestVector, Plus{});
  write_sums(job, task, sums.scale.lanes, sums.shift.lanes);
}

template <Op op, bool integer, bool has_offset>
BackwardRow* row_kernel_for(const BackwardJob& job) {
  const auto both = [&](Dtype dtype) {
    return job.input.dtype == dtype && job.grad.dtype == dtype;
  };
  if (both(Dtype::F32)) return backward_row<op, integer, has_offset, TypedRow<float>>;
  if (both(Dtype::BF16)) return backward_row<op, integer, has_offset, TypedRow<BFloat16>>;
  return backward_row<op, integer, has_offset, AnyRow<op == Op::Dequantize>, AnyRow<false>>;
}

// The two kernels that depend on the op and the kind of type. The rest is compiled only once.
struct BackwardKernels {
  BackwardRow* vectors;
  BackwardTile* wide;
};

template <Op op, bool integer>
BackwardKernels kernels_for(const BackwardJob& job) {
  return {job.parameters.offset.is_given ? row_kernel_for<op, integer, integer>(job)
                                         : row_kernel_for<op, integer, false>(job),
          job.parameters.float64 ? backward_wide<op, integer, double>
                                 : backward_wide<op, integer, float>};
}

BackwardKernels kernels_for(const BackwardJob& job) {
  const bool integer = job.parameters.qtype.is_integer();
  if (job.op == Op::Dequantize) return kernels_for<Op::Dequantize, true>(job);
  if (job.op == Op::Quantize) {
    return integer ? kernels_for<Op::Quantize, true>(job) : kernels_for<Op::Quantize, false>(job);
  }
  return integer ? kernels_for<Op::FakeQuantize, true>(job)
                 : kernels_for<Op::FakeQuantize, false>(job);
}

void backward(const BackwardJob& job, int64_t first, int64_t end) {
  const BackwardKernels chosen = kernels_for(job);
  const bool wide = job.parameters.float64 || !fits_float32(job.input.dtype) ||
                    !fits_float32(job.grad.dtype) ||
                    (job.op != Op::Dequantize && job.parameters.qtype.bits > 16);
  // True division needs no reciprocal, and is exact for any scale.
  Grid grid(job.parameters, nullptr, job.input.dtype, Grid::Use::Decode);
  for (int64_t index = first; index < end; ++index) {
    Task task(job.tiling, index);
    if (!wide) grid.prepare(task.strip);
    if (wide || !grid.ordinary()) {
      backward_task_wide(chosen.wide, job, task);
    } else {
      backward_task(chosen.vectors, job, grid, task);
    }
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
