#include "kernels/cpu/tiling.h"

#include <algorithm>

namespace torchq::cpu {
namespace {

// A reduction keeps one partial result for each part of each block; these bound that memory.
constexpr int64_t kMaxParts = 256;
constexpr int64_t kMaxPartials = 1 << 18;

// A page of float32: narrower strips would defeat the hardware prefetcher.
constexpr int64_t kMinStripColumns = 1024;

// Removes the lowest digit of a mixed-radix number and returns it.
int64_t take_digit(int64_t& number, int64_t radix) {
  const int64_t rest = floor_div(number, radix), digit = number - rest * radix;
  number = rest;
  return digit;
}

}  // namespace

Tiling::Tiling(const Layout& layout, Split split) : layout(layout) {
  const Dim columns = layout.from_inside(0), rows = layout.from_inside(1);
  int64_t planes = 1;
  elements = columns.size * rows.size;
  bands = rows.blocks();
  for (int d = 2; d < layout.rank; ++d) {
    const Dim outer = layout.from_inside(d);
    planes *= outer.block;
    elements *= outer.size;
    bands *= outer.blocks();
  }

  spread = columns.block < 4 * kWidestVector && columns.block % kWidestVector != 0;
  const int64_t wanted_columns =
      spread ? kMaxSlots
             : std::max(floor_div(kTileElements, planes * rows.block), kMinStripColumns);
  blocks_per_band = columns.blocks();
  blocks_per_strip = std::clamp<int64_t>(floor_div(wanted_columns, columns.block), 1,
                                         spread ? kMaxSlots : kMaxBlocks);
  strips_per_band = ceil_div(blocks_per_band, blocks_per_strip);

  const int64_t strip_columns = std::min(blocks_per_strip * columns.block, columns.size);
  repeats = 1;
  if (spread && strips_per_band == 1) {
    repeats = std::min(floor_div(kMaxSlots, strip_columns), ceil_div(rows.block, 8));
    if (repeats > kWidestVector) repeats -= repeats % kWidestVector;
  }
  rows_per_tile = std::max<int64_t>(floor_div(kTileElements, strip_columns * repeats), 1) * repeats;
  tiles_across = ceil_div(strip_columns, kTileElements);
  tiles_down = ceil_div(rows.block, rows_per_tile);
  tiles_per_strip = planes * tiles_down * tiles_across;

  parts = 1;
  if (split == Split::IntoParts && tiles_per_strip > 1) {
    parts = std::clamp<int64_t>(floor_div(kMaxPartials, blocks()), 1,
                                std::min(tiles_per_strip, kMaxParts));
  }
}

Task::Task(const Tiling& tiling, int64_t index) : tiling_(tiling) {
  // Consecutive tasks are neighbours in memory, so threads don't fault in the same pages.
  int64_t strip_index;
  if (tiling.layout.rank <= 1) {
    part = take_digit(index, tiling.parts);
    strip_index = take_digit(index, tiling.strips_per_band);
  } else {
    strip_index = take_digit(index, tiling.strips_per_band);
    part = take_digit(index, tiling.parts);
  }
  band_ = index;
  next_ = floor_div(tiling.tiles_per_strip * part, tiling.parts);
  end_ = floor_div(tiling.tiles_per_strip * (part + 1), tiling.parts);

  const Dim columns = tiling.layout.from_inside(0);
  const int64_t first_block = strip_index * tiling.blocks_per_strip;
  first_column_ = first_block * columns.block;
  strip.first = band_ * tiling.blocks_per_band + first_block;
  strip.block = columns.block;
  strip.blocks = std::min<int64_t>(tiling.blocks_per_strip, tiling.blocks_per_band - first_block);
  strip.columns = std::min(strip.blocks * columns.block, columns.size - first_column_);
  strip.spread = tiling.spread;
  strip.repeats = tiling.repeats;
}

// False if the tile falls beyond the end of a short block.
bool Task::locate(int64_t index, Tile& tile) const {
  const int64_t column = take_digit(index, tiling_.tiles_across) * kTileElements;
  if (column >= strip.columns) return false;
  const int64_t row_size = tiling_.layout.from_inside(0).size;
  tile = {first_column_ + column, row_size, 1,
          static_cast<int>(std::min<int64_t>(strip.columns - column, kTileElements))};

  int64_t band = band_, stride = row_size;
  for (int d = 1; d < tiling_.layout.rank; ++d) {
    const Dim dim = tiling_.layout.from_inside(d);
    const int64_t start = take_digit(band, dim.blocks()) * dim.block;
    const int64_t within = d == 1 ? take_digit(index, tiling_.tiles_down) * tiling_.rows_per_tile
                                  : take_digit(index, dim.block);
    const int64_t left = std::min(dim.block, dim.size - start) - within;
    if (left <= 0) return false;
    if (d == 1) tile.rows = std::min<int64_t>(left, tiling_.rows_per_tile);
    tile.offset += (start + within) * stride;
    stride *= dim.size;
  }
  return true;
}

bool Task::next(Tile& tile) {
  if (remainder_.columns > 0) {
    tile = remainder_;
    remainder_.columns = 0;
    return true;
  }
  while (next_ < end_) {
    if (!locate(next_++, tile)) continue;
    if (strip.repeats > 1) {
      const int joined = tile.rows / strip.repeats, width = strip.slots();
      const int left = tile.rows * tile.columns - joined * width;
      remainder_ = {tile.offset + joined * width, left, 1, left};
      if (joined == 0) return next(tile);
      tile = {tile.offset, width, joined, width};
    }
    return true;
  }
  return false;
}

}  // namespace torchq::cpu
