// Copies a convolution's windows into rows, so that it becomes a product of matrices.
//
// Every copy is of whole vectors, and so spills past its end. The later copies overwrite that.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

TORCHQ_INLINE void copy_spilling(uint8_t* to, const uint8_t* from, int64_t count) {
  int64_t i = 0;
  do {
    Bytes piece = load_vector<Bytes>(from + i);
    // Or the compiler turns the loop into a call to memcpy, which is slow for a few bytes.
    asm("" : "+r"(to));
    store_vector(to + i, piece);
  } while ((i += sizeof(Bytes)) < count);
}

TORCHQ_INLINE void fill_spilling(uint8_t* to, Bytes value, int64_t count) {
  for (int64_t i = 0; i < count; i += sizeof(Bytes)) store_vector(to + i, value);
}

void gather(const Windows& windows, int64_t first_channel, int64_t channels, int64_t first_window,
            int count, uint8_t* to) {
  const Sweep down = windows.down, across = windows.across;
  const auto* const image = static_cast<const uint8_t*>(windows.image.data) + first_channel;
  const int64_t* const lines = windows.lines;
  const Bytes padding = Bytes{} + static_cast<uint8_t>(windows.zero_point);
  const int64_t pixel_bytes = windows.channels, line_bytes = across.inputs * pixel_bytes;
  const int64_t run = across.size * channels;
  const bool has_runs = across.dilation == 1 && channels == pixel_bytes;
  int64_t y = floor_div(first_window, across.outputs), x = first_window - y * across.outputs;
  for (; count > 0; --count) {
    const int64_t left = across.start(x);
    const bool is_one_run = has_runs && left >= 0 && left + across.size <= across.inputs;
    for (int64_t i = 0, place = down.start(y); i < down.size;
         ++i, place += down.dilation, to += run) {
      const int64_t line = lines ? lines[place] : place;
      if (line < 0 || line >= down.inputs) {
        fill_spilling(to, padding, run);
      } else if (is_one_run) {
        copy_spilling(to, image + line * line_bytes + left * pixel_bytes, run);
      } else {
        for (int64_t j = 0, column = left; j < across.size; ++j, column += across.dilation) {
          if (column < 0 || column >= across.inputs) {
            fill_spilling(to + j * channels, padding, channels);
          } else {
            copy_spilling(to + j * channels, image + line * line_bytes + column * pixel_bytes,
                          channels);
          }
        }
      }
    }
    if (++x == across.outputs) x = 0, ++y;
  }
}

void to_stored_order(const uint8_t* from, int count, int64_t taps, int64_t channels, uint8_t* to) {
  for (; count > 0; --count, from += taps * channels, to += taps * channels) {
    // The last taps go first, since they spill into the next channel's first.
    for (int64_t tap = (taps - 1) / 16 * 16; tap >= 0; tap -= 16) {
      for (int64_t channel = 0; channel < channels; channel += sizeof(Bytes)) {
        Bytes v[16];
#pragma GCC unroll 16
        for (int i = 0; i < 16; ++i)
          v[i] = load_vector<Bytes>(from + lesser(tap + i, taps - 1) * channels + channel);
        transpose_bytes(v);
        const auto* quads = reinterpret_cast<const uint8_t*>(v);
        const unsigned used = lesser<int64_t>(channels - channel, sizeof(Bytes));
        for (unsigned c = 0; c < used; ++c) {
          memcpy(to + (channel + c) * taps + tap, quads + c % 16 * sizeof(Bytes) + c / 16 * 16, 16);
        }
      }
    }
  }
}

void recentre(const uint8_t* codes, int64_t count, uint8_t* recentred) {
  for (int64_t i = 0; i < count; i += sizeof(Bytes)) {
    store_vector(recentred + i, load_vector<Bytes>(codes + i) ^ 0x80);
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
