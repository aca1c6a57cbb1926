// For few input rows, where the weights' bytes set the time. A task is one vector of outputs.
//
// Their rows are adjacent in memory. A chunk of them is transposed into the first cache, still
// packed, and each lane of codes is then split in registers and meets every row of the input:
//
//   stored row 0    | a0 a1 a2 ...          lane 0   | a0 b0 c0 ...
//   stored row 1    | b0 b1 b2 ...    ->    lane 1   | a1 b1 c1 ...    x   input[0], input[1] ...
//
// Memory serves one stream faster than many, so the next task's rows are fetched in the order of
// their addresses. A processor drops prefetches that come in a burst, so one goes with each lane.
#pragma once

#include "kernels/cpu/matmul/group_ring.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <int count, class Visit>
TORCHQ_INLINE void unrolled(Visit visit) {
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) visit(i);
}

// Writes each lane of some columns of `count` rows as a vector. What follows a row meets zeros, so
// it may be any codes, unless those can be NaN.
template <class Loader, bool has_nan>
TORCHQ_NOINLINE void transpose_codes(const WeightMatrix& weights, int64_t first, int count,
                                     int64_t column, int columns, I* lanes) {
  constexpr int kRead = Loader::kStoredBytes + Loader::kBytesBeyond;
  const int64_t row_bytes = weights.row_bytes();
  // How far it is safe to read, from the start of the last of the rows.
  const int64_t room =
      count < kWidth ? 0 : row_bytes * (has_nan ? 1 : weights.rows - first - (kWidth - 1));
  int64_t offset = column * Loader::kBits / 8;
  for (int done = 0; done < round_up(columns, kRun);
       done += Loader::kCodesInVector, offset += Loader::kStoredBytes) {
    const uint8_t* row = weights.codes + first * row_bytes + offset;
    int64_t stride = row_bytes;
    uint8_t spare[kWidth][kRead];
    if (offset + kRead > room) [[unlikely]] {
      memset(spare, 0, sizeof(spare));
      for (int r = 0; r < count && offset < row_bytes; ++r)
        memcpy(spare[r], row + r * row_bytes, lesser<int64_t>(row_bytes - offset, kRead));
      row = spare[0], stride = kRead;
    }
    // This asks again for any line whose prefetch was dropped.
    const int64_t ahead = offset + 256 + (offset + 256 < row_bytes ? 0 : (kWidth - 1) * row_bytes);
    if (offset % 64 < Loader::kStoredBytes) {
      unrolled<kWidth>([&](int r) TORCHQ_INLINE_LAMBDA {
        prefetch<64>(weights.codes + first * row_bytes, ahead + r * row_bytes);
      });
    }
    I vectors[kWidth];
    unrolled<kWidth>([&](int r)
                         TORCHQ_INLINE_LAMBDA { vectors[r] = Loader::load(row + r * stride); });
    transpose(vectors);
    unrolled<kWidth>([&](int r) TORCHQ_INLINE_LAMBDA { *lanes++ = vectors[r]; });
  }
}

template <class Fields>
class FewRows {
  using Order = Segments<Fields>;
  using Chunk = typename Order::Chunk;
  using Field = typename Fields::Field;
  using Sum = typename Fields::Sum;
  static constexpr int kChunk = Order::kChunk, kCodesInLane = Fields::kCodesInLane;
  // The rows whose sums are in registers at once: a *bunch*.
  static constexpr int kBunch = Order::kInteger && kWidth == 16 ? 8 : 4;
  static constexpr int kLaneBytes = kWidth * kCodesInLane * Fields::kBits / 8;  // as stored

 public:
  // With more rows than these, splitting the codes just once costs less.
  static constexpr int kMostRows = Order::kInteger ? kMostRowsInGemv : 4;

  static LinearPlan plan(const LinearArgs& args) {
    return {Order::arrange, multiply, ceil_div(args.weights.rows, kWidth),
            Order::arranged_bytes(args), GroupRing::scratch_bytes(args.weights)};
  }

  static void multiply(const LinearJob& job, int64_t task, int64_t end_task, uint8_t* scratch) {
    using Loader = Lanes<Fields::kBits, Order::kInteger && Fields::kSpreads>;
    const WeightMatrix& weights = job.weights;
    const GroupReader reader = Order::reader_of(weights);
    GroupRing groups(reader, scratch);
    const bool is_plain = Order::is_plain(weights);
    const auto kernel = is_plain ? kernel_for<Order::kMayBePlain> : kernel_for<false>;
    const int bunches = ceil_div(job.rows, kBunch), bunch = ceil_div(job.rows, bunches);
    const int last = (bunches - 1) * bunch;
    const auto add = kernel(bunch), add_last = kernel(job.rows - last);
    const int64_t groups_in_chunk =
        ceil_div(kChunk, weights.block_columns) + (kChunk % weights.block_columns != 0);
    Progress p(weights, groups, Order::segment_size(job), kLaneBytes / bunches);
    F totals[kMostRows];
    for (; task < end_task; ++task) {
      const int64_t first = task * kWidth;
      const int count = lesser<int64_t>(weights.rows - first, kWidth);
      groups.start(first, count);
      prefetch_outputs(job, 0, job.rows, first, count);
      memset(totals, 0, job.rows * sizeof(F));
      p.position = {0, weights.block_columns};
      const Chunk* input = reinterpret_cast<const Chunk*>(job.arranged);
      for (int64_t start = 0; start < weights.columns; start += kChunk, input += job.rows) {
        const int columns = lesser<int64_t>(weights.columns - start, kChunk);
        groups.read_up_to(p.position.group + groups_in_chunk);
        transpose_codes<Loader, Fields::kHasNan>(weights, first, count, start, columns, p.lanes);
        p.next = weights.codes + (first + kWidth) * weights.row_bytes() +
                 start / kCodesInLane * kLaneBytes;
        for (int row = 0; row < last; row += bunch) add(p, input + row, columns, totals + row);
        p.position = add_last(p, input + last, columns, totals + last);
      }
      for (int r = 0; Order::kInteger && is_plain && r < job.rows; ++r)
        totals[r] *= groups.scale(0);
      write_outputs(job, totals, 1, 0, job.rows, first, count);
    }
  }

