// choose_qparams, and quantize_dynamic, which quantizes each strip while it is still in the cache.
#pragma once

#include "kernels/cpu/elementwise/map.h"
#include "kernels/cpu/elementwise/min_max.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <Sought sought>
void scan(Array input, Task task, int64_t lead, float* low, float* high) {
  RangeScan<sought> ranges(task.strip, input.dtype);
  for (Tile tile; task.next(tile);) {
    as_values(input + tile.offset, [&](const auto* values) {
      for (int r = 0; r < tile.rows; ++r)
        ranges.scan_row(values + r * tile.row_stride, tile.columns, lead);
    });
  }
  ranges.finish(low, high);
}

template <Sought sought>
void scan(Array input, Task task, int64_t /*lead*/, double* low, double* high) {
  fill(low, task.strip.blocks, 0.0);
  fill(high, task.strip.blocks, 0.0);
  for (Tile tile; task.next(tile);) {
    scan_wide<sought == Sought::FiniteMagnitude>(task.strip, tile, rows_of(input, tile), low, high);
  }
}

// The larger of two magnitudes, or NaN if either is.
template <class T>
TORCHQ_INLINE T larger_or_nan(T a, T b) {
  return b == b ? greater(a, b) : b;
}

template <class V, class T>
void write_zero_points(const QType& qtype, const T* __restrict low, const T* __restrict high,
                       T* __restrict scale, int count, T largest, Array to) {
  const V qmin = qtype.qmin(), qmax = qtype.qmax();
  const T levels = static_cast<T>(qmax - qmin);
  V zero_point[kMaxSlots];
  int may_overflow = 0;
  for (int i = 0; i < count; ++i) {
    zero_point[i] = asymmetric_zero_point(low[i], scale[i], qmin, qmax);
    may_overflow |= scale[i] * levels > largest;
  }
  for (int i = 0; may_overflow && i < count; ++i)
    scale[i] = finite_scale(high[i] - low[i], scale[i], zero_point[i], qmin, qmax, largest);
  write(zero_point, count, to);
}

template <class T>
void write_symmetric_scales(const Parameters& parameters, int64_t first, int count,
                            const T* __restrict low, const T* __restrict high) {
  const QType& qtype = parameters.qtype;
  const T top = symmetric_top<T>(qtype), tensor_scale = parameters.tensor_scale.shared;
  const auto write_each = [&](auto* __restrict scale, auto rule) TORCHQ_INLINE_LAMBDA {
    for (int i = 0; i < count; ++i) scale[i] = rule(larger_or_nan(high[i], -low[i]));
  };
  void* const scales = (parameters.scale.array + first).data;
  switch (qtype.scaling) {
    default:
      return write_each(static_cast<T*>(scales),
                        [=](T most) { return symmetric_scale(most, top); });
    case Scaling::OfTensor:
      return write_each(static_cast<T*>(scales),
                        [=](T most) { return tensor_scale_for(most, top); });
    case Scaling::PowerOfTwo:
      return write_each(static_cast<uint8_t*>(scales),
                        [=](T most) { return power_of_two_byte(most, top); });
    case Scaling::Float8:
      return write_each(static_cast<uint8_t*>(scales),
                        [=](T most) { return float8_byte(most, top, tensor_scale); });
  }
}

template <class T>
void write_parameters(const ChooseJob& job, int64_t first, int count, const T* __restrict low,
                      const T* __restrict high) {
  const Parameters& parameters = job.map.parameters;
  const QType& qtype = parameters.qtype;
  if (job.symmetric) return write_symmetric_scales(parameters, first, count, low, high);
  T* __restrict scale = static_cast<T*>(parameters.scale.array.data) + first;
  const T levels = qtype.qmax() - qtype.qmin();
  for (int i = 0; i < count; ++i) scale[i] = asymmetric_scale(low[i], high[i], levels);
  const auto write_as = qtype.bits > 16 ? write_zero_points<double, T> : write_zero_points<T, T>;
  write_as(qtype, low, high, scale, count, largest_finite<T>(job.map.input.dtype),
           parameters.zero_point.array + first);
}

template <class T>
void choose_in(const ChooseJob& job, int64_t first, int64_t end) {
  const Tiling& tiling = job.map.tiling;
  Mapper mapper(job.map);
  for (int64_t index = first; index < end; ++index) {
    Task task(tiling, index);
    const Strip& strip = task.strip;
    alignas(64) T own_low[kMaxSlots], own_high[kMaxSlots];
    T *low = own_low, *high = own_high;
    if (tiling.parts > 1) {
      low = static_cast<T*>(job.partials.data) + 2 * task.part * tiling.blocks() + strip.first;
      high = low + tiling.blocks();
    }
    // Both passes fetch the next strip, so that the scan finds it in the cache.
    const bool quantizes = tiling.parts == 1 && job.map.output.data;
    const int64_t lead = quantizes ? lesser<int64_t>(strip.columns, 8 * kTileElements) : 0;
    if (job.map.parameters.qtype.scaling == Scaling::OfTensor) {
      scan<Sought::FiniteMagnitude>(job.map.input, task, lead, low, high);
    } else if (job.symmetric) {
      scan<Sought::Magnitude>(job.map.input, task, lead, low, high);
    } else {
      scan<Sought::Range>(job.map.input, task, lead, low, high);
    }
    if (tiling.parts > 1) continue;
    write_parameters(job, strip.first, strip.blocks, low, high);
    if (quantizes) mapper.run(task, lead);
  }
}

void choose(const ChooseJob& job, int64_t first, int64_t end) {
  (job.map.parameters.float64 ? choose_in<double> : choose_in<float>)(job, first, end);
}

template <class T>
void merge_partials(const ChooseJob& job, int64_t first, int64_t end) {
  const Tiling& tiling = job.map.tiling;
  for (; first < end; first += kMaxSlots) {
    const int count = lesser<int64_t>(end - first, kMaxSlots);
    T low[kMaxSlots], high[kMaxSlots];
    fill(low, count, T{});
    fill(high, count, T{});
    for (int64_t part = 0; part < tiling.parts; ++part) {
      const T* lows = static_cast<const T*>(job.partials.data) + 2 * part * tiling.blocks() + first;
      const T* highs = lows + tiling.blocks();
      for (int i = 0; i < count; ++i) {
        low[i] = -larger_or_nan(-low[i], -lows[i]);
        high[i] = larger_or_nan(high[i], highs[i]);
      }
    }
    write_parameters(job, first, count, low, high);
  }
}

void choose_from_partials(const ChooseJob& job, int64_t first, int64_t end) {
  (job.map.parameters.float64 ? merge_partials<double> : merge_partials<float>)(job, first, end);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
