// dequantize, for the types that aren't integers.
#include "kernels/cuda/level_formulas.cuh"
#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

template <class T>
void decode_untyped(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  if (is_floating(args.input.dtype)) {
    return launch_untyped_map(queue, indexer, DecodeLevels<T, FloatingLevels>(args.parameters),
                              args);
  }
  launch_untyped_map(queue, indexer, DecodeLevels<T, AnyLevels<Memory>>(args.parameters), args);
}

template <class Y>
void decode_to(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  const Parameters& parameters = args.parameters;
  if (args.packing.codes) {
    return launch_map<PackedCodes, Y>(queue, indexer, DecodeLevels<float, Table>(parameters), args);
  }
  if (args.input.dtype == Dtype::U8) {
    return launch_map<uint8_t, Y>(queue, indexer,
                                  DecodeLevels<float, AnyLevels<Memory>>(parameters), args);
  }
  if (args.input.dtype != Dtype::F32) return decode_untyped<float>(queue, indexer, args);
  launch_map<float, Y>(queue, indexer, DecodeLevels<float, FloatingLevels>(parameters), args);
}

}  // namespace

void dequantize_levels(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  if (args.parameters.float64) return decode_untyped<double>(queue, indexer, args);
  with_float_type(args.output.dtype, [&](auto y) { decode_to<decltype(y)>(queue, indexer, args); });
}

}  // namespace torchq::cuda
