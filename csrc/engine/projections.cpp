#include "engine/projections.h"

#include <cstring>
#include <memory>
#include <utility>

#include "engine/product.h"

namespace torchq::cpu {
namespace {

constexpr int64_t kMostRowsForEachThread = 8;

// The input as some layers read it. Each member is a distance from the start of the staging memory.
struct Staged {
  int64_t input, scales, arranged;
};

class Projections {
 public:
  Projections(int64_t rows, std::span<const Projection> layers, std::span<float* const> outputs)
      : columns_(layers[0].weights.columns) {
    products_.reserve(layers.size());
    for (const Projection& layer : layers) {
      const int64_t block = rows < layer.min_rows ? 0 : layer.input_block;
      Product product{{{layer.weights,
                        rows,
                        {nullptr, block == 0 ? Dtype::F32 : Dtype::I8},
                        layer.bias,
                        {outputs[products_.size()]},
                        nullptr,
                        greater<int64_t>(block, 1),
                        layer.may_round_input},
                       nullptr},
                      layer.input_scale};
      product.plan = product_kernels().plan_linear(product.job);
      product.shares_input = !products_.empty() && read_alike(products_.back(), product);
      product.staged = product.shares_input ? products_.back().staged : stage(product);
      products_.push_back(product);
      tasks += product.plan.tasks, work += work_of(rows, layer.weights.rows, columns_);
      scratch_bytes = greater(scratch_bytes, product.plan.scratch_bytes);
    }
    scratch_bytes = greater<int64_t>(scratch_bytes, row_bytes());
  }

  // The scratch of `prepare` has this much for one row of floats, and then the source's own.
  int64_t row_bytes() const { return round_up(columns_ * sizeof(float) + kSlack, 64); }

  void prepare(const RowSource& source, int64_t begin, int64_t end, uint8_t* staging,
               uint8_t* scratch, bool publishes) const {
    source.for_each_tile(begin, end, scratch + row_bytes(), publishes,
                         [&](int64_t first, int64_t rows, const float* values) {
                           for (const Product& product : products_) {
                             if (product.shares_input) continue;
                             const LinearJob job = product.on(staging);
                             for (int64_t r = 0; r < rows; ++r) {
                               round_row(job, product.input_scale, first + r, values + r * columns_,
                                         scratch);
                             }
                             product.plan.arrange(job, first, first + rows);
                           }
                         });
  }

  void multiply(int64_t begin, int64_t end, uint8_t* staging, uint8_t* scratch) const {
    for (const Product& product : products_) {
      const int64_t first = greater<int64_t>(begin, 0), last = lesser(end, product.plan.tasks);
      if (first < last) product.plan.multiply(product.on(staging), first, last, scratch);
      begin -= product.plan.tasks, end -= product.plan.tasks;
    }
  }

  int64_t tasks = 0, work = 0, staging_bytes = 0, scratch_bytes = 0;

 private:
  struct Product {
    LinearJob job;
    const float* input_scale;
    LinearPlan plan = {};
    Staged staged = {};
    bool shares_input = false;  // with the one before it

    LinearJob on(uint8_t* staging) const {
      LinearJob placed = job;
      placed.input.data = staging + staged.input, placed.arranged = staging + staged.arranged;
      if (job.has_integer_input())
        placed.input_scales = reinterpret_cast<float*>(staging + staged.scales);
      return placed;
    }
  };

  // Whether the kernels of both want the very same arranged input.
  static bool read_alike(const Product& a, const Product& b) {
    const WeightMatrix &first = a.job.weights, &second = b.job.weights;
    const bool scale_alike = a.input_scale && b.input_scale ? *a.input_scale == *b.input_scale
                                                            : a.input_scale == b.input_scale;
    return scale_alike && a.plan.arrange == b.plan.arrange &&
           a.job.input_block == b.job.input_block &&
           first.parameters.qtype.name == second.parameters.qtype.name &&
           first.block_columns == second.block_columns &&
           first.is_shifted() == second.is_shifted() &&
           first.parameters.offset.is_given == second.parameters.offset.is_given &&
           !first.parameters.qtype.is_rotated();
  }

  Staged stage(const Product& product) {
    const auto take = [&](int64_t bytes) {
      return std::exchange(staging_bytes, staging_bytes + round_up(bytes + kSlack, 64));
    };
    const LinearJob& job = product.job;
    const int64_t blocks = job.has_integer_input() ? ceil_div(columns_, job.input_block) : 0;
    return {take(job.rows * columns_ * element_size(job.input.dtype)),
            take(job.rows * blocks * sizeof(float)), take(product.plan.arranged_bytes)};
  }

