// quantize and fake_quantize, for the types that aren't integers.
#include "kernels/cuda/level_formulas.cuh"
#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

template <Encoded form, class T = float>
using AnyFormula = EncodeLevels<form, T, AnyLevels<Memory, T>>;

template <class X>
void encode_typed(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  const Parameters& parameters = args.parameters;
  if (args.op == Op::FakeQuantize) {
    return launch_map<X, X>(queue, indexer, AnyFormula<Encoded::Decoded>(parameters), args);
  }
  if (args.output.dtype == Dtype::F32) {
    return launch_map<X, float>(queue, indexer, AnyFormula<Encoded::Floating>(parameters), args);
  }
  if (parameters.qtype.bits == 8 && !parameters.qtype.is_block_format()) {
    const EncodeLevels<Encoded::Integer, float, Float8, Formats::Plain> formula(parameters);
    return launch_map<X, uint8_t>(queue, indexer, formula, args);
  }
  const AnyFormula<Encoded::Integer> formula(parameters);
  if (args.packing.codes) return launch_map<X, PackedCodes>(queue, indexer, formula, args);
  launch_map<X, uint8_t>(queue, indexer, formula, args);
}

}  // namespace

void quantize_levels(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  const Parameters& parameters = args.parameters;
  const bool fake = args.op == Op::FakeQuantize, floating = is_floating(args.output.dtype);
  const auto untyped = [&](const auto& formula) {
    launch_untyped_map(queue, indexer, formula, args);
  };
  if (parameters.float64) {
    if (fake) return untyped(AnyFormula<Encoded::Decoded, double>(parameters));
    if (floating) return untyped(AnyFormula<Encoded::Floating, double>(parameters));
    return untyped(AnyFormula<Encoded::Integer, double>(parameters));
  }
  if (!fake && floating && args.output.dtype != Dtype::F32) {
    return untyped(AnyFormula<Encoded::Floating>(parameters));
  }
  with_float_type(args.input.dtype,
                  [&](auto x) { encode_typed<decltype(x)>(queue, indexer, args); });
}

}  // namespace torchq::cuda
