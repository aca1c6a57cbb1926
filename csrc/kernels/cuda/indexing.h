// Which elements a CUDA thread handles, and in which block they lie. The host can run all of it.
//
// A *row* is a block's share of the innermost dimension, and is contiguous. A *chunk* is the few
// elements that a thread moves with one vector access.
#pragma once

#include <stdexcept>

#include "core/layout.h"

namespace torchq::cuda {

constexpr int kWarp = 32, kThreads = 256, kMaxThreads = 1024;

// Division of 63-bit numbers as a multiplication (Granlund and Montgomery): GPUs have no divider.
class Divider {
 public:
  Divider() = default;

  explicit Divider(int64_t divisor) : divisor_(divisor) {
    shift_ = divisor == 1 ? 0 : 64 - __builtin_clzll(divisor - 1);
    const unsigned __int128 excess = (uint64_t{1} << shift_) - divisor;
    if (excess != 0) magic_ = static_cast<uint64_t>((excess << 64) / divisor) + 1;
  }

  TORCHQ_INLINE int64_t value() const { return divisor_; }

  TORCHQ_INLINE int64_t quotient(uint64_t n) const {
#ifdef __CUDA_ARCH__
    return (__umul64hi(n, magic_) + n) >> shift_;
#else
    return (static_cast<uint64_t>(static_cast<unsigned __int128>(n) * magic_ >> 64) + n) >> shift_;
#endif
  }

  // Returns the remainder, and leaves the quotient in `n`.
  TORCHQ_INLINE int64_t take(int64_t& n) const {
    const int64_t whole = n;
    n = quotient(n);
    return whole - n * divisor_;
  }

 private:
  int64_t divisor_ = 1;
  uint64_t magic_ = 0;
  int shift_ = 0;
};

struct Span {
  int64_t start;
  int count;  // 0 if there is nothing to do
};

// An element's block, and the end of its row.
struct Place {
  int64_t block, row_end;
};

// A block's first element, and its extents along the two innermost dimensions.
struct Box {
  int64_t block, origin, columns, rows;
};

struct Indexer {
  // Kernel arguments are copied at each launch, so they are kept small.
  static constexpr int kMaxRank = 8;

  struct Extent {
    Divider size, block, blocks;
  };

  explicit Indexer(const Layout& layout) : rank(greater(layout.rank, 1)) {
    if (rank > kMaxRank) {
      throw std::runtime_error("torchq: on CUDA, block_size may divide at most 8 dimensions");
    }
    for (int d = 0; d < rank; ++d) {
      const Dim dim = layout.from_inside(d);
      dims[d] = {Divider(dim.size), Divider(dim.block), Divider(dim.blocks())};
      elements *= dim.size;
      blocks *= dim.blocks();
      if (d > 0) rows *= dim.block;
    }
  }

  TORCHQ_INLINE int64_t width() const { return dims[0].size.value(); }
  TORCHQ_INLINE int64_t columns() const { return dims[0].block.value(); }

  TORCHQ_INLINE bool rows_are_multiples_of(int count) const {
    return width() % count == 0 && columns() % count == 0;
  }

  TORCHQ_INLINE Place place_of(int64_t element) const {
    if (blocks == 1) return {0, elements};
    int64_t outer = element;
    const int64_t column = rank == 1 ? element : dims[0].size.take(outer);
    int64_t block = dims[0].block.quotient(column), stride = 1;
    const int64_t row_end = element - column + lesser((block + 1) * columns(), width());
    TORCHQ_KEEP_LOOP
    for (int d = 1; d < rank; ++d) {
      stride *= dims[d - 1].blocks.value();
      block += dims[d].block.quotient(dims[d].size.take(outer)) * stride;
    }
    return {block, row_end};
  }

  TORCHQ_INLINE Box box_of(int64_t block) const {
    int64_t outer = block, stride = 1;
    const int64_t column = (rank == 1 ? block : dims[0].blocks.take(outer)) * columns();
    Box box{block, column, lesser(columns(), width() - column), 1};
    TORCHQ_KEEP_LOOP
    for (int d = 1; d < rank; ++d) {
      const int64_t first = dims[d].blocks.take(outer) * dims[d].block.value();
      stride *= dims[d - 1].size.value();
      box.origin += first * stride;
      if (d == 1) box.rows = lesser(dims[1].block.value(), dims[1].size.value() - first);
    }
    return box;
  }

