// quantize and fake_quantize.
#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

template <Encoded form>
void encode_untyped(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  if (args.parameters.float64) {
    return launch_untyped_map(queue, indexer, Encode<form, double, double>(args.parameters), args);
  }
  launch_untyped_map(queue, indexer, Encode<form, float, double>(args.parameters), args);
}

template <class X>
void encode_typed(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  const Parameters& parameters = args.parameters;
  if (args.op == Op::FakeQuantize) {
    return launch_map<X, X>(queue, indexer, Encode<Encoded::Decoded, float, float>(parameters),
                            args);
  }
  if (args.output.dtype == Dtype::F32) {
    return launch_map<X, float>(queue, indexer, Encode<Encoded::Floating, float, float>(parameters),
                                args);
  }
  const Encode<Encoded::Integer, float, float> formula(parameters);
  if (args.packing.codes) return launch_map<X, PackedCodes>(queue, indexer, formula, args);
  if (parameters.qtype.bits <= 8) return launch_map<X, uint8_t>(queue, indexer, formula, args);
  launch_map<X, uint16_t>(queue, indexer, formula, args);
}

}  // namespace

void quantize(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  const bool fake = args.op == Op::FakeQuantize, floating = is_floating(args.output.dtype);
  if (steps_fit_float32(args.op, args.parameters, args.input.dtype) &&
      (fake || !floating || args.output.dtype == Dtype::F32)) {
    return with_float_type(args.input.dtype,
                           [&](auto x) { encode_typed<decltype(x)>(queue, indexer, args); });
  }
  if (fake) return encode_untyped<Encoded::Decoded>(queue, indexer, args);
  if (floating) return encode_untyped<Encoded::Floating>(queue, indexer, args);
  encode_untyped<Encoded::Integer>(queue, indexer, args);
}

}  // namespace torchq::cuda
