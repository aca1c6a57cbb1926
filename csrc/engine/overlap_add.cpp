#include "engine/overlap_add.h"

#include <algorithm>
#include <memory>

namespace torchq::cpu {
namespace {

// Every CPU has vectors of this size, and wider ones would only wait for the cache.
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

Quad& quad_at(float* place) { return *reinterpret_cast<Quad*>(place); }
const Quad& quad_at(const float* place) { return *reinterpret_cast<const Quad*>(place); }
Quad zip_low(Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; }
Quad zip_high(Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; }

// With a stride of 2, one tap reaches the even outputs and another the odd ones.
void add_interleaved(float* to, const float* evens, const float* odds, int64_t count) {
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    const Quad a = quad_at(evens + i), b = quad_at(odds + i);
    quad_at(to + 2 * i) += zip_low(a, b);
    quad_at(to + 2 * i + 4) += zip_high(a, b);
  }
  for (; i < count; ++i) to[2 * i] += evens[i], to[2 * i + 1] += odds[i];
}

void add_run(float* __restrict to, int64_t to_stride, const float* __restrict from,
             int64_t from_stride, int64_t count) {
  int64_t i = 0;
  if (to_stride == 1) {
    for (; i + 4 <= count; i += 4) {
      const float* terms = from + i * from_stride;
      quad_at(to + i) += from_stride == 1 ? quad_at(terms)
                                          : Quad{terms[0], terms[from_stride],
                                                 terms[2 * from_stride], terms[3 * from_stride]};
    }
  }
#pragma GCC unroll 4
  for (; i < count; ++i) to[i * to_stride] += from[i * from_stride];
}

// No two tasks write to the same output. Each has one plane of a sample, or if the channels are
// last, some of its lines.
class Overlap {
 public:
  Overlap(const Terms& terms, const std::array<Sweep, 3>& sweeps, const float* bias,
          const Value& output, int threads)
      : terms_(terms),
        sweeps_(sweeps),
        bias_(bias),
        output_(output),
        has_planes_(output.form == Form::Planes),
        taps_(sweeps[0].size * sweeps[1].size * sweeps[2].size),
        tasks_in_sample_(has_planes_ ? output.channels : ceil_div(threads, terms.samples)),
        first_new_(reached_by(terms.first_pixel)),
        end_new_(reached_by(terms.first_pixel + terms.pixels)),
        runs_(sweeps[2].size) {
    const auto& [deep, down, across] = sweeps;
    for (int64_t done = 0; done < terms.pixels;) {
      const int64_t line = floor_div(terms.first_pixel + done, across.inputs),
                    x = terms.first_pixel + done - line * across.inputs,
                    z = floor_div(line, down.inputs), y = line - z * down.inputs;
      const int64_t count = lesser(terms.pixels - done, across.inputs - x);
      for (int64_t i = 0, frame = deep.start(z); i < deep.size; ++i, frame += deep.dilation) {
        for (int64_t j = 0, row = down.start(y); j < down.size; ++j, row += down.dilation) {
          if (frame < 0 || frame >= deep.outputs || row < 0 || row >= down.outputs) continue;
          list_runs(
              (frame * down.outputs + row) * across.outputs,
              (i * down.size + j) * across.size * terms.tap_stride + done * terms.pixel_stride, x,
              count);
        }
      }
      done += count;
    }
  }

  int64_t tasks() const { return terms_.samples * tasks_in_sample_; }
  int64_t work() const { return terms_.samples * terms_.pixels * output_.channels * taps_; }

  void run(int64_t task) const {
    const int64_t sample = floor_div(task, tasks_in_sample_),
                  part = task - sample * tasks_in_sample_;
    const float* const terms = terms_.data + sample * terms_.sample_stride;
    float* const image = output_.floats((terms_.first_sample + sample) * output_.pixels());
    if (has_planes_) {
      add_to_plane(terms + part * terms_.channel_stride, bias_ ? bias_[part] : 0,
                   image + part * output_.pixels());
    } else {
      add_to_lines(terms, start_of_part(part), start_of_part(part + 1), image);
    }
  }

 private:
  // The terms of one tap for adjacent pixels of a line. All channels and samples have the same
  // runs.
  struct Run {
    int64_t output, term, count;  // the first output pixel, and where its term is
    int64_t odd_term = -1;        // the same for a second tap, whose outputs lie between these
  };

  // Lists the runs by which `count` pixels, starting at column x, reach one line of the output.
  void list_runs(int64_t line, int64_t first_term, int64_t x, int64_t count) {
    const Sweep& across = sweeps_[2];
    const bool interleaves = has_planes_ && across.stride == 2 && terms_.pixel_stride == 1;
    for (int64_t tap = 0; tap < across.size; ++tap) {
      const int64_t shift = tap * across.dilation - across.padding;
      const auto first_from = [&](int64_t column) {
        return ceil_div(greater<int64_t>(column - shift, 0), across.stride);
      };
      const int64_t begin = greater(x, first_from(0)),
                    end = lesser(x + count, first_from(across.outputs));
      if (begin >= end) continue;
      const Run run{line + begin * across.stride + shift,
                    first_term + tap * terms_.tap_stride + (begin - x) * terms_.pixel_stride,
                    end - begin};
      const auto joins = [&](std::vector<Run>& of_tap) {
        if (of_tap.empty()) return false;
        Run& other = of_tap.back();
        if (other.odd_term >= 0 || other.count != run.count || other.output + 1 != run.output)
          return false;
        other.odd_term = run.term;
        return true;
      };
      if (!interleaves || std::none_of(runs_.begin(), runs_.begin() + tap, joins))
        runs_[tap].push_back(run);
    }
  }

