// Choosing parameters, alone or fused with quantizing, which keeps a block in registers meanwhile.
//
// A Choice is a reducer's `totals`. Its `widen` takes a chunk into a range, and its `settle` gives
// a range's parameters in the form that a formula's `derive` takes.
#pragma once

#include "kernels/cuda/map.cuh"
#include "kernels/cuda/reduce.cuh"

namespace torchq::cuda {

template <class Choice, class In>
struct RangeScan {
  static constexpr int kWidth = In::kWidth, kChunks = 4;
  using Totals = Choice;
  using Raw = typename In::Raw;
  struct Block {};

  TORCHQ_DEVICE Block prepare(int64_t) const { return {}; }
  TORCHQ_DEVICE Raw load(Span span) const { return in.load(span); }

  template <class Range, int N>
  TORCHQ_DEVICE void add(Span, const Raw& raw, const Block (&)[N], Range (&ranges)[N]) const {
    choice.widen(in, raw, ranges);
  }

  In in;
  Choice choice;
};

template <template <class> class Choice, class... Options>
void choose_then_map(Queue& queue, const Layout& layout, const MapArgs& args, Options... options) {
  const Indexer indexer(layout);
  const auto scan = [&](auto precision, auto in) {
    using Totals = Choice<decltype(precision)>;
    const Totals choice(args.parameters, options...);
    reduce(queue, indexer, RangeScan<Totals, decltype(in)>{in, choice}, choice);
  };
  if (args.parameters.float64) {
    scan(double{}, Untyped<double>{args.input});
  } else {
    with_float_type(args.input.dtype, [&](auto x) {
      constexpr int W = 16 / sizeof(x);
      if (suits_width<W>(indexer)) return scan(float{}, Typed<decltype(x), W>{args.input});
      scan(float{}, Untyped<float>{args.input});
    });
  }
  if (args.output.data) map(queue, layout, args);
}

constexpr int kFusedWidth = 16, kFusedBytes = 64;  // of input, for each thread

template <class Choice, class Formula, class X, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    choose_and_quantize(TORCHQ_IN_PLACE Indexer indexer, TORCHQ_IN_PLACE Chunks<kFusedWidth> chunks,
                        TORCHQ_IN_PLACE Teams teams, TORCHQ_IN_PLACE Choice choice,
                        TORCHQ_IN_PLACE Formula formula, TORCHQ_IN_PLACE Typed<X, kFusedWidth> in,
                        TORCHQ_IN_PLACE Out out) {
  constexpr int W = kFusedWidth, kChunks = kFusedBytes / W / sizeof(X);
  const int64_t index = teams.task(blockIdx.x, threadIdx.x);
  const int member = teams.member(threadIdx.x);
  const bool active = index < teams.tasks;
  const Box box = indexer.box_of(index);
  Span spans[kChunks];
  typename Typed<X, W>::Raw raw[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    spans[c] = chunks.span(indexer, box, member + c * teams.size);
    if (!active) spans[c].count = 0;
    raw[c] = in.load(spans[c]);
  }
  Pair<float> range[1]{};
#pragma unroll
  for (int c = 0; c < kChunks; ++c) choice.widen(in, raw[c], range);
  const auto block = formula.derive(
      choice.settle(combine_team(range[0], teams.size, choice), index, active && member == 0));
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (spans[c].count == 0) continue;
    int32_t codes[W];
    if (block.ordinary) {
#pragma unroll
      for (int i = 0; i < W; ++i) codes[i] = formula.fast(in.get(raw[c], i), block);
    } else {
#pragma unroll
      for (int i = 0; i < W; ++i) codes[i] = formula.exact(in.get(raw[c], i), block);
    }
    out.store(spans[c], codes);
  }
}

inline int64_t fused_threads(const Indexer& indexer, const MapArgs& args) {
  return ceil_div(Chunks<kFusedWidth>(indexer).per_block,
                  kFusedBytes / kFusedWidth / element_size(args.input.dtype));
}

// False for blocks that a thread block can't hold, or that are too narrow for its vectors.
inline bool can_fuse(const Indexer& indexer, const MapArgs& args) {
  if (!args.output.data || args.parameters.float64 || args.parameters.qtype.bits > 8) return false;
  if (args.packing.codes && !(packs_directly(args) && indexer.rows_are_multiples_of(kGroup)))
    return false;
  return indexer.columns() >= kGroup && fused_threads(indexer, args) <= kMaxThreads;
}

// To is the codes' element type.
template <class To, class Choice, class Formula>
void fuse(Queue& queue, const Indexer& indexer, const MapArgs& args, const Choice& choice) {
  const Teams teams(indexer.blocks, fused_threads(indexer, args), kMaxThreads);
  auto out = accessor<To, kFusedWidth>(args.output, args.parameters.qtype);
  with_float_type(args.input.dtype, [&](auto x) {
    using X = decltype(x);
    launch(queue, choose_and_quantize<Choice, Formula, X, decltype(out)>, teams.thread_blocks(),
           teams.threads(), indexer, Chunks<kFusedWidth>(indexer), teams, choice,
           Formula(args.parameters), Typed<X, kFusedWidth>{args.input}, out);
  });
}

}  // namespace torchq::cuda
