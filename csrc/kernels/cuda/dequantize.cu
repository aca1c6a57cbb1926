#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

template <class Y>
void decode_to(Queue& queue, const Indexer& indexer, const MapArgs& args) {
  const Dtype codes = args.input.dtype;
  if (steps_fit_float32(args.op, args.parameters, codes)) {
    const Decode<float, float> formula(args.parameters);
    if (args.packing.codes) return launch_map<PackedCodes, Y>(queue, indexer, formula, args);
    if (codes == Dtype::I8) return launch_map<int8_t, Y>(queue, indexer, formula, args);
    if (codes == Dtype::U8) return launch_map<uint8_t, Y>(queue, indexer, formula, args);
    if (codes == Dtype::I16) return launch_map<int16_t, Y>(queue, indexer, formula, args);
    if (codes == Dtype::U16) return launch_map<uint16_t, Y>(queue, indexer, formula, args);
    if (codes == Dtype::F32) return launch_map<float, Y>(queue, indexer, formula, args);
  }
  const Decode<float, double> formula(args.parameters);
  if (codes == Dtype::I32) return launch_map<int32_t, Y>(queue, indexer, formula, args);
  if (codes == Dtype::F32) return launch_map<float, Y>(queue, indexer, formula, args);
  launch_untyped_map(queue, indexer, formula, args);
}

}  // namespace

void dequantize(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  if (args.parameters.float64) {
    return launch_untyped_map(queue, indexer, Decode<double, double>(args.parameters), args);
  }
  with_float_type(args.output.dtype, [&](auto y) { decode_to<decltype(y)>(queue, indexer, args); });
}

}  // namespace torchq::cuda
