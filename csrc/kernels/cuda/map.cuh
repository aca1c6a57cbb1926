// Applies a formula to every element.
#pragma once

#include "kernels/cuda/formulas.cuh"

namespace torchq::cuda {

// Enough loads in flight to keep the memory busy.
template <int W>
constexpr int kChunksPerThread = W == 1 ? 4 : 16 / W;

template <class T, int W>
TORCHQ_DEVICE void shift_in(T (&values)[W], T last) {
#pragma unroll
  for (int i = 1; i < W; ++i) values[i - 1] = values[i];
  values[W - 1] = last;
}

// A warp takes consecutive memory, whatever the blocks:
//
//   | lane 0 | lane 1 | ... | lane 31 | lane 0 | lane 1 | ...
//     W elements each
template <class Formula, class In, class Out>
__global__ void __launch_bounds__(kThreads)
    map_in_memory_order(TORCHQ_IN_PLACE Indexer indexer, TORCHQ_IN_PLACE Formula formula,
                        TORCHQ_IN_PLACE In in, TORCHQ_IN_PLACE Out out) {
  constexpr int W = In::kWidth, kChunks = kChunksPerThread<W>;
  const int lane = threadIdx.x % kWarp;
  const int64_t first = ((thread_index() - lane) * kChunks + lane) * W;
  const int remaining = lesser<int64_t>(indexer.elements - first, kChunks * kWarp * W);
  const auto span_of = [&](int c) {
    return Span{first + c * kWarp * W, min(max(remaining - c * kWarp * W, 0), W)};
  };
  typename In::Raw raw[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) raw[c] = in.load(span_of(c));

  int64_t row_end = 0;
  typename Formula::Block block;
  const auto seek = [&](int64_t element) {
    if (element < row_end) return;
    const Place place = indexer.place_of(element);
    row_end = place.row_end;
    block = formula.prepare(place.block);
  };
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const Span span = span_of(c);
    if (span.count == 0) return;
    seek(span.start);
    typename Formula::Result results[W]{};
    if (span.start + span.count <= row_end && block.ordinary) {
#pragma unroll
      for (int i = 0; i < W; ++i) results[i] = formula.fast(in.get(raw[c], i), block);
    } else {
      // Registers can't be indexed, so this loop moves the values past a fixed position.
      decltype(in.get(raw[c], 0)) values[W];
#pragma unroll
      for (int i = 0; i < W; ++i) values[i] = in.get(raw[c], i);
#pragma unroll(W > 8 ? 4 : 1)
      for (int i = 0; i < W; ++i) {
        if (W > 1 && i < span.count) seek(span.start + i);
        shift_in(results, formula.exact(values[0], block));
        shift_in(values, values[0]);
      }
    }
    out.store(span, results);
  }
}

// For channels innermost: a thread keeps W columns' parameters, and walks down the rows.
template <class Formula, class In, class Out>
__global__ void __launch_bounds__(kThreads)
    map_down_columns(TORCHQ_IN_PLACE Indexer indexer, TORCHQ_IN_PLACE Columns<In::kWidth> columns,
                     TORCHQ_IN_PLACE Formula formula, TORCHQ_IN_PLACE In in,
                     TORCHQ_IN_PLACE Out out) {
  constexpr int W = In::kWidth, kRows = 4;
  if (thread_index() >= columns.tasks) return;
  const auto [first_block, part] = columns.task(thread_index());
  const Box box = indexer.box_of(first_block);
  typename Formula::Block blocks[W]{};
  bool ordinary = true;
#pragma unroll 1
  for (int i = 0; i < W; ++i) {
    shift_in(blocks, formula.prepare(first_block + i));
    ordinary &= blocks[W - 1].ordinary;
  }
  const int64_t step = columns.parts.value();
  for (int64_t row = part; row < indexer.rows; row += kRows * step) {
    Span spans[kRows];
    typename In::Raw raw[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      raw[r] = in.load(spans[r] = columns.span(indexer, box, row + r * step));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (spans[r].count == 0) continue;
      typename Formula::Result results[W];
      if (ordinary) {
#pragma unroll
        for (int i = 0; i < W; ++i) results[i] = formula.fast(in.get(raw[r], i), blocks[i]);
      } else {
#pragma unroll
        for (int i = 0; i < W; ++i) results[i] = formula.exact(in.get(raw[r], i), blocks[i]);
      }
      out.store(spans[r], results);
    }
  }
}

template <class Formula, class In, class Out>
void launch_in_memory_order(Queue& queue, const Indexer& indexer, const Formula& formula, In in,
                            Out out) {
  constexpr int W = In::kWidth;
  launch(queue, map_in_memory_order<Formula, In, Out>,
         ceil_div(indexer.elements, kThreads * kChunksPerThread<W> * W), kThreads, indexer, formula,
         in, out);
}

// Stands for Packed where an element type is expected.
struct PackedCodes {};

template <class T, int W>
auto accessor(Array array, const QType& qtype) {
  if constexpr (std::is_same_v<T, PackedCodes>) {
    return Packed<W>(array, qtype);
  } else {
    return Typed<T, W>{array};
  }
}

// From and To are element types. Stores are coalesced best when a chunk's results fill 16 bytes.
template <class From, class To, class Formula>
void launch_map(Queue& queue, const Indexer& indexer, const Formula& formula, const MapArgs& args) {
  constexpr int W = 16 / sizeof(To);
  constexpr int kColumns = std::is_same_v<To, PackedCodes> || (sizeof(From) < 4 && W > 4) ? 8 : 4;
  const QType& qtype = args.parameters.qtype;
  if (!Columns<kColumns>::suit(indexer)) {
    return launch_in_memory_order(queue, indexer, formula, accessor<From, W>(args.input, qtype),
                                  accessor<To, W>(args.output, qtype));
  }
  // More rows a thread spread the cost of the parameters, but a small tensor needs the threads.
  const int64_t rows_per_thread = clamp<int64_t>(indexer.elements / kColumns >> 18, 4, 32) / 4 * 4;
  const Columns<kColumns> columns(indexer, ceil_div(indexer.rows, rows_per_thread));
  const auto in = accessor<From, kColumns>(args.input, qtype);
  const auto out = accessor<To, kColumns>(args.output, qtype);
  launch(queue, map_down_columns<Formula, std::decay_t<decltype(in)>, std::decay_t<decltype(out)>>,
         ceil_div(columns.tasks, kThreads), kThreads, indexer, columns, formula, in, out);
}

// For the dtypes that have no kernel of their own.
template <class Formula>
void launch_untyped_map(Queue& queue, const Indexer& indexer, const Formula& formula,
                        const MapArgs& args) {
  launch_in_memory_order(queue, indexer, formula, Untyped<double>{args.input},
                         Untyped<double>{args.output});
}

}  // namespace torchq::cuda
