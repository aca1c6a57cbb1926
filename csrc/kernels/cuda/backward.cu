// The fused backward pass: the input's gradient and both parameters' sums from one read.
#include "kernels/cuda/level_formulas.cuh"
#include "kernels/cuda/reduce.cuh"

namespace torchq::cuda {
namespace {

template <class T, class V>
struct Sums {
  using Value = V;

  __host__ __device__ bool wanted() const { return grad_scale || grad_shift; }

  TORCHQ_DEVICE Pair<V> combine(Pair<V> a, Pair<V> b) const {
    return {a.first + b.first, a.second + b.second};
  }

  TORCHQ_DEVICE void write(int64_t block, Pair<V> sums) const {
    if (grad_scale) grad_scale[block] = sums.first;
    if (grad_shift) grad_shift[block] = sums.second;
  }

  T *grad_scale, *grad_shift;
};

// What the gradients use of ParameterReader, for a type that isn't an integer.
template <class T, class V>
struct LevelReader {
  static constexpr bool has_offset = false;

  explicit LevelReader(const Parameters& p) : scales(p), levels(p.qtype) {}

  TORCHQ_DEVICE Affine<T, V> operator[](int64_t block) const { return {scales[block].scale, 0}; }
  TORCHQ_DEVICE const auto& steps(V) const { return levels; }

  ScaleReader<T> scales;
  AnyLevels<Memory, T> levels;
};

template <Op op, class T, class V, class Reader, class In, class Grad>
struct StraightThrough {
  static constexpr int kWidth = In::kWidth, kChunks = kWidth == 1 ? 4 : 2;
  using Totals = Sums<T, V>;
  using Block = Affine<T, V>;

  struct Raw {
    typename In::Raw input;
    typename Grad::Raw grad;
  };

  TORCHQ_DEVICE Block prepare(int64_t block) const { return parameters[block]; }
  TORCHQ_DEVICE Raw load(Span span) const { return {input.load(span), grad.load(span)}; }

  template <int N>
  TORCHQ_DEVICE void add(Span span, const Raw& raw, const Block (&blocks)[N],
                         Pair<V> (&sums)[N]) const {
    T for_input[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const auto [scale, zero_point, offset] = blocks[i % N];
      const V x = input.get(raw.input, i);
      const V operand =
          op == Op::Dequantize ? x - zero_point : (static_cast<T>(x) - offset) / scale;
      const auto share =
          straight_through<op, V>(grad.get(raw.grad, i), operand, scale,
                                  parameters.steps(zero_point), parameters.has_offset);
      for_input[i] = share.input;
      sums[i % N].first += share.scale;
      sums[i % N].second += share.shift;
    }
    if (grad_input.array.data) grad_input.store(span, for_input);
  }

  Reader parameters;
  In input, grad_input;
  Grad grad;
};

template <Op op, class T, class V, class In, class Grad>
void run(Queue& queue, const Indexer& indexer, const BackwardArgs& args) {
  const auto with_reader = [&](auto reader) {
    const StraightThrough<op, T, V, decltype(reader), In, Grad> reducer{
        reader, {args.input}, {args.grad_input}, {args.grad}};
    reduce(queue, indexer, reducer,
           {static_cast<T*>(args.grad_scale.data), static_cast<T*>(args.grad_shift.data)});
  };
  if (args.parameters.qtype.is_integer())
    return with_reader(ParameterReader<T, V>(args.parameters));
  with_reader(LevelReader<T, V>(args.parameters));
}

template <Op op, class T, class V>
void run_untyped(Queue& queue, const Indexer& indexer, const BackwardArgs& args) {
  run<op, T, V, Untyped<V>, Untyped<V>>(queue, indexer, args);
}

// Vector kernels cover what training meets: values of any float type, and codes in float32.
template <Op op>
void backward_of(Queue& queue, const Indexer& indexer, const BackwardArgs& args) {
  if (args.parameters.float64) return run_untyped<op, double, double>(queue, indexer, args);
  if (!steps_fit_float32(op, args.parameters, args.input.dtype) || args.grad.dtype == Dtype::F64) {
    return run_untyped<op, float, double>(queue, indexer, args);
  }
  const Dtype values = (op == Op::Dequantize ? args.grad : args.input).dtype;
  const Dtype other = (op == Op::Dequantize ? args.input : args.grad).dtype;
  with_float_type(values, [&](auto value) {
    using X = decltype(value);
    using In = std::conditional_t<op == Op::Dequantize, float, X>;
    using Grad = std::conditional_t<op == Op::Quantize, float, X>;
    constexpr int W = 16 / sizeof(In);
    if (other != (op == Op::FakeQuantize ? values : Dtype::F32) || !suits_width<W>(indexer)) {
      return run_untyped<op, float, float>(queue, indexer, args);
    }
    run<op, float, float, Typed<In, W>, Typed<Grad, W>>(queue, indexer, args);
  });
}

}  // namespace

void backward(Queue& queue, const Layout& layout, const BackwardArgs& args) {
  const Indexer indexer(layout);
  if (args.op == Op::Quantize) return backward_of<Op::Quantize>(queue, indexer, args);
  if (args.op == Op::Dequantize) return backward_of<Op::Dequantize>(queue, indexer, args);
  backward_of<Op::FakeQuantize>(queue, indexer, args);
}

}  // namespace torchq::cuda