 private:
  struct Position {
    int64_t group, left_in_group;
  };

  // Where a task has got to.
  struct Progress {
    Progress(const WeightMatrix& weights, const GroupRing& ring, int size, int pace)
        : fields(weights.parameters.qtype),
          groups(ring),
          segment_size(size),
          pace(pace),
          block_columns(weights.block_columns) {}

    I lanes[kChunk / kCodesInLane];
    const Fields fields;
    const GroupRing& groups;
    const int segment_size;
    const int pace;  // each bunch prefetches its share
    const int64_t block_columns;
    const uint8_t* next = nullptr;  // to prefetch
    Position position{};
  };

  template <bool plain, int rows = kBunch>
  static auto kernel_for(int64_t wanted) {
    if constexpr (rows > 1) {
      if (wanted < rows) return kernel_for<plain, rows - 1>(wanted);
    }
    return &add_chunk<rows, plain>;
  }

  template <int rows, bool plain>
  static TORCHQ_NOINLINE Position add_chunk(Progress& p, const Chunk* input, int columns,
                                            F* results) {
    // A floating segment is one long chain of products, so several must be under way at once.
    constexpr int kSegments = Order::kInteger || !kUnrollsRareCases || rows > 2 ? 1 : 4 / rows;
    const Fields fields = p.fields;
    const int size = p.segment_size;
    const uint8_t* next = p.next;
    int64_t group = p.position.group, left_in_group = p.position.left_in_group, segment = 0;
    const int64_t pace = p.pace;
    F totals[rows];
    unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA { totals[r] = results[r]; });
    const auto add_segments = [&](auto count) TORCHQ_INLINE_LAMBDA {
      Sum sums[count][rows] = {};
      unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA {
        sums[0][r] = start_segment<Field, plain>(input[r], segment);
      });
      size_t column = segment * size;
      const size_t end = lesser<size_t>(column + size, columns);
      do {
        add_runs(fields, p.lanes + column / kCodesInLane, input, column, size, next, pace, sums);
      } while ((column += Fields::kCodesInRun) < end);
      unrolled<count>([&](int s) TORCHQ_INLINE_LAMBDA {
        const F &scale = p.groups.scale(group), &offset = p.groups.offset(group);
        unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA {
          totals[r] =
              add_segment<Field, plain>(totals[r], sums[s][r], scale, offset, input[r], segment);
        });
        ++segment;
        if (Order::kInteger && plain) return;
        if ((left_in_group -= size) <= 0) ++group, left_in_group = p.block_columns;
      });
    };
    if constexpr (kSegments > 1) {
      while ((segment + kSegments) * size <= columns)
        add_segments(std::integral_constant<int, kSegments>{});
    }
    while (segment * size < columns) add_segments(std::integral_constant<int, 1>{});
    unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA { results[r] = totals[r]; });
    p.next = next;
    return {group, left_in_group};
  }

  // Adds the run at this column, and at the same place in each of the next segments.
  template <int segments, int rows>
  static TORCHQ_INLINE void add_runs(const Fields& fields, const I* lanes, const Chunk* input,
                                     size_t column, size_t size, const uint8_t*& next, int64_t pace,
                                     Sum (&sums)[segments][rows]) {
    constexpr int kColumnsInLine = 4 / sizeof(typename Fields::Element);
    constexpr int kLanes = Fields::kCodesInRun / kCodesInLane;
    const auto add_lane = [&](unsigned lane) TORCHQ_INLINE_LAMBDA {
      Field split[segments][Fields::kFields];
      unrolled<segments>([&](int s) TORCHQ_INLINE_LAMBDA {
        if ((lane * segments + s) % (64 / kLaneBytes) == 0) prefetch_in_order(next);
        next += pace;
        fields.split(lanes[s * (size / kCodesInLane) + lane], split[s]);
      });
      unrolled<Fields::kFields>([&](int f) TORCHQ_INLINE_LAMBDA {
        unrolled<segments>([&](int s) TORCHQ_INLINE_LAMBDA {
          const size_t at = column + s * size + Order::line_of(lane, f) * kColumnsInLine;
          unrolled<rows>([&](int r) TORCHQ_INLINE_LAMBDA {
            sums[s][r] = add_products(sums[s][r], split[s][f], broadcast<Field>(input[r], at));
          });
        });
      });
    };
    if constexpr (Order::kInteger && kUnrollsRareCases && Fields::kCodesInRun == kRun) {
      unrolled<kLanes>(add_lane);
    } else {
#pragma GCC unroll 1
      for (unsigned lane = 0; lane < kLanes; ++lane) add_lane(lane);
    }
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
