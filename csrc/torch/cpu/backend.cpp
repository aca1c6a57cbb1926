// The CPU's side of the leaves: cutting each job into tasks for the kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <numeric>

#include "engine/product.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/registry.h"
#include "platform/cpu_features.h"
#include "platform/threads.h"
#include "torch/cpu/allocators.h"
#include "torch/ops/leaves/all.h"

namespace torchq::cpu {
namespace {

template <class T>
void add_parts(Array parts_of_sums, int64_t parts, int64_t blocks, Array sums) {
  const T* from = static_cast<const T*>(parts_of_sums.data);
  parallel_for(blocks, parts * blocks, [&](int64_t begin, int64_t end) {
    std::vector<double> totals(end - begin);
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t b = begin; b < end; ++b) totals[b - begin] += from[part * blocks + b];
    }
    std::copy(totals.begin(), totals.end(), static_cast<T*>(sums.data) + begin);
  });
}

Tensor scratch(int64_t elements, const Parameters& parameters) {
  return at::detail::empty_cpu({elements}, parameters.float64 ? at::kDouble : at::kFloat);
}

// Runs body(first_row, end_row) on shares that are whole vectors of rows.
template <class Body>
void for_vectors_of_rows(int64_t rows, int64_t work, Body body) {
  parallel_for(ceil_div(rows, kWidestVector), work, [&](int64_t begin, int64_t end) {
    body(begin * kWidestVector, lesser(end * kWidestVector, rows));
  });
}

const bool kHasBFloat16Products = cpu_features().avx512_bf16;

struct Backend {
  static Tensor empty(at::IntArrayRef size, at::IntArrayRef stride, ScalarType dtype, at::Device) {
    return empty_dense(size, stride, dtype);
  }

  static constexpr auto is_on_host = leaves::is_cpu_tensor;

  static void check_values(const Tensor& parameter, const Requirement& requirement) {
    const Tensor values = parameter.contiguous();
    const int64_t count = values.numel();
    const auto [low, high] = requirement.interval;
    const IntervalCheck check{array_of(values), requirement.float64, low, high};
    const auto first_outside = kernels().first_outside;
    std::atomic<bool> failed{false};
    parallel_for(count, count, [&](int64_t begin, int64_t end) {
      if (first_outside(check, begin, end) < end) failed = true;
    });
    if (!failed) return;
    const int64_t index = first_outside(check, 0, count);
    requirement.reject(only_value(values.view(-1)[index]), count > 1 ? Axis(index) : Axis());
  }

  static Tensor total(const Tensor& sums) {
    Tensor result = at::detail::empty_cpu({}, sums.scalar_type());
    const auto add = sums.scalar_type() == at::kDouble ? add_parts<double> : add_parts<float>;
    add(array_of(sums), sums.numel(), 1, array_of(result));
    return result;
  }

  static void map(at::Device, const Layout& layout, const MapArgs& args) {
    const Tiling tiling(layout);
    run(kernels().map, MapJob{args, tiling}, tiling.tasks(), tiling.elements);
  }

  static void choose(at::Device, const Layout& layout, MapArgs args, bool symmetric) {
    const Tiling split(layout), whole(layout, Tiling::Split::Never);
    // Whole strips are read from memory once, but there must be enough to keep every thread busy.
    const bool few =
        split.elements >= 2 * kElementsPerThread && whole.strips() < 8 * at::get_num_threads();
    const Tiling& tiling = few ? split : whole;
    if (symmetric && args.parameters.zero_point.is_given)
      share_zero_point(args.parameters, tiling.blocks());

    const Tensor partials =
        tiling.parts > 1 ? scratch(2 * tiling.parts * tiling.blocks(), args.parameters) : Tensor();
    const ChooseJob job{{args, tiling}, symmetric, array_of(partials)};
    run(kernels().choose, job, tiling.tasks(), tiling.elements);
    if (tiling.parts == 1) return;
    run(kernels().choose_from_partials, job, tiling.blocks(), partials.numel());
    if (args.output.data) run(kernels().map, job.map, tiling.tasks(), tiling.elements);
  }

