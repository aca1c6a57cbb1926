// Runs the searches of core/searches.h, with a thread for each row or each block.
#include "core/clip_search.h"
#include "core/column_rounding.h"
#include "core/trellis_search.h"
#include "kernels/cuda/level_formulas.cuh"

namespace torchq::cuda {
namespace {

// `copy` is as large as the matrix, since a search scales its values in place.
__global__ void search_blocks(TORCHQ_IN_PLACE ClipSearchArgs args, int64_t groups, float* copy) {
  const int64_t index = thread_index();
  if (index >= args.rows * groups) return;
  const int64_t column = index % groups * args.block,
                first = index / groups * args.columns + column;
  const int64_t count = lesser(args.columns - column, args.block);
  for (int64_t i = first; i < first + count; ++i) copy[i] = args.matrix[i];
  const Fit<float> fit = search_block<Memory>(args, copy + first, args.importance + column, count);
  args.scale[index] = fit.scale, args.bottom[index] = fit.offset;
}

template <class T>
__global__ void round_rows(TORCHQ_IN_PLACE ColumnArgs args) {
  if (thread_index() < args.rows) round_columns_of<Memory>(args, OneRow<T>{thread_index()});
}

__global__ void search_rows(TORCHQ_IN_PLACE TrellisArgs args) {
  if (thread_index() < args.rows) search_trellis_of(args, OneRow<float>{thread_index()});
}

}  // namespace

void search_clips(Queue& queue, const ClipSearchArgs& args) {
  const int64_t groups = ceil_div(args.columns, args.block);
  auto* copy = static_cast<float*>(queue.scratch(args.rows * args.columns * sizeof(float)));
  launch(queue, search_blocks, ceil_div(args.rows * groups, kThreads), kThreads, args, groups,
         copy);
}

void round_columns(Queue& queue, const ColumnArgs& args) {
  launch(queue, args.targets.dtype == Dtype::F64 ? round_rows<double> : round_rows<float>,
         ceil_div(args.rows, kThreads), kThreads, args);
}

void search_trellis(Queue& queue, const TrellisArgs& args) {
  launch(queue, search_rows, ceil_div(args.rows, kThreads), kThreads, args);
}

}  // namespace torchq::cuda
