// The second half of a transposed convolution. The first is a product, which gives each input pixel
// a *term* for every output channel and tap. Here those are added to the pixels that they reach:
//
//   input pixel 0   t0 t1 t2 t3                 a line, with 4 taps and a stride of 2
//   input pixel 1         t0 t1 t2 t3
//   input pixel 2               t0 t1 t2 t3
//   output          o0 o1 o2 o3 o4 o5 o6 o7     each is its bias, plus the terms above it
#pragma once

#include <array>

#include "engine/value.h"

namespace torchq::cpu {

// The terms of the same range of pixels in each of some samples. Strides count floats.
struct Terms {
  const float* data;
  int64_t first_sample, samples, first_pixel, pixels;
  int64_t sample_stride = 0, channel_stride = 0, tap_stride = 0, pixel_stride = 0;
};

// The sweeps are for depth, height and width. Each moves over the output, so a window starts at
// `start(input)`. A sample's ranges of pixels must be added in order. The bias may be null.
TORCHQ_EXPORT void add_overlapping(Schedule&, const Terms&, const std::array<Sweep, 3>& sweeps,
                                   const float* bias, const Value& output);

// Copies the pixels that a range of terms is for into rows, which is how a floating product takes
// them.
TORCHQ_EXPORT void add_transposition(Schedule&, const Value& planes, const Terms& range,
                                     float* rows);

}  // namespace torchq::cpu
