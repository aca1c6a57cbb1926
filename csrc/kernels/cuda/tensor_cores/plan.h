// How a product on tensor cores is divided among thread blocks.
#pragma once

#include "kernels/cuda/kernels.h"

namespace torchq::cuda {

// What one thread block covers in one stage, and the bytes of shared memory that it needs.
struct TileSizes {
  int outputs, rows, columns;
  int stage_bytes, sum_bytes, table_bytes;
};

struct Plan {
  int64_t thread_blocks;
  int passes;         // tiles of rows
  int splits;         // parts of the columns
  int split_columns;  // a whole number of stages
  int depth;          // stages in shared memory, from 2 to 4
  int shared_bytes;
  int block_shift;      // turns a column into its block's index in the row
  float* partial_sums;  // [splits][rows][outputs], if there are several splits
};

Plan plan_for(Queue& queue, const LinearArgs& args, const TileSizes& tile);
void add_partial_sums(Queue& queue, const LinearArgs& args, const Plan& plan);

// Each codec's kernels have a file of their own, so that they compile in parallel.
void multiply_by_int2(Queue& queue, const LinearArgs& args);
void multiply_by_int4(Queue& queue, const LinearArgs& args);
void multiply_by_int8(Queue& queue, const LinearArgs& args);
void multiply_by_e4m3(Queue& queue, const LinearArgs& args);
void multiply_by_levels(Queue& queue, const LinearArgs& args);

}  // namespace torchq::cuda
