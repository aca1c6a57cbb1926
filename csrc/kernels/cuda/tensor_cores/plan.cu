// Chooses a product's kernel and its grid, and adds up the sums of its splits.
#include "kernels/cuda/tensor_cores/plan.h"
#include "kernels/cuda/tensor_cores/scalings.cuh"

namespace torchq::cuda {
namespace {

constexpr int kMostDepth = 4;
// A shorter row takes less time than the launch that would add up its splits.
constexpr int kLeastStagesToSplit = 4;

__global__ void __launch_bounds__(kThreads)
    add_splits_kernel(TORCHQ_IN_PLACE Product product, const float* partial_sums, int splits) {
  const int64_t count = product.rows * product.outputs, index = thread_index();
  if (index >= count) return;
  float sum = 0;
  for (int split = 0; split < splits; ++split) sum += partial_sums[split * count + index];
  const int row = floor_div(index, product.outputs);
  product.finish(row, index - row * product.outputs, sum);
}

using Multiply = void (*)(Queue&, const LinearArgs&);

Multiply kernels_for(const QType& qtype) {
  if (qtype.float8 == Float8Dtype::E4M3Fn) return multiply_by_e4m3;
  if (!qtype.is_integer()) return qtype.bits == 4 ? multiply_by_levels : nullptr;
  if (qtype.bits == 8) return multiply_by_int8;
  return qtype.bits == 4 ? multiply_by_int4 : qtype.bits == 2 ? multiply_by_int2 : nullptr;
}

}  // namespace

Plan plan_for(Queue& queue, const LinearArgs& args, const TileSizes& tile) {
  const WeightMatrix& weights = args.weights;
  const Device device = queue.device();
  Plan plan{};
  plan.passes = ceil_div(args.rows, tile.rows);
  const int64_t tiles = ceil_div(weights.rows, tile.outputs) * plan.passes;
  const int64_t stages = ceil_div(weights.columns, tile.columns);
  const int64_t wanted = stages < kLeastStagesToSplit ? 1 : device.multiprocessors / tiles;
  const int64_t split_stages = ceil_div(stages, greater<int64_t>(wanted, 1));
  plan.splits = ceil_div(stages, split_stages);
  plan.split_columns = split_stages * tile.columns;
  plan.thread_blocks = tiles * plan.splits;
  plan.depth = lesser(kMostDepth, (device.shared_bytes - tile.table_bytes) / tile.stage_bytes);
  plan.shared_bytes = tile.table_bytes + greater(plan.depth * tile.stage_bytes, tile.sum_bytes);
  plan.block_shift = weights.groups() == 1 ? 31 : __builtin_ctzll(weights.block_columns);
  if (plan.splits > 1) {
    const int64_t count = plan.splits * args.rows * weights.rows;
    plan.partial_sums = static_cast<float*>(queue.scratch(count * sizeof(float)));
  }
  return plan;
}

void add_partial_sums(Queue& queue, const LinearArgs& args, const Plan& plan) {
  launch(queue, add_splits_kernel, ceil_div(args.rows * args.weights.rows, kThreads), kThreads,
         Product(args), plan.partial_sums, plan.splits);
}

bool suits_tensor_cores(const Queue& queue, const LinearArgs& args) {
  const WeightMatrix& weights = args.weights;
  const int bits = weights.parameters.qtype.bits, piece = bits == 8 ? 16 : 32;
  const int64_t block = weights.block_columns;
  const bool has_whole_pieces = weights.groups() == 1 || Nvfp4Scales::suits(weights) ||
                                (block >= piece && (block & (block - 1)) == 0);
  // A new GPU may be running code that was compiled for an older one, which has empty kernels.
  return kernels_for(weights.parameters.qtype) && args.input.dtype != Dtype::F32 &&
         weights.columns % piece == 0 && has_whole_pieces &&
         weights.rows * weights.groups() <= INT32_MAX &&
         reinterpret_cast<uintptr_t>(weights.codes) % (piece * bits / 8) == 0 &&
         queue.compiled_capability(reinterpret_cast<const void*>(add_splits_kernel)) >= 80;
}

void linear_on_tensor_cores(Queue& queue, const LinearArgs& args) {
  kernels_for(args.weights.parameters.qtype)(queue, args);
}

}  // namespace torchq::cuda
