#include "engine/layers.h"

#include <algorithm>

#include "core/scales.h"

namespace torchq::cpu {
namespace {

// Cuts each sample's pixels into parts, and numbers the parts of all samples as tasks.
struct Parts {
  // `unit` is a count of pixels that a kernel would rather not split.
  Parts(const Shape& shape, int threads, int64_t unit) : pixels(shape.pixels()) {
    const int64_t wanted =
        lesser<int64_t>(ceil_div(8 * threads, shape.samples), pixels * shape.channels / 2048);
    size = round_up(ceil_div(pixels, greater<int64_t>(wanted, 1)), unit);
    in_sample = ceil_div(pixels, size);
    tasks = shape.samples * in_sample;
  }

  // Returns tasks that call visit(task, sample, first pixel, end pixel) for each part.
  template <class Visit>
  Schedule::Tasks each(Visit visit) const {
    return [*this, visit](int64_t begin, int64_t end, Worker&) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t sample = floor_div(task, in_sample),
                      first = (task - sample * in_sample) * size;
        visit(task, sample, first, lesser(first + size, pixels));
      }
    };
  }

  int64_t pixels, size, in_sample, tasks;
};

Affine affine_for(const Extremes* parts, int64_t count) {
  Extremes all;
  for (int64_t i = 0; i < count; ++i) {
    all = {greater(all.greatest, parts[i].greatest), greater(all.least, parts[i].least)};
  }
  const float low = bit_cast<float>(all.least), high = bit_cast<float>(all.greatest);
  const float scale = asymmetric_scale(low, high, 255.0f);
  return {scale, static_cast<int32_t>(asymmetric_zero_point(low, scale, 0.0f, 255.0f))};
}

BlockJob block_job(const float* input, const Value& blocks) {
  return {input,         blocks.channels, blocks.block, static_cast<int8_t*>(blocks.data),
          blocks.scales, blocks.row_sums};
}

}  // namespace

Value add_rounding(Schedule& schedule, const Value& x, std::optional<Affine> calibrated) {
  const Value codes = Value::of_codes(schedule, x, calibrated);
  if (x.elements() == 0) return codes;
  const LayerKernels* kernels = &layer_kernels();
  const Parts parts(x, schedule.threads(), x.form == Form::Planes ? 16 : 1);
  Extremes* extremes = calibrated ? nullptr : x.extremes;
  int64_t in_sample = 1;
  if (!calibrated && !extremes) {
    extremes = schedule.allocate<Extremes>(parts.tasks), in_sample = parts.in_sample;
    // The order of a sample's elements doesn't matter here.
    schedule.add(parts.tasks, x.elements() / 2, 0,
                 parts.each([=](int64_t task, int64_t sample, int64_t first, int64_t end) {
                   extremes[task] = kernels->extremes(x.floats(sample * x.pixels() + first),
                                                      (end - first) * x.channels);
                 }));
  }
  schedule.add(parts.tasks, x.elements(), 0,
               parts.each([=](int64_t, int64_t sample, int64_t first, int64_t end) {
                 const Affine affine =
                     extremes ? affine_for(extremes + sample * in_sample, in_sample) : *calibrated;
                 if (extremes && first == 0) codes.affines[sample] = affine;
                 const int64_t row = sample * x.pixels();
                 const bool met_nan =
                     x.form == Form::Planes
                         ? kernels->round_planes(x.floats(row) + first, x.pixels(), x.channels,
                                                 end - first, affine, codes.codes(row + first))
                         : kernels->round(x.floats(row + first), (end - first) * x.channels, affine,
                                          codes.codes(row + first));
                 if (met_nan && !extremes) spoil(codes.affines[sample]);
               }));
  return codes;
}

void add_block_rounding(Schedule& schedule, const Value& x, const Value& blocks) {
  schedule.add(x.rows(), x.elements(), 0,
               [job = block_job(x.floats(), blocks)](int64_t begin, int64_t end, Worker&) {
                 layer_kernels().round_blocks(job, begin, end);
               });
}

void add_layer_norm(Schedule& schedule, const NormJob& job, int64_t rows,
                    const std::optional<Value>& blocks) {
  schedule.add(rows, 2 * rows * job.columns, 0, [=](int64_t begin, int64_t end, Worker&) {
    constexpr int64_t kRowsInCache = 8;
    for (int64_t row = begin; row < end; row += kRowsInCache) {
      const int64_t stop = lesser(row + kRowsInCache, end);
      layer_kernels().layer_norm(job, row, stop);
      if (blocks) layer_kernels().round_blocks(block_job(job.output, *blocks), row, stop);
    }
  });
}

void add_depthwise(Schedule& schedule, const Value& x, const Window& window, const float* filters,
                   const Finishing& finishing, const Value& output) {
  if (output.elements() == 0) return;
  const Parts parts(output, schedule.threads(), output.height > 1 ? output.width : 16);
  schedule.add(parts.tasks, output.elements() * window.taps() / 4, 0,
               parts.each([=](int64_t, int64_t sample, int64_t first, int64_t end) {
                 Epilogue epilogue = finishing.at(output, sample, 0, 0);
                 epilogue.factor = x.affine(sample).scale;
                 layer_kernels().depthwise(window.over(x, sample, output), filters, epilogue, first,
                                           end);
               }));
}

void add_max_pool(Schedule& schedule, const Value& x, const Window& window, const Value& output) {
  if (output.elements() == 0) return;
  const Parts parts(output, schedule.threads(), 1);
  schedule.add(parts.tasks, x.elements(), 0,
               parts.each([=](int64_t, int64_t sample, int64_t first, int64_t end) {
                 layer_kernels().max_pool(window.over(x, sample, output),
                                          output.row(sample * output.pixels()), first, end);
               }));
}

}  // namespace torchq::cpu
