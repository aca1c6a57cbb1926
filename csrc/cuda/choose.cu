// choose_qparams, and quantize_dynamic, which keeps a block in registers between its two passes.
#include "cuda/map.cuh"
#include "cuda/reduce.cuh"

namespace torchq::cuda {
namespace {

// A range is (lowest, highest), with zero included. A symmetric one is (0, greatest magnitude).
template <class T>
struct Choice {
  using Value = T;

  Choice(const Parameters& p, bool symmetric)
      : scales(static_cast<T*>(p.scale.data)),
        zero_points(p.zero_point),
        levels(symmetric ? p.qtype.half_levels() - 1 : p.qtype.qmax() - p.qtype.qmin()),
        qmin(p.qtype.qmin()),
        qmax(p.qtype.qmax()),
        middle(symmetric_zero_point(p.qtype)),
        symmetric(symmetric) {}

  __host__ __device__ bool wanted() const { return true; }

  TORCHQ_DEVICE Pair<T> combine(Pair<T> a, Pair<T> b) const {
    return {lesser_or_nan(a.first, b.first), greater_or_nan(a.second, b.second)};
  }

  template <class In, int N>
  TORCHQ_DEVICE void widen(const In& in, const typename In::Raw& raw, Pair<T> (&ranges)[N]) const {
    if (symmetric) {
#pragma unroll
      for (int i = 0; i < In::kWidth; ++i) {
        ranges[i % N].second = greater_or_nan<T>(ranges[i % N].second, fabs(in.get(raw, i)));
      }
    } else {
#pragma unroll
      for (int i = 0; i < In::kWidth; ++i)
        ranges[i % N] = combine(ranges[i % N], {in.get(raw, i), in.get(raw, i)});
    }
  }

  template <class V>
  TORCHQ_DEVICE Affine<T, V> parameters_for(Pair<T> range) const {
    if (symmetric) return {symmetric_scale(range.second, levels), static_cast<V>(middle)};
    const T scale = asymmetric_scale(range.first, range.second, levels);
    return {scale, asymmetric_zero_point<V>(range.first, scale, qmin, qmax)};
  }

  TORCHQ_DEVICE void write(int64_t block, Pair<T> range) const {
    const auto chosen = parameters_for<double>(range);
    scales[block] = chosen.scale;
    cuda::write(zero_points, block, static_cast<int32_t>(chosen.zero_point));
  }

  T* scales;
  Array zero_points;
  T levels;
  int32_t qmin, qmax, middle;
  bool symmetric;
};

template <class T, class In>
struct RangeScan {
  static constexpr int kWidth = In::kWidth, kChunks = 4;
  using Totals = Choice<T>;
  using Raw = typename In::Raw;
  struct Block {};

  TORCHQ_DEVICE Block prepare(int64_t) const { return {}; }
  TORCHQ_DEVICE Raw load(Span span) const { return in.load(span); }

  template <int N>
  TORCHQ_DEVICE void add(Span, const Raw& raw, const Block (&)[N], Pair<T> (&ranges)[N]) const {
    choice.widen(in, raw, ranges);
  }

  In in;
  Choice<T> choice;
};

template <class T, class In>
void scan(Queue& queue, const Indexer& indexer, const MapArgs& args, bool symmetric) {
  const Choice<T> choice(args.parameters, symmetric);
  reduce(queue, indexer, RangeScan<T, In>{{args.input}, choice}, choice);
}

constexpr int kFusedWidth = 16;
using ByteFormula = Encode<Encoded::Integer, float, float>;

// 64 bytes of input a thread.
template <class X>
constexpr int kFusedChunks = 4 / sizeof(X);

template <class X, class Out>
__global__ void __launch_bounds__(kMaxThreads)
    choose_and_quantize(TORCHQ_IN_PLACE Indexer indexer, TORCHQ_IN_PLACE Chunks<kFusedWidth> chunks,
                        TORCHQ_IN_PLACE Teams teams, TORCHQ_IN_PLACE Choice<float> choice,
                        TORCHQ_IN_PLACE ByteFormula formula,
                        TORCHQ_IN_PLACE Typed<X, kFusedWidth> in, TORCHQ_IN_PLACE Out out) {
  constexpr int W = kFusedWidth, kChunks = kFusedChunks<X>;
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
  const auto block =
      formula.derive(choice.parameters_for<float>(combine_team(range[0], teams.size, choice)));
  if (active && member == 0) {
    choice.scales[index] = block.scale;
    static_cast<uint8_t*>(choice.zero_points.data)[index] = static_cast<int32_t>(block.zero_point);
  }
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

// Returns false, having done nothing, for blocks that a thread block can't hold or that are too
// narrow for its vectors.
template <class X>
bool try_fused(Queue& queue, const Indexer& indexer, const MapArgs& args, bool symmetric) {
  const QType& qtype = args.parameters.qtype;
  const bool packed = args.packing.codes != 0;
  if (!args.output.data || qtype.bits > 8 || indexer.columns() < kGroup) return false;
  if (packed && !(packs_directly(args) && indexer.rows_are_multiples_of(kGroup))) return false;
  const Chunks<kFusedWidth> chunks(indexer);
  const int64_t threads = ceil_div(chunks.per_block, kFusedChunks<X>);
  if (threads > kMaxThreads) return false;
  const Teams teams(indexer.blocks, threads, kMaxThreads);
  const auto run = [&](auto out) {
    launch(queue, choose_and_quantize<X, decltype(out)>, teams.thread_blocks(), teams.threads(),
           indexer, chunks, teams, Choice<float>(args.parameters, symmetric),
           ByteFormula(args.parameters), Typed<X, kFusedWidth>{args.input}, out);
  };
  packed ? run(Packed<kFusedWidth>(args.output, qtype))
         : run(Typed<uint8_t, kFusedWidth>{args.output});
  return true;
}

}  // namespace

void choose(Queue& queue, const Layout& layout, const MapArgs& args, bool symmetric) {
  const Indexer indexer(layout);
  bool quantized = false;
  if (args.parameters.float64) {
    scan<double, Untyped<double>>(queue, indexer, args, symmetric);
  } else {
    with_float_type(args.input.dtype, [&](auto x) {
      using X = decltype(x);
      constexpr int W = 16 / sizeof(X);
      quantized = try_fused<X>(queue, indexer, args, symmetric);
      if (quantized) return;
      (suits_width<W>(indexer) ? scan<float, Typed<X, W>>
                               : scan<float, Untyped<float>>)(queue, indexer, args, symmetric);
    });
  }
  if (args.output.data && !quantized) map(queue, layout, args);
}

}  // namespace torchq::cuda
