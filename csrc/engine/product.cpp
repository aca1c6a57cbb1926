#include "engine/product.h"

#include <algorithm>

namespace torchq::cpu {
namespace {

// A band stays in the second cache beside a panel.
constexpr int64_t kBandBytes = 256 << 10, kLeastBandRows = 12, kMostBandRows = 240;

// Cuts a product of codes or blocks into tasks, each some outputs for a *band* of rows. A band lies
// in one sample, unless the samples are single rows that can share one scale.
//
// Tasks are in the order [slices][bands][pieces of a slice]. With one slice, threads share out the
// rows. With one for each thread they share out the weights, which is better if those are larger.
class Bands {
 public:
  struct Task {
    int64_t band, sample, first_row, piece;  // the row counts from the sample's first
    int rows;
  };

  Bands(const Value& x, const Window& window, const Finishing& finishing, const Value& output,
        int64_t row_bytes, int64_t weight_columns, int64_t pieces, int threads)
      : x_(x), window_(window), finishing_(finishing), output_(output), pieces_(pieces) {
    // NaN in a floating residual could not be traced to its sample.
    const bool hides_nan = output.form == Form::Codes && finishing.residual &&
                           finishing.residual->form == Form::Floats;
    joins_samples_ = x.form == Form::Blocks ||
                     (x.calibrated && x.pixels() == 1 && window.is_identity() && !hides_nan);
    rows_ = joins_samples_ ? output.rows() : output.pixels();
    const int64_t samples = joins_samples_ ? 1 : output.samples;

    const int64_t most = std::clamp(kBandBytes * (1 + window.is_identity()) / row_bytes,
                                    kLeastBandRows, kMostBandRows);
    const int64_t for_sharing =
        threads == 1 ? 1 : lesser(ceil_div(6 * threads, samples * pieces), rows_ / 24);
    const int64_t even = ceil_div(rows_, greater(ceil_div(rows_, most), for_sharing));
    // Planes are written a vector at a time.
    band_rows = lesser(rows_, round_up(even, output.form == Form::Planes && even > 32 ? 48 : 6));
    bands_in_sample_ = ceil_div(rows_, band_rows);
    last_band_rows = rows_ - (bands_in_sample_ - 1) * band_rows;
    bands_ = samples * bands_in_sample_;
    const bool shares_weights =
        output.channels * weight_columns > 2 * x.elements() || bands_ < threads;
    pieces_in_slice_ = ceil_div(pieces, shares_weights ? threads : 1);
    tasks = ceil_div(pieces, pieces_in_slice_) * bands_ * pieces_in_slice_;
  }

  // Calls visit(task, the next task's piece) for each of a range of tasks.
  template <class Visit>
  void for_each(int64_t begin, int64_t end, Visit visit) const {
    for (int64_t index = begin; index < end;) {
      const int64_t outer = floor_div(index, pieces_in_slice_), slice = floor_div(outer, bands_);
      const int64_t band = outer - slice * bands_, sample = floor_div(band, bands_in_sample_);
      const int64_t row = (band - sample * bands_in_sample_) * band_rows;
      const int64_t first = slice * pieces_in_slice_,
                    last = lesser(first + pieces_in_slice_, pieces_) - 1;
      Task task{band, sample, row, first + index - outer * pieces_in_slice_,
                static_cast<int>(lesser(band_rows, rows_ - row))};
      for (; index < lesser(end, (outer + 1) * pieces_in_slice_); ++index, ++task.piece) {
        if (task.piece <= last) visit(task, task.piece < last ? task.piece + 1 : first);
      }
    }
  }

  Affine affine(const Task& task) const {
    return joins_samples_ ? x_.calibrated.value_or(Affine{}) : x_.affine(task.sample);
  }

  // The band's rows for one group of channels, as [taps][channels]. They are copied if need be.
  const uint8_t* rows(const Task& task, int64_t group, int64_t channels, uint8_t* scratch) const {
    if (is_in_place(channels)) return rows_in_place(task);
    Windows windows = window_.over(x_, task.sample, output_);
    if (joins_samples_) windows.across.inputs = windows.across.outputs = rows_;
    layer_kernels().gather(windows, group * channels, channels, task.first_row, task.rows, scratch);
    return scratch;
  }

