// For many input rows, where the products set the time. A task is kTileOutputs outputs of a *band*
// of rows. It transposes their codes into a tile, one chunk at a time, for the whole band to use.
#pragma once

#include "kernels/cpu/matmul/gemm_tile.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Enough to spread the cost of decoding, and few enough for the band's totals to stay in cache.
constexpr int kMaxBandRows = 384;

// Bands are also cut smaller where there would be too few tasks to share.
TORCHQ_NOINLINE int64_t band_rows(const LinearArgs& args) {
  constexpr int kEnoughTasks = 16, kLeastBandRows = 48;
  const int64_t for_sharing =
      lesser(kEnoughTasks / ceil_div(args.weights.rows, kTileOutputs), args.rows / kLeastBandRows);
  const int64_t bands = greater(ceil_div(args.rows, kMaxBandRows), for_sharing);
  return round_up(ceil_div(args.rows, bands), kTileRows);
}

// Fills [groups][kTileVectors] of each. The offsets follow the scales, and after both there is as
// much room again to work in.
TORCHQ_NOINLINE void read_tile_parameters(const GroupReader& reader, int64_t first, int count,
                                          F* scales, F* offsets) {
  const int64_t groups = reader.groups, vectors = offsets - scales;
  float* by_row = reinterpret_cast<float*>(offsets + vectors);
  reader.read_rows(first, count, by_row, by_row + vectors * kWidth);
  for (int kind = 0; kind < 1 + reader.has_offsets; ++kind, by_row += vectors * kWidth) {
    F* by_group = kind == 0 ? scales : offsets;
    memset(by_row + count * groups, 0, (kTileOutputs - count) * groups * sizeof(float));
    for (int64_t g = 0; g < groups; g += 4) {
      for (int v = 0; v < kTileVectors; ++v) {
        F columns[4];
        load_transposed(by_row + v * kWidth * groups + g, groups * sizeof(float), columns);
        for (int c = 0; c < 4; ++c) by_group[(g + c) * kTileVectors + v] = columns[c];
      }
    }
  }
}

// Loads some columns of `count` rows into lanes.
template <class Loader, int chunk_bytes>
TORCHQ_NOINLINE void gather_codes(const WeightMatrix& weights, int64_t first, int count,
                                  int64_t column, int columns,
                                  uint8_t (&to)[kTileOutputs][chunk_bytes]) {
  constexpr int kVectors = chunk_bytes / sizeof(I), kStoredBytes = kVectors * Loader::kStoredBytes;
  const int64_t row_bytes = weights.row_bytes();
  const uint8_t* codes = weights.codes + first * row_bytes + column * Loader::kBits / 8;
  const uint8_t* const end = weights.codes + weights.rows * row_bytes;
  const int bytes = packed_bytes(columns, Loader::kBits);
  if (bytes < kStoredBytes || count < kTileOutputs) memset(to, 0, sizeof(to));
  for (int r = 0; r < count; ++r, codes += row_bytes) {
    const uint8_t* from = codes;
    uint8_t spare[kStoredBytes + Loader::kBytesBeyond];
    if constexpr (Loader::kSpreads) {
      // What follows a row meets zeros, but must be there to read.
      if (end - codes < kStoredBytes + Loader::kBytesBeyond) {
        memset(spare, 0, sizeof(spare));
        from = static_cast<const uint8_t*>(memcpy(spare, codes, bytes));
      }
    } else if (bytes < kStoredBytes) {
      memcpy(to[r], codes, bytes);
      continue;
    }
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      store_raw(reinterpret_cast<int32_t*>(to[r]) + v * kWidth,
                Loader::load(from + v * Loader::kStoredBytes), Whole{});
    }
  }
}

