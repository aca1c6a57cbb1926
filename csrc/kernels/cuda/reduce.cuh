// Reduces each block to a pair of numbers, in an order that depends on the shape alone.
//
// A Reducer has `prepare(block)`, `load(span)` and `add(span, raw, blocks, pairs)`, whose arrays
// have one entry for the chunk or one for each element. Its `totals` has `combine`, for which zeros
// are neutral, and `write(block, pair)`.
#pragma once

#include "kernels/cuda/elements.cuh"

namespace torchq::cuda {

template <class V>
struct alignas(2 * sizeof(V)) Pair {
  V first, second;
};

// Every thread of the thread block must call this, once. Each gets its team's result.
template <class V, class Totals>
TORCHQ_DEVICE Pair<V> combine_team(Pair<V> pair, int team_size, const Totals& totals) {
  const auto combine_lanes = [&](int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= lanes) break;
      pair = totals.combine(pair, {__shfl_xor_sync(~0u, pair.first, distance),
                                   __shfl_xor_sync(~0u, pair.second, distance)});
    }
  };
  combine_lanes(team_size);
  if (team_size <= kWarp) return pair;
  __shared__ Pair<V> of_warp[kMaxThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  if (lane == 0) of_warp[threadIdx.x / kWarp] = pair;
  __syncthreads();
  pair = lane < team_size / kWarp ? of_warp[lane] : Pair<V>{};
  combine_lanes(kWarp);
  return pair;
}

// `partials` is [block][part], or null if a block has one part or nobody wants its result.
template <class Totals>
struct Results {
  using Partial = Pair<typename Totals::Value>;

  Results(Queue& queue, const Totals& totals, int64_t blocks, int64_t parts)
      : totals(totals), parts(parts) {
    if (parts > 1 && totals.wanted()) {
      partials = static_cast<Partial*>(queue.scratch(blocks * parts * sizeof(Partial)));
    }
  }

  TORCHQ_DEVICE void write(int64_t block, int64_t part, Partial pair) const {
    if (!partials) return totals.write(block, pair);
    partials[block * parts + part] = pair;
  }

  Totals totals;
  int64_t parts;
  Partial* partials = nullptr;
};

template <class Totals>
__global__ void __launch_bounds__(kMaxThreads)
    merge_partials(TORCHQ_IN_PLACE Teams teams, TORCHQ_IN_PLACE Results<Totals> results) {
  const int64_t block = teams.task(blockIdx.x, threadIdx.x);
  const int member = teams.member(threadIdx.x);
  typename Results<Totals>::Partial pair{};
  if (block < teams.tasks) {
#pragma unroll 4
    for (int part = member; part < results.parts; part += teams.size) {
      pair = results.totals.combine(pair, results.partials[block * results.parts + part]);
    }
  }
  pair = combine_team(pair, teams.size, results.totals);
  if (block < teams.tasks && member == 0) results.totals.write(block, pair);
}

template <class Totals>
void merge(Queue& queue, const Results<Totals>& results, int64_t blocks) {
  if (!results.partials) return;
  const Teams teams(blocks, ceil_div(results.parts, 4), kMaxThreads);
  launch(queue, merge_partials<Totals>, teams.thread_blocks(), teams.threads(), teams, results);
}