  bool is_in_place(int64_t channels) const {
    return window_.is_identity() && channels == x_.channels;
  }

  // Calls multiply(epilogue) for the band's outputs from `first` to `first + count`.
  template <class Multiply>
  void finish(const Task& task, int64_t first, int64_t count, Multiply multiply) const {
    Epilogue epilogue = finishing_.at(output_, task.sample, task.first_row, first);
    epilogue.factor = affine(task).scale;
    if (!joins_samples_ || x_.form == Form::Blocks) return multiply(epilogue);

    // The rows went by the calibrated scales, so each that held a NaN is spoiled afterwards.
    float band_scale = 1;
    epilogue.spoiled_scale = &band_scale;
    const std::optional<Value>& residual = finishing_.residual;
    if (residual && residual->calibrated) epilogue.residual_scale = residual->calibrated->scale;
    multiply(epilogue);
    for (int64_t row = task.first_row; row < task.first_row + task.rows; ++row) {
      const float scales =
          band_scale + x_.affine(row).scale + (residual ? residual->affine(row).scale : 0);
      if (scales == scales) continue;
      if (output_.form == Form::Codes) {
        spoil(output_.affines[row]);
      } else {
        std::fill_n(output_.floats(row) + first, count, scales);
      }
    }
  }

  int64_t band_rows, last_band_rows, tasks;

 private:
  const uint8_t* rows_in_place(const Task& task) const {
    return x_.codes(task.sample * x_.pixels() + task.first_row);
  }

  const Value x_;
  const Window window_;
  const Finishing finishing_;
  const Value output_;
  bool joins_samples_;
  int64_t pieces_, rows_, bands_in_sample_, bands_, pieces_in_slice_;
};

// Overlapping windows need not be copied one by one. A band takes the image's lines that it
// touches, with their padding, and each window is then a run of columns in each of a few of those
// lines.
class Lines {
 public:
  Lines(const Value& x, const Window& window, const Shape& output, int64_t channels)
      : x_(x),
        window_(window),
        output_(output),
        channels_(channels),
        line_bytes_((x.width + 2 * window.across.padding) * channels) {
    const int64_t run = window.across.size * channels,
                  rows = lesser(output.pixels(), kMostBandRows);
    serve = window.across.dilation == 1 && run % 4 == 0 &&
            bytes_for(rows) < lesser(rows * run * window.down.size, kBandBytes);
  }

  // A band may start at the end of a line.
  int64_t bytes_for(int64_t rows) const {
    const int64_t spanned = lesser(ceil_div(rows - 1, output_.width) + 1, output_.height);
    return ((spanned - 1) * window_.down.stride + window_.down.reach()) * line_bytes_;
  }

  // Returns how many bytes it has copied.
  int64_t copy(const Bands::Task& task, int64_t group, uint8_t* to, int32_t* row_starts) const {
    const Sweep &down = window_.down, &across = window_.across;
    const int64_t top = floor_div(task.first_row, output_.width);
    int64_t y = 0;
    for (int64_t r = 0, x = task.first_row - top * output_.width; r < task.rows; ++r, ++x) {
      if (x == output_.width) x = 0, ++y;
      row_starts[r] = y * down.stride * line_bytes_ + x * across.stride * channels_;
    }
    // Each line is one window that is as wide as the padded image.
    Windows windows = window_.over(x_, task.sample, output_);
    windows.down = {1, 1, down.padding, 1, x_.height, x_.height + 2 * down.padding};
    windows.across = {x_.width + 2 * across.padding, 1, across.padding, 1, x_.width, 1};
    const int64_t count = y * down.stride + down.reach();
    layer_kernels().gather(windows, group * channels_, channels_, top * down.stride, count, to);
    return count * line_bytes_;
  }