  void add_to_plane(const float* terms, float bias, float* plane) const {
    std::fill(plane + first_new_, plane + end_new_, bias);
    for (const std::vector<Run>& of_tap : runs_) {
      for (const Run& run : of_tap) {
        if (run.odd_term >= 0) {
          add_interleaved(plane + run.output, terms + run.term, terms + run.odd_term, run.count);
        } else {
          add_run(plane + run.output, sweeps_[2].stride, terms + run.term, terms_.pixel_stride,
                  run.count);
        }
      }
    }
  }

  // Takes the output's pixels from `begin` to `end`, which are whole lines.
  void add_to_lines(const float* terms, int64_t begin, int64_t end, float* image) const {
    const int64_t channels = output_.channels, pitch = sweeps_[2].stride * channels;
    const int64_t channel_stride = terms_.channel_stride, pixel_stride = terms_.pixel_stride;
    for (int64_t pixel = greater(begin, first_new_); pixel < lesser(end, end_new_); ++pixel) {
      float* const to = image + pixel * channels;
      bias_ ? std::copy_n(bias_, channels, to) : std::fill_n(to, channels, 0);
    }
    for (const std::vector<Run>& of_tap : runs_) {
      for (const Run& run : of_tap) {
        if (run.output < begin || run.output >= end) continue;
        float* const to = image + run.output * channels;
        const float* const from = terms + run.term;
        // The inner loop is over the channels, unless they are too few to make it worth starting.
        if (channels < 8) {
          for (int64_t c = 0; c < channels; ++c) {
            add_run(to + c, pitch, from + c * channel_stride, pixel_stride, run.count);
          }
        } else {
          for (int64_t i = 0; i < run.count; ++i) {
            add_run(to + i * pitch, 1, from + i * pixel_stride, channel_stride, channels);
          }
        }
      }
    }
  }

  // Shares out the new lines. The first part also has those that earlier ranges have reached.
  int64_t start_of_part(int64_t part) const {
    if (part == 0) return 0;
    return round_up(first_new_ + (end_new_ - first_new_) * part / tasks_in_sample_, output_.width);
  }

  // Counts the outputs up to the last that the first `pixels` inputs may reach. It goes by whole
  // steps of the outermost dimension that has several inputs or outputs.
  int64_t reached_by(int64_t pixels) const {
    int64_t inputs = sweeps_[0].inputs * sweeps_[1].inputs * sweeps_[2].inputs,
            outputs = output_.pixels();
    if (pixels == 0 || pixels == inputs) return pixels == 0 ? 0 : outputs;
    const Sweep& outer = *std::find_if(sweeps_.begin(), sweeps_.end(), [](const Sweep& sweep) {
      return sweep.inputs > 1 || sweep.outputs > 1;
    });
    const int64_t end = outer.start((pixels - 1) / (inputs / outer.inputs)) + outer.reach();
    return std::clamp<int64_t>(end, 0, outer.outputs) * (outputs / outer.outputs);
  }

  const Terms terms_;
  const std::array<Sweep, 3> sweeps_;
  const float* const bias_;
  const Value output_;
  const bool has_planes_;
  const int64_t taps_, tasks_in_sample_;
  // The outputs that no earlier range has reached. They get their bias just before their first
  // term, so that they are still in cache for it.
  const int64_t first_new_, end_new_;
  // By tap across. A run that followed another in the same line would wait for its stores.
  std::vector<std::vector<Run>> runs_;
};

}  // namespace

void add_overlapping(Schedule& schedule, const Terms& terms, const std::array<Sweep, 3>& sweeps,
                     const float* bias, const Value& output) {
  const auto overlap =
      std::make_shared<const Overlap>(terms, sweeps, bias, output, schedule.threads());
  schedule.add(overlap->tasks(), overlap->work(), 0, [=](int64_t begin, int64_t end, Worker&) {
    for (int64_t task = begin; task < end; ++task) overlap->run(task);
  });
}

void add_transposition(Schedule& schedule, const Value& planes, const Terms& range, float* rows) {
  constexpr int64_t kTaskPixels = 16;
  const int64_t in_sample = ceil_div(range.pixels, kTaskPixels), channels = planes.channels,
                stride = planes.pixels();
  const auto run = [=](int64_t begin, int64_t end, Worker&) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task / in_sample, first = task % in_sample * kTaskPixels,
                    count = lesser(range.pixels - first, kTaskPixels);
      const float* from =
          planes.floats((range.first_sample + sample) * stride) + range.first_pixel + first;
      float* const to = rows + (sample * range.pixels + first) * channels;
      int64_t c = 0;
      for (; c + 4 <= channels; c += 4, from += 4 * stride) {
        for (int64_t p = 0; p < count; ++p) {
          quad_at(to + p * channels + c) =
              Quad{from[p], from[stride + p], from[2 * stride + p], from[3 * stride + p]};
        }
      }
      for (; c < channels; ++c, from += stride) {
        for (int64_t p = 0; p < count; ++p) to[p * channels + c] = from[p];
      }
    }
  };
  schedule.add(range.samples * in_sample, range.samples * range.pixels * channels, 0, run);
}

}  // namespace torchq::cpu
