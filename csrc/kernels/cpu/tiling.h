// Cuts a layout into tasks for the threads, and tasks into tiles for the kernels.
//
// The innermost dimension gives the columns and the others the rows. Rows that share their
// parameters are a *band*. A *strip* is a band's share of some consecutive blocks:
//
//            strip 0       strip 1
//          +------+------+------+--+
//   band 0 |    tile     |         |   A task is one strip, or one of its `parts` equal runs of
//          |-------------|         |   tiles. Only the shape decides the cuts, so sums come out the
//          |    tile     |         |   same on any number of threads.
//          +------+------+------+--+
//   band 1 |      :      |      :  |
#pragma once

#include "core/layout.h"

namespace torchq::cpu {

constexpr int kTileElements = 8192;
constexpr int kWidestVector = 16;
// A strip's parameters take one *slot* a block, or one a column when they are spread.
constexpr int kMaxSlots = 1024;
constexpr int kMaxBlocks = 128;

struct Strip {
  int64_t first;  // index of the first block's parameters
  int64_t block;  // columns in a block
  int64_t columns;
  int blocks;
  // Blocks too short to fill vectors have their parameters spread out, one for each column. Short
  // rows are then joined, `repeats` at a time, into one long row.
  bool spread;
  int repeats;

  TORCHQ_INLINE int slots() const { return spread ? static_cast<int>(columns) * repeats : blocks; }
};

// Starts at its strip's first column, or lies within the strip's only block.
struct Tile {
  int64_t offset;
  int64_t row_stride;
  int rows;
  int columns;
};

struct TORCHQ_EXPORT Tiling {
  enum class Split { IntoParts, Never };

  explicit Tiling(const Layout& layout, Split split = Split::IntoParts);

  TORCHQ_INLINE int64_t blocks() const { return bands * blocks_per_band; }
  TORCHQ_INLINE int64_t strips() const { return bands * strips_per_band; }
  TORCHQ_INLINE int64_t tasks() const { return strips() * parts; }

  const Layout& layout;
  int64_t elements, bands, blocks_per_band, strips_per_band, parts;
  int64_t tiles_per_strip, tiles_across, tiles_down;
  int blocks_per_strip, rows_per_tile, repeats;
  bool spread;
};

class Task {
 public:
  Task(const Tiling& tiling, int64_t index);

  // Gives the task's tiles in memory order; false after the last.
  bool next(Tile& tile);

  Strip strip;
  int64_t part;

 private:
  bool locate(int64_t index, Tile& tile) const;

  const Tiling& tiling_;
  int64_t band_, first_column_, next_, end_;
  Tile remainder_{};
};

}  // namespace torchq::cpu