  // Rows are numbered as in a whole block. One that a short block lacks starts at -1.
  TORCHQ_INLINE int64_t row_start(const Box& box, int64_t row) const {
    if (rank <= 2) return row < box.rows ? box.origin + row * width() : -1;
    int64_t start = box.origin, stride = 1, outer = dims[0].blocks.quotient(box.block);
    TORCHQ_KEEP_LOOP
    for (int d = 1; d < rank; ++d) {
      const int64_t first = dims[d].blocks.take(outer) * dims[d].block.value();
      const int64_t inside = dims[d].block.take(row);
      if (first + inside >= dims[d].size.value()) return -1;
      stride *= dims[d - 1].size.value();
      start += inside * stride;
    }
    return row == 0 ? start : -1;
  }

  int rank;
  int64_t elements = 1, blocks = 1;
  int64_t rows = 1;       // of a whole block
  Extent dims[kMaxRank];  // innermost first
};

// Cuts a block's rows at multiples of W, so that only the ends of a row miss the vector accesses.
template <int W>
struct Chunks {
  explicit Chunks(const Indexer& indexer)
      : per_row(ceil_div(indexer.columns() + (indexer.rows_are_multiples_of(W) ? 0 : W - 1), W)),
        per_block(per_row.value() * indexer.rows) {}

  TORCHQ_INLINE Span span(const Indexer& indexer, const Box& box, int64_t chunk) const {
    int64_t row_start = box.origin;
    if (indexer.rows > 1) {
      int64_t row = chunk;
      chunk = per_row.take(row);
      row_start = indexer.row_start(box, row);
      if (row_start < 0) return {0, 0};
    }
    const int64_t cut = (row_start & -int64_t{W}) + chunk * W, start = greater(cut, row_start);
    const int64_t end = lesser(cut + W, row_start + box.columns);
    return {start, static_cast<int>(greater<int64_t>(end - start, 0))};
  }

  Divider per_row;
  int64_t per_block;
};

// Threads that share one task: a power of two up to a warp, or else a whole thread block.
struct Teams {
  Teams(int64_t tasks, int64_t wanted, int largest) : tasks(tasks) {
    while (shift < 5 && (1 << shift) < wanted) ++shift;
    size = wanted <= kWarp ? 1 << shift : lesser<int64_t>(ceil_div(wanted, kWarp) * kWarp, largest);
  }

  int threads() const { return size > kWarp ? size : kThreads; }
  int64_t thread_blocks() const { return ceil_div(tasks, threads() / size); }

  TORCHQ_INLINE int member(int thread) const { return size > kWarp ? thread : thread & (size - 1); }

  // May be `tasks` or more, in the last thread block.
  TORCHQ_INLINE int64_t task(int64_t thread_block, int thread) const {
    return size > kWarp ? thread_block : (thread_block * kThreads + thread) >> shift;
  }

  int64_t tasks;
  int size, shift = 0;
};

// For blocks one column wide. A thread takes W neighbouring blocks, and every `parts`-th row.
template <int W>
struct Columns {
  struct Task {
    int64_t first_block, part;
  };

  static bool suit(const Indexer& indexer) {
    return indexer.columns() == 1 && indexer.width() % W == 0;
  }

  Columns(const Indexer& indexer, int64_t parts)
      : across(indexer.width() / W), parts(parts), tasks(indexer.blocks / W * parts) {}

  TORCHQ_INLINE Task task(int64_t index) const {
    const int64_t column = across.take(index), part = parts.take(index);
    return {(index * across.value() + column) * W, part};
  }

  TORCHQ_INLINE static Span span(const Indexer& indexer, const Box& box, int64_t row) {
    const int64_t start = indexer.row_start(box, row);
    return {start, start < 0 ? 0 : W};
  }

  Divider across, parts;
  int64_t tasks;
};

}  // namespace torchq::cuda