template <class Fields>
class ManyRows {
  using Order = Segments<Fields>;
  using Chunk = typename Order::Chunk;
  using Field = typename Fields::Field;
  static constexpr bool kInteger = Order::kInteger;
  static constexpr int kChunk = Order::kChunk, kCodesInRun = Fields::kCodesInRun;
  static constexpr int kBits = Fields::kBits, kCodesInLane = Fields::kCodesInLane;
  static constexpr int kChunkBytes = kChunk / kCodesInLane * 4;  // once loaded into lanes
  static constexpr int kLines = kChunk * sizeof(typename Fields::Element) / 4;

  struct Workspace {
    Field lines[kLines][kTileVectors];
    F totals[kMaxBandRows][kTileVectors];
    uint8_t codes[kTileOutputs][kChunkBytes];
  };

 public:
  static LinearPlan plan(const LinearArgs& args) {
    const WeightMatrix& weights = args.weights;
    return {Order::arrange, multiply,
            ceil_div(args.rows, band_rows(args)) * ceil_div(weights.rows, kTileOutputs),
            Order::arranged_bytes(args),
            int64_t{sizeof(Workspace)} + 4 * parameter_vectors(weights) * int64_t{sizeof(F)}};
  }

 private:
  static int64_t parameter_vectors(const WeightMatrix& weights) {
    return round_up(weights.groups(), 4) * kTileVectors + 1;
  }

  static void multiply(const LinearJob& job, int64_t first_task, int64_t end_task,
                       uint8_t* scratch) {
    ManyRows kernel(job, scratch);
    const int64_t tiles = ceil_div(job.weights.rows, kTileOutputs), band = band_rows(job);
    for (int64_t task = first_task; task < end_task; ++task) {
      const int64_t first_row = task / tiles * band;
      kernel.run(task % tiles * kTileOutputs, first_row, lesser(job.rows - first_row, band));
    }
  }

  ManyRows(const LinearJob& job, uint8_t* scratch)
      : job_(job),
        weights_(job.weights),
        fields_(weights_.parameters.qtype),
        reader_(Order::reader_of(weights_)),
        row_bytes_(weights_.row_bytes()),
        plain_(Order::is_plain(weights_)),
        work_(*reinterpret_cast<Workspace*>(scratch)),
        scales_(reinterpret_cast<F*>(&work_ + 1)),
        offsets_(scales_ + parameter_vectors(weights_)) {
    tile_.lines = work_.lines;
    tile_.segment_size = Order::segment_size(job);
    if (!reader_.has_offsets) memset(offsets_, 0, (offsets_ - scales_) * sizeof(F));
  }

  void run(int64_t first, int64_t first_row, int rows) {
    const int count = lesser<int64_t>(weights_.rows - first, kTileOutputs);
    read_tile_parameters(reader_, first, count, scales_, offsets_);
    look_ahead(first + count, rows);
    memset(work_.totals, 0, rows * sizeof(work_.totals[0]));
    const Chunk* input = reinterpret_cast<const Chunk*>(job_.arranged) + first_row;
    group_ = 0, left_in_group_ = weights_.block_columns;
    for (int64_t column = 0; column < weights_.columns; column += kChunk, input += job_.rows) {
      tile_.columns = lesser<int64_t>(weights_.columns - column, kChunk);
      prefetch_parameters();
      if (count == kTileOutputs && can_decode_in_place()) {
        decode(weights_.codes + first * row_bytes_ + column * kBits / 8, row_bytes_);
      } else {
        gather_codes<Lanes<kBits, kInteger && Fields::kSpreads>>(weights_, first, count, column,
                                                                 tile_.columns, work_.codes);
        decode(work_.codes[0], kChunkBytes);
      }
      if (column + kChunk < weights_.columns) {
        add_rows(input, rows, work_.totals[0]);
        continue;
      }
      // Rows of the output are far apart, so each misses the cache. The last products hide that.
      for (int r = 0, slice; r < rows; r += slice) {
        slice = rows - r <= 8 ? rows - r : kTileRows;
        prefetch_outputs(job_, first_row + r, slice, first, count);
        add_rows(input + r, slice, work_.totals[r]);
        for (int i = r; kInteger && plain_ && i < r + slice; ++i) {
          for (int v = 0; v < kTileVectors; ++v) work_.totals[i][v] *= scales_[v];
        }
        write_outputs(job_, work_.totals[r], kTileVectors, first_row + r, slice, first, count);
      }
    }
  }

