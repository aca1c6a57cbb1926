// Depthwise convolution and pooling, which keep each channel in a lane of its own.
//
// Both compute in float32. A depthwise filter meets each code only a few times, so arranging the
// codes for integer products would cost more than it saves.
#pragma once

#include "kernels/cpu/layers/epilogue.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// The taps of one window, along one direction, that lie inside the image.
struct Taps {
  TORCHQ_INLINE Taps(const Sweep& sweep, int64_t output)
      : start(sweep.start(output)), end(sweep.size) {
    if (start < 0) first = ceil_div(-start, sweep.dilation);
    if (start + sweep.reach() > sweep.inputs) {
      end = ceil_div(greater<int64_t>(sweep.inputs - start, 0), sweep.dilation);
    }
  }

  int64_t start, first = 0, end;
};

// Calls visit(pixel, tap) for each of a window's taps that is inside the image.
template <class Visit>
TORCHQ_INLINE void for_each_tap(const Sweep& down, const Sweep& across, const Taps& lines,
                                const Taps& columns, Visit visit) {
  for (int64_t i = lines.first; i < lines.end; ++i) {
    const int64_t pixel = (lines.start + i * down.dilation) * across.inputs + columns.start;
    for (int64_t j = columns.first; j < columns.end; ++j) {
      visit(pixel + j * across.dilation, i * across.size + j);
    }
  }
}

// One vector of channels, for `count` windows of a line. Windows that are wholly inside the line go
// several at a time, so that they share each weight and don't wait on their own sums.
template <class T, class Count>
TORCHQ_NOINLINE void filter_line(const Windows& windows, const float* filters, int64_t channel,
                                 Count lanes, int64_t y, int64_t x, int count, F* totals) {
  constexpr int kTogether = 6;
  const Sweep down = windows.down, across = windows.across;
  const int64_t channels = windows.channels, step = across.stride * channels;
  const T* const image = static_cast<const T*>(windows.image.data) + channel;
  const F zero_point = splat(static_cast<float>(windows.zero_point));
  const Taps lines(down, y);
  const auto filter = [&](auto together, int first) TORCHQ_INLINE_LAMBDA {
    F sums[together.value], weight_sum{};
#pragma GCC unroll 8
    for (F& sum : sums) sum = F{};
    for_each_tap(down, across, lines, Taps(across, x + first),
                 [&](int64_t pixel, int64_t tap) TORCHQ_INLINE_LAMBDA {
                   const F weight = load(filters + tap * channels + channel);
                   weight_sum += weight;
#pragma GCC unroll 8
                   for (int i = 0; i < together.value; ++i) {
                     sums[i] = multiply_add(load(image + pixel * channels + i * step, lanes),
                                            weight, sums[i]);
                   }
                 });
#pragma GCC unroll 8
    for (int i = 0; i < together.value; ++i) {
      totals[(first + i) * kPanelVectors] =
          std::is_same_v<T, float> ? sums[i] : sums[i] - weight_sum * zero_point;
    }
  };
  int begin = 0, end = count;
  while (begin < end && across.start(x + begin) < 0) ++begin;
  while (begin < end && across.start(x + end - 1) + across.reach() > across.inputs) --end;
  if (end - begin < kTogether) end = begin;
  // The last of these may overlap the one before it.
  for (int i = begin; i < end; i += kTogether) {
    filter(std::integral_constant<int, kTogether>{}, lesser(i, end - kTogether));
  }
  for (int i = 0; i < count; ++i) {
    if (i == begin && (i = end) == count) break;
    filter(std::integral_constant<int, 1>{}, i);
  }
}

void depthwise(const Windows& windows, const float* filters, const Epilogue& epilogue,
               int64_t first_window, int64_t end_window) {
  constexpr int kMostWindows = 64;
  const int64_t width = windows.across.outputs;
  F totals[kMostWindows * kPanelVectors];
  for (int64_t first = first_window, end; first < end_window; first = end) {
    // Whole lines, if they are short.
    end = lesser(first + kMostWindows, end_window);
    if (end < end_window && end / width * width > first) end = end / width * width;
    for (int64_t channel = 0; channel < windows.channels; channel += kPanelOutputs) {
      const int outputs = lesser<int64_t>(windows.channels - channel, kPanelOutputs);
      for (int64_t next = first, y = floor_div(first, width); next < end; ++y) {
        const int count = lesser((y + 1) * width, end) - next;
        for_each_vector(0, outputs, [&](int c, auto lanes) TORCHQ_INLINE_LAMBDA {
          F* to = totals + (next - first) * kPanelVectors + c / kWidth;
          // Codes have slack after them, so even their last channels are read as a whole vector.
          windows.image.dtype == Dtype::U8
              ? filter_line<uint8_t>(windows, filters, channel + c, Whole{}, y, next - y * width,
                                     count, to)
              : filter_line<float>(windows, filters, channel + c, lanes, y, next - y * width, count,
                                   to);
        });
        next += count;
      }
      finish(epilogue, {totals, kPanelVectors, static_cast<int>(end - first), outputs}, first,
             channel);
    }
  }
}

void max_pool(const Windows& windows, Array output, int64_t first_window, int64_t end_window) {
  const Sweep down = windows.down, across = windows.across;
  const int64_t channels = windows.channels;
  int64_t y = floor_div(first_window, across.outputs), x = first_window - y * across.outputs;
  for (int64_t window = first_window; window < end_window; ++window) {
    const Taps lines(down, y), columns(across, x);
    if (output.dtype == Dtype::U8) {
      const auto* image = static_cast<const uint8_t*>(windows.image.data);
      uint8_t* to = static_cast<uint8_t*>(output.data) + window * channels;
      for (int64_t c = 0; c < channels; c += sizeof(Bytes)) {
        Bytes greatest{};
        for_each_tap(
            down, across, lines, columns, [&](int64_t pixel, int64_t) TORCHQ_INLINE_LAMBDA {
              greatest = Greater{}(greatest, load_vector<Bytes>(image + pixel * channels + c));
            });
        const size_t left = channels - c;
        left >= sizeof(Bytes) ? store_vector(to + c, greatest)
                              : void(memcpy(to + c, &greatest, left));
      }
    } else {
      const auto* image = static_cast<const float*>(windows.image.data);
      float* to = static_cast<float*>(output.data) + window * channels;
      const auto pool = [&](int64_t c, auto vectors, auto lanes) TORCHQ_INLINE_LAMBDA {
        F greatest[vectors.value];
        for (F& each : greatest) each = splat(-__builtin_inff());
        for_each_tap(down, across, lines, columns,
                     [&](int64_t pixel, int64_t) TORCHQ_INLINE_LAMBDA {
#pragma GCC unroll 4
                       for (int v = 0; v < vectors.value; ++v) {
                         const F value = load(image + pixel * channels + c + v * kWidth, lanes);
                         greatest[v] = value != value ? value : Greater{}(greatest[v], value);
                       }
                     });
        for (int v = 0; v < vectors.value; ++v) store(to + c + v * kWidth, greatest[v], lanes);
      };
      int64_t c = 0;
      for (; c + 4 * kWidth <= channels; c += 4 * kWidth)
        pool(c, std::integral_constant<int, 4>{}, Whole{});
      for_each_vector(c, channels, [&](int first, auto lanes) TORCHQ_INLINE_LAMBDA {
        pool(first, std::integral_constant<int, 1>{}, lanes);
      });
    }
    if (++x == across.outputs) x = 0, ++y;
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