  void describe(PanelJob& job, const int32_t* row_starts) const {
    job.row_starts = row_starts, job.runs = window_.down.size;
    job.run_columns = window_.across.size * channels_;
    job.run_stride = window_.down.dilation * line_bytes_;
  }

  bool serve;  // whether this copies less than the windows would, and stays in cache

 private:
  const Value x_;
  const Window window_;
  const Shape output_;
  const int64_t channels_, line_bytes_;
};

// Where one panel is, counting through all groups.
struct Panel {
  Panel(const PackedMatrix& matrix, int64_t index) {
    const int64_t in_group = matrix.panels_in_group();
    group = floor_div(index, in_group);
    const int64_t first = (index - group * in_group) * matrix.kernels->panel_outputs;
    first_output = group * matrix.outputs + first;
    outputs = lesser<int64_t>(matrix.outputs - first, matrix.kernels->panel_outputs);
    const int64_t padded_first =
        first + (group == 0 ? 0 : group * round_up(matrix.outputs, matrix.kernels->vector_outputs));
    codes = matrix.panels + padded_first * round_up(matrix.columns(), 4);
    sums = matrix.sums + padded_first;
  }

  int64_t group, first_output;
  int outputs;
  uint8_t* codes;
  int32_t* sums;
};

// Rows of int8 whose scales are all 1.
LinearArgs steps_times(const WeightMatrix& weights, int64_t rows, void* steps, const float* ones) {
  return {weights, rows, {steps, Dtype::I8}, {}, {}, ones, weights.columns};
}

// The sum of each output's weights, which is their product with a row of ones.
float* add_weight_sums(Schedule& schedule, const WeightMatrix& weights, const float* ones) {
  int8_t* row = schedule.allocate<int8_t>(weights.columns);
  std::fill_n(row, weights.columns, 1);
  LinearArgs args = steps_times(weights, 1, row, ones);
  args.output = {schedule.borrow<float>(weights.rows)};
  add_product(schedule, args);
  return static_cast<float*>(args.output.data);
}

// The kernels for stored weights take int8. So the codes are lowered by 128, and the epilogue makes
// up the difference from their zero point.
void add_product_of_codes(Schedule& schedule, const Value& x, const Window& window,
                          const WeightMatrix& weights, int64_t groups, const Finishing& finishing,
                          const Value& output) {
  constexpr int64_t kPieceOutputs = 96;
  const int64_t outputs = weights.rows / groups, pieces = ceil_div(outputs, kPieceOutputs);
  const int64_t columns = weights.columns, channels = x.channels / groups, taps = window.taps();
  const Bands bands(x, window, finishing, output, columns, columns, groups * pieces,
                    schedule.threads());
  float* ones = schedule.allocate<float>(bands.band_rows);
  std::fill_n(ones, bands.band_rows, 1.0f);
  const bool is_centred = x.calibrated && x.calibrated->zero_point == 128;
  const float* sums = is_centred ? nullptr : add_weight_sums(schedule, weights, ones);

  // The last band may be short enough for another kernel.
  const auto plan_linear = product_kernels().plan_linear;
  int64_t arranged_bytes = 0, scratch_bytes = 0;
  for (const int64_t rows : {bands.band_rows, bands.last_band_rows}) {
    const LinearPlan plan = plan_linear(steps_times(weights, rows, nullptr, ones));
    arranged_bytes = greater(arranged_bytes, round_up(plan.arranged_bytes, 64));
    scratch_bytes = greater(scratch_bytes, plan.scratch_bytes);
  }
  const int64_t band_bytes = round_up(bands.band_rows * columns + kSlack, 64);
  const auto run = [=](int64_t begin, int64_t end, Worker& worker) {
    uint8_t *const gathered = worker.scratch, *const steps = gathered + band_bytes,
                   *const arranged = steps + band_bytes;
    bands.for_each(begin, end, [&](const Bands::Task& task, int64_t) {
      const int64_t group = task.piece / pieces, in_group = task.piece % pieces * kPieceOutputs;
      const int64_t first = group * outputs + in_group,
                    count = lesser(outputs - in_group, kPieceOutputs);
      LinearJob job{steps_times(some_rows(weights, first, count), task.rows, steps, ones),
                    arranged};
      const LinearPlan plan = plan_linear(job);
      if (const int64_t label = task.band * groups + group;
          std::exchange(worker.prepared, label) != label) {
        const uint8_t* rows = bands.rows(task, group, channels, gathered);
        if (taps > 1) layer_kernels().to_stored_order(rows, task.rows, taps, channels, steps);
        layer_kernels().recentre(taps > 1 ? steps : rows, task.rows * columns, steps);
        plan.arrange(job, 0, task.rows);
      }
      bands.finish(task, first, count, [&](Epilogue& epilogue) {
        epilogue.weight_sums = sums ? sums + first : nullptr;
        epilogue.shift = 128 - bands.affine(task).zero_point;
        job.epilogue = &epilogue;
        plan.multiply(job, 0, plan.tasks, arranged + arranged_bytes);
      });
    });
  };
  schedule.add(bands.tasks, work_of(output.rows(), weights.rows, columns),
               2 * band_bytes + arranged_bytes + scratch_bytes, run);
  schedule.release(sums);
}

}  // namespace

WeightMatrix some_rows(WeightMatrix matrix, int64_t first, int64_t count) {
  for (Parameter* parameter :
       {&matrix.parameters.scale, &matrix.parameters.zero_point, &matrix.parameters.offset}) {
    if (parameter->array.data && matrix.block_rows < matrix.rows)
      parameter->array = parameter->array + first / matrix.block_rows * matrix.groups();
  }
  if (Parameters& p = matrix.parameters; p.qtype.has_super_blocks()) {
    const int64_t in_row = matrix.columns / kSuperBlock * factors_in_super_block(p.qtype);
    p.tensor_scale.array = p.tensor_scale.array + first * in_row;
  }
  matrix.codes += first * matrix.row_bytes();
  matrix.rows = count, matrix.block_rows = lesser(matrix.block_rows, count);
  return matrix;
}

bool can_pack(const WeightMatrix& weights) {
  const QType& qtype = weights.parameters.qtype;
  return qtype.is_integer() && qtype.bits == 8 && qtype.is_signed && !weights.is_shifted() &&
         weights.groups() == 1 && can_multiply_codes(weights) &&
         weights.columns <= kMaxPackedColumns;
}

bool can_multiply_codes(const WeightMatrix& weights) {
  return !weights.parameters.qtype.is_for_matrices() &&
         has_linear_kernel(steps_times(weights, 1, nullptr, nullptr)) &&
         (weights.block_rows == 1 || weights.block_rows == weights.rows);
}

void add_packing(Schedule& schedule, const uint8_t* codes, const PackedMatrix& packed) {
  schedule.add(packed.groups * packed.panels_in_group(), packed.panel_bytes() / 2,
               pack_scratch_bytes(packed.channels, packed.taps),
               [=](int64_t begin, int64_t end, Worker& worker) {
                 for (int64_t index = begin; index < end; ++index) {
                   const Panel panel(packed, index);
                   auto* rows = reinterpret_cast<int8_t*>(const_cast<uint8_t*>(codes)) +
                                panel.first_output * packed.columns();
                   packed.kernels->pack({rows, panel.outputs, packed.channels, packed.taps,
                                         packed.input, panel.codes, panel.sums},
                                        worker.scratch);
                 }
               });
}

void unpack(const PackedMatrix& packed, uint8_t* codes) {
  for (int64_t index = 0; index < packed.groups * packed.panels_in_group(); ++index) {
    const Panel panel(packed, index);
    auto* rows = reinterpret_cast<int8_t*>(codes) + panel.first_output * packed.columns();
    packed.kernels->unpack(
        {rows, panel.outputs, packed.channels, packed.taps, packed.input, panel.codes, panel.sums});
  }
}

void add_product(Schedule& schedule, const Value& x, const Window& window,
                 const PackedMatrix& weights, const Finishing& finishing, const Value& output) {
  if (output.elements() == 0) return;
  const int64_t columns = weights.columns(), panels = weights.groups * weights.panels_in_group();
  const Lines lines(x, window, output, weights.channels);
  const Bands bands(x, window, finishing, output, lines.serve ? 1 : columns, columns, panels,
                    schedule.threads());
  const int64_t band_bytes = round_up(
      (lines.serve ? lines.bytes_for(bands.band_rows) : bands.band_rows * columns) + kSlack, 64);
  // What a thread has prepared for its band, at the start of its scratch.
  struct alignas(64) Prepared {
    const uint8_t* rows;
    int32_t row_starts[kMostBandRows];
  };
  const auto run = [=](int64_t begin, int64_t end, Worker& worker) {
    Prepared& prepared = *reinterpret_cast<Prepared*>(worker.scratch);
    uint8_t *const gathered = worker.scratch + sizeof(Prepared), *const adapted =
                                                                     gathered + band_bytes;
    bands.for_each(begin, end, [&](const Bands::Task& task, int64_t next) {
      const Panel panel(weights, task.piece);
      if (const int64_t label = task.band * weights.groups + panel.group;
          std::exchange(worker.prepared, label) != label) {
        const int64_t count = lines.serve
                                  ? lines.copy(task, panel.group, gathered, prepared.row_starts)
                                  : task.rows * columns;
        const uint8_t* rows =
            lines.serve ? gathered : bands.rows(task, panel.group, weights.channels, gathered);
        prepared.rows = weights.kernels->adapt(rows, count, weights.input, adapted);
      }
      PanelJob job{prepared.rows, panel.codes, task.rows, panel.outputs, columns, weights.input};
      job.sums = panel.sums, job.zero_point = bands.affine(task).zero_point;
      if (lines.serve) lines.describe(job, prepared.row_starts);
      if (x.form == Form::Blocks) {
        job.scales = x.scales + task.first_row * ceil_div(columns, x.block);
        job.row_sums = x.row_sums + task.first_row, job.block = x.block;
      }
      if (next != task.piece) job.next_panel = Panel(weights, next).codes;
      bands.finish(task, panel.first_output, panel.outputs, [&](const Epilogue& epilogue) {
        weights.kernels->multiply_panel(job, epilogue);
      });
    });
  };
  schedule.add(bands.tasks, work_of(output.rows(), output.channels, columns),
               sizeof(Prepared) + 3 * band_bytes, run);
}

void add_product(Schedule& schedule, const Value& x, const Window& window,
                 const WeightMatrix& weights, int64_t groups, const Finishing& finishing,
                 const Value& output) {
  if (output.elements() == 0) return;
  if (x.form == Form::Codes)
    return add_product_of_codes(schedule, x, window, weights, groups, finishing, output);
  add_product(schedule,
              {weights, x.rows(), x.row(0), {}, {}, x.scales, greater<int64_t>(x.block, 1)},
              finishing.at(output, 0, 0, 0));
}

void add_product(Schedule& schedule, const LinearArgs& args,
                 const std::optional<Epilogue>& epilogue) {
  const LinearPlan plan = product_kernels().plan_linear(args);
  const LinearJob job{args, schedule.borrow<uint8_t>(plan.arranged_bytes)};
  const int64_t columns = args.weights.columns;
  // A few rows are arranged sooner than other threads could fetch them.
  schedule.add(args.rows, args.rows * columns / 4, 0,
               [=](int64_t begin, int64_t end, Worker&) { plan.arrange(job, begin, end); });
  schedule.add(plan.tasks, work_of(args.rows, args.weights.rows, columns), plan.scratch_bytes,
               [=](int64_t begin, int64_t end, Worker& worker) {
                 LinearJob finished = job;
                 finished.epilogue = epilogue ? &*epilogue : nullptr;
                 plan.multiply(finished, begin, end, worker.scratch);
               });
  schedule.release(job.arranged);
}

}  // namespace torchq::cpu