  TORCHQ_INLINE void add_rows(const Chunk* input, int rows, F* totals) {
    if constexpr (Order::kMayBePlain) {
      if (plain_) return add_tile<Field, true>(tile_, input, rows, totals);
    }
    add_tile<Field, false>(tile_, input, rows, totals);
  }

  void look_ahead(int64_t next, int rows) {
    const int64_t count = lesser<int64_t>(weights_.rows - next, kTileOutputs);
    const uint8_t* codes = weights_.codes + next * row_bytes_;
    const int run_bytes = (kInteger ? kCodesInRun : tile_.segment_size) * kBits / 8;
    const int bytes_in_run = ceil_div(kTileOutputs * run_bytes, ceil_div(rows, kTileRows));
    tile_.lookahead = {codes, codes + count * row_bytes_,
                       static_cast<int>(round_up(bytes_in_run, 64))};
    next_parameter_row_ = next;
    end_parameter_row_ = next + count;
  }

  void prefetch_parameters() {
    const int64_t share = ceil_div(kTileOutputs, ceil_div(weights_.columns, kChunk));
    for (int64_t i = 0; i < share && next_parameter_row_ < end_parameter_row_; ++i) {
      reader_.prefetch_rows(next_parameter_row_++, 1);
    }
  }

  // Where the parameters of the next codes are. Padding stays in the last group.
  TORCHQ_INLINE int64_t take_group(int codes) {
    if (left_in_group_ <= 0 && group_ + 1 < reader_.groups) {
      ++group_, left_in_group_ = weights_.block_columns;
    }
    left_in_group_ -= codes;
    return group_ * kTileVectors;
  }

  // The chunk must be whole quads that need no spreading. More than eight rows that are a large
  // power of two apart would also evict one another while they are transposed.
  bool can_decode_in_place() const {
    return !Fields::kSpreads && tile_.columns % 64 == 0 && (kWidth <= 8 || row_bytes_ % 2048 != 0);
  }

  TORCHQ_NOINLINE void decode(const uint8_t* rows, int64_t stride) {
    for (int i = 0; i * tile_.segment_size < tile_.columns; ++i) {
      const int64_t group = take_group(tile_.segment_size);
      tile_.scales[i] = scales_ + group, tile_.offsets[i] = offsets_ + group;
    }

    const Fields fields = fields_;
    Workspace& work = work_;
    const int lanes = round_up(tile_.columns, kRun) / kCodesInLane;
    for (int v = 0; v < kTileVectors; ++v) {
      for (unsigned first = 0; first < static_cast<unsigned>(lanes); first += 4) {
        I codes[4];
        load_transposed(rows + v * kWidth * stride + 4 * first, stride, codes);
#pragma GCC unroll 4
        for (unsigned c = 0; c < 4; ++c) {
          const unsigned lane = first + c;
          Field split[Fields::kFields];
          fields.split(codes[c], split);
#pragma GCC unroll 16
          for (int f = 0; f < Fields::kFields; ++f)
            work.lines[Order::line_of(lane, f)][v] = split[f];
        }
      }
    }
#ifdef TORCHQ_I8MM
    pair_lines(work.lines, round_up(tile_.columns, kRun) / 4);
#endif
  }

  const LinearJob& job_;
  const WeightMatrix& weights_;
  const Fields fields_;
  const GroupReader reader_;
  const int64_t row_bytes_;
  const bool plain_;
  Workspace& work_;
  F *const scales_, *const offsets_;
  WeightTile tile_{};
  int64_t group_ = 0, left_in_group_ = 0, next_parameter_row_ = 0, end_parameter_row_ = 0;
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
