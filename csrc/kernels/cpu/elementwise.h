// What each instruction set provides. A kernel runs a range of a job's tasks on raw memory: it
// allocates nothing, starts no thread and throws nothing.
#pragma once

#include "core/linear.h"
#include "core/range.h"
#include "core/searches.h"
#include "kernels/cpu/tiling.h"

namespace torchq::cpu {

struct MapJob : MapArgs {
  const Tiling& tiling;
};

// When strips are split, choosing only fills `partials` with each part's lows and highs, as
// [parts][2][blocks]. A symmetric scheme's zero points are not written.
struct ChooseJob {
  MapJob map;
  bool symmetric;
  Array partials;
};

// Here the parameters' gradients are [parts][blocks].
struct BackwardJob : BackwardArgs {
  const Tiling& tiling;
};

// The closed interval that values must lie in, after conversion to the given precision.
struct IntervalCheck {
  Array values;
  bool float64;
  double low, high;
};

// `output` has a row for each of `rows`, which are in range.
struct LookUpJob {
  WeightMatrix table;
  const int64_t* rows;
  Array output;
};

enum class Pooling : uint8_t { Sum, Mean, Max };

// Bag b has the indices from edges[b] to edges[b + 1], and a row of `output`. The edges never fall.
struct PoolJob {
  WeightMatrix table;
  Pooling pooling;
  const int64_t *indices, *edges;
  const float* weights;  // one for each index, or null
  int64_t padding_row;   // is left out of every bag
  Array output;
};

constexpr int kMostPooledColumns = 4096;

// A block must be whole vectors on every instruction set.
TORCHQ_INLINE bool has_pool_kernel(const WeightMatrix& table) {
  const int bits = table.parameters.qtype.bits;
  return (bits == 8 || bits == 4) && !table.parameters.qtype.is_for_matrices() &&
         table.columns <= kMostPooledColumns && table.has_groups_of_multiple(16);
}

struct Kernels {
  void (*map)(const MapJob&, int64_t first_task, int64_t end_task);
  void (*choose)(const ChooseJob&, int64_t first_task, int64_t end_task);
  void (*choose_from_partials)(const ChooseJob&, int64_t first_block, int64_t end_block);
  void (*backward)(const BackwardJob&, int64_t first_task, int64_t end_task);
  void (*pack)(const PackArgs&, int64_t first_code, int64_t end_code);
  void (*quantize_range)(const RangeArgs&, int64_t first_element, int64_t end_element);
  void (*look_up)(const LookUpJob&, int64_t first_row, int64_t end_row);
  // Returns false, with the output unfinished, if an index is out of range.
  bool (*pool)(const PoolJob&, int64_t first_bag, int64_t end_bag);
  // `scratch` is aligned to 64 bytes, and has that many for each element of a block.
  void (*search_clips)(const ClipSearchArgs&, int64_t first_row, int64_t end_row, uint8_t* scratch);
  void (*round_columns)(const ColumnArgs&, int64_t first_row, int64_t end_row);
  void (*search_trellis)(const TrellisArgs&, int64_t first_row, int64_t end_row);
  // The index of the first value that fails, or `end`.
  int64_t (*first_outside)(const IntervalCheck&, int64_t first, int64_t end);
};

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
#endif
#ifdef __aarch64__
extern const Kernels kNeonKernels;
#endif

}  // namespace torchq::cpu