  void round_row(const LinearJob& job, const float* calibrated, int64_t row, const float* values,
                 uint8_t* scratch) const {
    void* const input = (job.input + row * columns_).data;
    if (!job.has_integer_input()) return void(std::memcpy(input, values, columns_ * sizeof(float)));
    float* const scales =
        const_cast<float*>(job.input_scales) + row * ceil_div(columns_, job.input_block);
    if (calibrated) {
      // Recentring writes whole vectors, which would reach into another thread's row.
      const bool met_nan = kernels_.round(values, columns_, {*calibrated, 128}, scratch);
      kernels_.recentre(scratch, columns_, scratch);
      std::memcpy(input, scratch, columns_);
      *scales = met_nan ? __builtin_nanf("") : *calibrated;
    } else {
      if (const Parameters& p = job.weights.parameters; p.qtype.is_rotated()) {
        float* const rotated = reinterpret_cast<float*>(scratch);
        product_kernels().rotate(std::exchange(values, rotated), columns_, p.tensor_scale, rotated);
      }
      float sum;
      kernels_.round_blocks(
          {values, columns_, job.input_block, static_cast<int8_t*>(input), scales, &sum}, 0, 1);
    }
  }

  const LayerKernels& kernels_ = layer_kernels();
  const int64_t columns_;
  std::vector<Product> products_;
};

}  // namespace

bool has_kernels(const Projection& layer) {
  const auto takes = [&](Dtype dtype) {
    return has_linear_kernel(
        {layer.weights, 1, {nullptr, dtype}, {}, {}, nullptr, layer.input_block});
  };
  const bool may_float = layer.input_block == 0 || layer.min_rows > 1;
  return (layer.input_block == 0 || takes(Dtype::I8)) && (!may_float || takes(Dtype::F32));
}

void add_projections(Schedule& schedule, int64_t rows, RowSource source,
                     std::span<const Projection> layers, std::span<float* const> outputs) {
  const auto all = std::make_shared<const Projections>(rows, layers, outputs);
  const int64_t scratch_bytes =
      greater(all->scratch_bytes, all->row_bytes() + source.scratch_bytes);
  if (rows <= kMostRowsForEachThread) {
    // Each thread prepares the rows for itself, which takes less time than waiting for another.
    return schedule.add(
        all->tasks, all->work, all->staging_bytes + scratch_bytes,
        [=, source = std::move(source)](int64_t begin, int64_t end, Worker& worker) {
          uint8_t* const scratch = worker.scratch + all->staging_bytes;
          if (std::exchange(worker.prepared, 0) != 0 || begin == 0)
            all->prepare(source, 0, rows, worker.scratch, scratch, begin == 0);
          all->multiply(begin, end, worker.scratch, scratch);
        });
  }
  uint8_t* const staging = schedule.borrow<uint8_t>(all->staging_bytes);
  const int64_t work = rows * (layers[0].weights.columns + source.work_in_row);
  schedule.add(rows, work, scratch_bytes,
               [=, source = std::move(source)](int64_t begin, int64_t end, Worker& worker) {
                 all->prepare(source, begin, end, staging, worker.scratch, true);
               });
  schedule.add(all->tasks, all->work, all->scratch_bytes,
               [=](int64_t begin, int64_t end, Worker& worker) {
                 all->multiply(begin, end, staging, worker.scratch);
               });
  schedule.release(staging);
}

// All groups are one stage. A thread prepares the rows of each group that it works on, which are
// mostly its own.
void add_grouped_projections(Schedule& schedule, std::span<const RowGroup> groups, RowSource source,
                             const Projection& stack, int64_t layers, float* output) {
  struct Planned {
    RowGroup group;
    Projections products;
    int64_t end_task;
  };
  const int64_t outputs = stack.weights.rows / layers;
  const auto all = std::make_shared<std::vector<Planned>>();
  all->reserve(groups.size());
  int64_t tasks = 0, work = 0, staging_bytes = 0, scratch_bytes = 0;
  for (const RowGroup& group : groups) {
    Projection layer = stack;
    layer.weights = some_rows(stack.weights, group.layer * outputs, outputs);
    if (layer.bias.data) layer.bias = layer.bias + group.layer * outputs;
    float* const first = output + group.first_row * outputs;
    Projections products(group.rows, {&layer, 1}, {&first, 1});
    tasks += products.tasks, work += products.work;
    staging_bytes = greater(staging_bytes, products.staging_bytes);
    scratch_bytes = greater(scratch_bytes, products.scratch_bytes);
    all->push_back({group, std::move(products), tasks});
  }
  const auto run = [=](int64_t begin, int64_t end, Worker& worker) {
    uint8_t* const scratch = worker.scratch + staging_bytes;
    for (auto each = std::ranges::upper_bound(*all, begin, {}, &Planned::end_task); begin < end;
         begin = each++->end_task) {
      const int64_t first_row = each->group.first_row;
      if (std::exchange(worker.prepared, first_row) != first_row) {
        const auto rows = [&](int64_t row, int64_t count, uint8_t* spare, bool) {
          return source.rows(first_row + row, count, spare, false);
        };
        each->products.prepare({rows, source.tile}, 0, each->group.rows, worker.scratch, scratch,
                               false);
      }
      const int64_t first_task = each->end_task - each->products.tasks;
      each->products.multiply(begin - first_task, end - first_task, worker.scratch, scratch);
    }
  };
  schedule.add(tasks, work, staging_bytes + scratch_bytes, run);
}

}  // namespace torchq::cpu
