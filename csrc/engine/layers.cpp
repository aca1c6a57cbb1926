#include "engine/layers.h"

#include <algorithm>
#include <cmath>

#include "core/scales.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/matmul.h"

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

void add_block_rounding(Schedule& schedule, RowSource source, const Value& blocks) {
  const int64_t in_row = ceil_div(blocks.channels, blocks.block);
  const auto round = [=](int64_t first, int64_t rows, const float* values) {
    layer_kernels().round_blocks(
        {values, blocks.channels, blocks.block, static_cast<int8_t*>(blocks.row(first).data),
         blocks.scales + first * in_row, blocks.row_sums + first},
        0, rows);
  };
  schedule.add(blocks.rows(), blocks.rows() * (blocks.channels + source.work_in_row),
               source.scratch_bytes, [=](int64_t begin, int64_t end, Worker& worker) {
                 source.for_each_tile(begin, end, worker.scratch, true, round);
               });
}

void add_row_sums(Schedule& schedule, const Value& blocks) {
  const int count = blocks.channels / blocks.block;
  schedule.add(blocks.rows(), blocks.rows() * count, 0, [=](int64_t first, int64_t end, Worker&) {
    const RowOperand sums{blocks.row_sums + first, 1, 0, false};
    const RowOperand shares{blocks.block_sums + first * count, count, 0, false};
    layer_kernels().run_row_op(
        {RowOp::Sum, static_cast<int>(end - first), 1, count, 1, 1, {}, sums, shares, {}, {}});
  });
}

void add_float_linear(Schedule& schedule, const FloatLinearJob& job) {
  constexpr int64_t kRows = 32, kOutputs = 16;
  const int64_t pieces = ceil_div(job.outputs, kOutputs);
  schedule.add(ceil_div(job.rows, kRows) * pieces, job.rows * job.outputs * job.columns / 2, 0,
               [=](int64_t task, int64_t end, Worker&) {
                 for (; task < end; ++task) {
                   const int64_t row = task / pieces * kRows, first = task % pieces * kOutputs;
                   layer_kernels().float_linear(
                       {job.input + row * job.columns, job.weights + first * job.columns,
                        job.bias.data ? job.bias + first : Array{},
                        job.output + row * job.output_stride + first, lesser(job.rows - row, kRows),
                        lesser(job.outputs - first, kOutputs), job.columns, job.output_stride});
                 }
               });
}

// Sums are taken over bands of pixels and then over those, which keeps a large image's accurate.
void add_mean(Schedule& schedule, const Value& x, float* output) {
  const int64_t band = greater<int64_t>(std::sqrt(x.pixels()), 16);
  const int64_t bands = ceil_div(x.pixels(), band);
  float* const sums = schedule.borrow<float>(x.samples * bands * x.channels);
  const auto add_up = [channels = x.channels](float* rows, int64_t count, float factor, float* to) {
    std::fill_n(to, channels, 0.0f);
    const RowOperand total{to, 0, 0, false};
    layer_kernels().run_row_op({RowOp::MulAdd,
                                static_cast<int>(count),
                                1,
                                static_cast<int>(channels),
                                1,
                                0,
                                {},
                                total,
                                {rows, channels, 0, false},
                                {&factor, 0, 0, true},
                                total});
  };
  schedule.add(x.samples * bands, x.elements() / 2, 0, [=](int64_t task, int64_t end, Worker&) {
    for (; task < end; ++task) {
      const int64_t first = task % bands * band;
      add_up(x.floats(task / bands * x.pixels() + first), lesser(x.pixels() - first, band), 1,
             sums + task * x.channels);
    }
  });
  schedule.add(x.samples, x.samples * bands * x.channels, 0,
               [=](int64_t sample, int64_t end, Worker&) {
                 for (; sample < end; ++sample) {
                   add_up(sums + sample * bands * x.channels, bands, 1.0f / x.pixels(),
                          output + sample * x.channels);
                 }
               });
  schedule.release(sums);
}

void add_look_up(Schedule& schedule, const Table& table, std::vector<int64_t> rows, int64_t columns,
                 Dtype dtype, float* output) {
  const int64_t count = rows.size();
  schedule.add(
      count, count * columns, 0, [=, rows = std::move(rows)](int64_t row, int64_t end, Worker&) {
        for (; row < end; ++row) {
          float* const values = output + row * columns;
          if (const auto* matrix = std::get_if<WeightMatrix>(&table)) {
            matrix->parameters.qtype.is_rotated()
                ? product_kernels().decode_rotated(*matrix, rows[row], values)
                : kernels().look_up({*matrix, &rows[row], {values}}, 0, 1);
          } else {
            float first = 0;
            RowJob job{};
            job.op = RowOp::LookUp, job.rows = job.groups = job.limit = 1, job.count = columns;
            job.table = std::get<Array>(table) + rows[row] * columns;
            job.result.data = values, job.a.data = &first;
            layer_kernels().run_row_op(job);
          }
          layer_kernels().scores.round(values, columns, dtype);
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
