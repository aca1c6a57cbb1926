// quantize and fake_quantize with stochastic rounding, for every type.
#include "kernels/cuda/level_formulas.cuh"
#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

template <class X>
struct Sample {
  X x;
  float noise;
};

// Pairs each element of an accessor with its noise.
template <class In>
struct Noisy {
  static constexpr int kWidth = In::kWidth;

  struct Raw {
    typename In::Raw elements;
    int64_t first, seed;
  };

  TORCHQ_DEVICE Raw load(Span span) const { return {in.load(span), span.start, *seed}; }

  TORCHQ_DEVICE auto get(const Raw& raw, int i) const {
    const auto x = in.get(raw.elements, i);
    return Sample<std::decay_t<decltype(x)>>{x, noise_at(raw.seed, raw.first + i)};
  }

  In in;
  const int64_t* seed;
};

template <Encoded form, class T, class V>
struct EncodeRandomly {
  using Integers = Encode<form, T, V>;
  using Levels = EncodeLevels<form, T, AnyLevels<Memory, T>>;
  using Result = typename Integers::Result;

  struct Block {
    static constexpr bool ordinary = true;
    typename Integers::Block of_integers;
    typename Levels::Block of_levels;
  };

  explicit EncodeRandomly(const Parameters& p)
      : integers(p), levels(p), is_integer(p.qtype.is_integer()) {}

  TORCHQ_DEVICE Block prepare(int64_t block) const {
    return is_integer ? Block{integers.prepare(block), {}} : Block{{}, levels.prepare(block)};
  }

  template <class X>
  TORCHQ_DEVICE Result exact(Sample<X> sample, const Block& both) const {
    const T x = sample.x;
    if (!is_integer) {
      const T ratio = levels.ratio(x, both.of_levels);
      return levels.finish(levels.levels.template random_level<T>(ratio, sample.noise),
                           both.of_levels);
    }
    const auto& block = both.of_integers;
    const auto [low, high] = integers.parameters.steps(block.zero_point);
    return integers.finish(
        random_steps_of<V>((x - block.offset) / block.scale, low, high, sample.noise), block);
  }

  template <class X>
  TORCHQ_DEVICE Result fast(Sample<X> sample, const Block& block) const {
    return exact(sample, block);
  }

  Integers integers;
  Levels levels;
  bool is_integer;
};

template <Encoded form, class X, class Y>
void encode_typed(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  constexpr int W = 16 / (sizeof(X) > sizeof(Y) ? sizeof(X) : sizeof(Y));
  launch_in_memory_order(queue, indexer, EncodeRandomly<form, float, float>(args.parameters),
                         Noisy<Typed<X, W>>{{args.input}, args.seed}, Typed<Y, W>{args.output});
}

template <Encoded form>
void encode_untyped(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  const auto run = [&](const auto& formula) {
    launch_in_memory_order(queue, indexer, formula, Noisy<Untyped<double>>{{args.input}, args.seed},
                           Untyped<double>{args.output});
  };
  if (args.parameters.float64) return run(EncodeRandomly<form, double, double>(args.parameters));
  run(EncodeRandomly<form, float, double>(args.parameters));
}

}  // namespace

void quantize_randomly(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  const Dtype output = args.output.dtype;
  const bool fake = args.op == Op::FakeQuantize;
  if (steps_fit_float32(args.op, args.parameters, args.input.dtype) &&
      (fake || output == Dtype::F32 || element_size(output) == 1)) {
    return with_float_type(args.input.dtype, [&](auto x) {
      using X = decltype(x);
      if (fake) return encode_typed<Encoded::Decoded, X, X>(queue, indexer, args);
      if (output == Dtype::F32)
        return encode_typed<Encoded::Floating, X, float>(queue, indexer, args);
      encode_typed<Encoded::Integer, X, uint8_t>(queue, indexer, args);
    });
  }
  if (fake) return encode_untyped<Encoded::Decoded>(queue, indexer, args);
  if (is_floating(output)) return encode_untyped<Encoded::Floating>(queue, indexer, args);
  encode_untyped<Encoded::Integer>(queue, indexer, args);
}

}  // namespace torchq::cuda