  static void backward(at::Device, const Layout& layout, const BackwardArgs& args) {
    const Tiling tiling(layout);
    BackwardJob job{args, tiling};
    if (tiling.parts == 1 || !(args.grad_scale.data || args.grad_shift.data)) {
      return run(kernels().backward, job, tiling.tasks(), tiling.elements);
    }
    const int64_t count = tiling.parts * tiling.blocks();
    const Tensor partials = scratch(2 * count, args.parameters);
    if (args.grad_scale.data) job.grad_scale = array_of(partials);
    if (args.grad_shift.data) job.grad_shift = array_of(partials) + count;
    run(kernels().backward, job, tiling.tasks(), tiling.elements);
    const auto add = args.parameters.float64 ? add_parts<double> : add_parts<float>;
    if (args.grad_scale.data) add(job.grad_scale, tiling.parts, tiling.blocks(), args.grad_scale);
    if (args.grad_shift.data) add(job.grad_shift, tiling.parts, tiling.blocks(), args.grad_shift);
  }

  static void pack(at::Device, const PackArgs& args) {
    run(kernels().pack, args, args.packing.codes, args.packing.codes);
  }

  static void map_range(at::Device device, const RangeArgs& args) {
    const Range range(args.min.value, args.max.value, args.is_signed);
    if (args.op == Op::Quantize) {
      *args.used_min = range.min;
      *args.used_max = range.max;
      return run(kernels().quantize_range, args, args.count, args.count);
    }
    Layout layout;
    layout.append({args.count, args.count});
    Parameters parameters{kNarrowInt8, false, Parameter::number(range.scale)};
    parameters.offset = Parameter::number(range.offset);
    map(device, layout, {Op::Dequantize, parameters, args.input, args.output, {}});
  }

  // A tile of float32 that stays in the second or third cache.
  static constexpr int64_t kDecodedTileElements = 1 << 19;

  // ATen's 16-bit products beat float32 only with instructions of their own, and given many rows.
  static ScalarType product_dtype(ScalarType x, int64_t rows) {
    const bool native = x == at::kBFloat16 && rows >= 128 && kHasBFloat16Products;
    return native || x == at::kDouble ? x : at::kFloat;
  }

  static bool has_float8_product(at::Device) { return false; }

  static bool has_linear(at::Device, const LinearArgs& args) {
    const bool leaves_to_aten =
        args.input.dtype == Dtype::BF16 && product_dtype(at::kBFloat16, args.rows) == at::kBFloat16;
    return !leaves_to_aten && has_linear_kernel(args);
  }

  static void linear(at::Device, const LinearArgs& args) {
    Schedule schedule;
    add_product(schedule, args);
    schedule.run();
  }

  static void search_clips(at::Device, const ClipSearchArgs& args) {
    const auto kernel = kernels().search_clips;
    for_vectors_of_rows(args.rows, 32 * args.rows * args.columns, [&](int64_t row, int64_t end) {
      const at::DataPtr scratch = c10::GetCPUAllocator()->allocate(64 * args.block);
      kernel(args, row, end, static_cast<uint8_t*>(scratch.get()));
    });
  }

  static void round_columns(at::Device, const ColumnArgs& args) {
    const auto kernel = kernels().round_columns;
    for_vectors_of_rows(args.rows, 8 * args.rows * args.count,
                        [&](int64_t row, int64_t end) { kernel(args, row, end); });
  }

  static void search_trellis(at::Device, const TrellisArgs& args) {
    const auto kernel = kernels().search_trellis;
    for_vectors_of_rows(args.rows, 32 * args.rows * args.steps,
                        [&](int64_t row, int64_t end) { kernel(args, row, end); });
  }

  // Fills in a symmetric scheme's zero points, and spares the kernels from reading them back.
  static void share_zero_point(Parameters& parameters, int64_t blocks) {
    const int64_t value = symmetric_zero_point(parameters.qtype);
    const Array zero_points = std::exchange(parameters.zero_point, Parameter::number(value)).array;
    if (zero_points.dtype == Dtype::U16) {
      std::fill_n(static_cast<uint16_t*>(zero_points.data), blocks, value);
    } else {
      memset(zero_points.data, value, blocks * element_size(zero_points.dtype));
    }
  }
};

TORCH_LIBRARY_IMPL(torchq, CPU, m) { register_leaves<Backend>(m); }

}  // namespace
}  // namespace torchq::cpu