// A team takes one part of one block. Parts alternate, so that memory is read in order.
template <class Reducer>
__global__ void __launch_bounds__(kThreads)
    reduce_along_rows(TORCHQ_IN_PLACE Indexer indexer,
                      TORCHQ_IN_PLACE Chunks<Reducer::kWidth> chunks, TORCHQ_IN_PLACE Teams teams,
                      TORCHQ_IN_PLACE Divider parts, TORCHQ_IN_PLACE Reducer reducer,
                      TORCHQ_IN_PLACE Results<typename Reducer::Totals> results) {
  constexpr int kChunks = Reducer::kChunks;
  int64_t block = teams.task(blockIdx.x, threadIdx.x);
  const bool active = block < teams.tasks;
  const int64_t part = parts.take(block);
  const int member = teams.member(threadIdx.x), sweep = teams.size * kChunks;
  typename decltype(results)::Partial pairs[1]{};
  if (active) {
    const Box box = indexer.box_of(block);
    const typename Reducer::Block blocks[1]{reducer.prepare(block)};
    for (int64_t first = part * sweep + member; first < chunks.per_block;
         first += parts.value() * sweep) {
      Span spans[kChunks];
      typename Reducer::Raw raw[kChunks];
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        raw[c] = reducer.load(spans[c] = chunks.span(indexer, box, first + c * teams.size));
      }
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        if (spans[c].count) reducer.add(spans[c], raw[c], blocks, pairs);
      }
    }
  }
  if (!results.totals.wanted()) return;
  const auto pair = combine_team(pairs[0], teams.size, results.totals);
  if (active && member == 0) results.write(block, part, pair);
}

template <class Reducer>
__global__ void __launch_bounds__(kThreads)
    reduce_down_columns(TORCHQ_IN_PLACE Indexer indexer,
                        TORCHQ_IN_PLACE Columns<Reducer::kWidth> columns,
                        TORCHQ_IN_PLACE Reducer reducer,
                        TORCHQ_IN_PLACE Results<typename Reducer::Totals> results) {
  constexpr int W = Reducer::kWidth, kRows = Reducer::kChunks;
  if (thread_index() >= columns.tasks) return;
  const auto [first_block, part] = columns.task(thread_index());
  const Box box = indexer.box_of(first_block);
  typename Reducer::Block blocks[W];
#pragma unroll
  for (int i = 0; i < W; ++i) blocks[i] = reducer.prepare(first_block + i);
  typename decltype(results)::Partial pairs[W]{};
  const int64_t step = columns.parts.value();
  for (int64_t row = part; row < indexer.rows; row += kRows * step) {
    Span spans[kRows];
    typename Reducer::Raw raw[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      raw[r] = reducer.load(spans[r] = columns.span(indexer, box, row + r * step));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (spans[r].count) reducer.add(spans[r], raw[r], blocks, pairs);
    }
  }
#pragma unroll
  for (int i = 0; i < W; ++i) results.write(first_block + i, part, pairs[i]);
}

// Whether a reducer of this width can take the layout. If not, one of width 1 should.
template <int W>
bool suits_width(const Indexer& indexer) {
  return indexer.columns() > 1 || Columns<W>::suit(indexer);
}

// The thread counts are constants, and not the device's, so that sums round alike on every GPU.
template <class Reducer>
void reduce(Queue& queue, const Indexer& indexer, const Reducer& reducer,
            const typename Reducer::Totals& totals) {
  constexpr int W = Reducer::kWidth;
  constexpr int64_t kColumnThreads = 1 << 18, kRowThreads = 1 << 21;
  if (Columns<W>::suit(indexer)) {
    const int64_t parts =
        lesser(ceil_div(kColumnThreads, indexer.blocks / W), ceil_div(indexer.rows, 32));
    const Columns<W> columns(indexer, parts);
    const Results results(queue, totals, indexer.blocks, parts);
    launch(queue, reduce_down_columns<Reducer>, ceil_div(columns.tasks, kThreads), kThreads,
           indexer, columns, reducer, results);
    return merge(queue, results, indexer.blocks);
  }
  const Chunks<W> chunks(indexer);
  const int64_t threads_per_block = ceil_div(chunks.per_block, Reducer::kChunks);
  Teams teams(indexer.blocks, threads_per_block, kThreads);
  const int64_t parts = lesser(ceil_div(kRowThreads, indexer.blocks * teams.size),
                               ceil_div(threads_per_block, 2 * teams.size));
  teams.tasks *= parts;
  const Results results(queue, totals, indexer.blocks, parts);
  launch(queue, reduce_along_rows<Reducer>, teams.thread_blocks(), teams.threads(), indexer, chunks,
         teams, Divider(parts), reducer, results);
  merge(queue, results, indexer.blocks);
}

}  // namespace torchq::cuda
