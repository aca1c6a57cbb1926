#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

// V holds the source's steps exactly.
template <class V>
struct Requantize {
  using Result = int32_t;
  using Target = Encode<Encoded::Integer, float, float>;

  struct Block {
    float scale;
    int32_t zero_point;
    Target::Block target;
    bool ordinary;
  };

  explicit Requantize(const MapArgs& args) : source(args.source), target(args.parameters) {}

  TORCHQ_DEVICE Block prepare(int64_t block) const {
    const auto from = source[block];
    const auto to = target.prepare(block);
    return {from.scale, static_cast<int32_t>(from.zero_point), to,
            to.ordinary && (std::is_same_v<V, float> || from.zero_point == 0)};
  }

  TORCHQ_DEVICE Result exact(V code, const Block& block) const {
    return target.exact(static_cast<float>(code - block.zero_point) * block.scale, block.target);
  }

  template <class Code>
  TORCHQ_DEVICE Result fast(Code code, const Block& block) const {
    const float steps = std::is_same_v<V, float> ? code - block.zero_point : code;
    return target.fast(steps * block.scale, block.target);
  }

  ParameterReader<float, V> source;
  Target target;
};

}  // namespace

void requantize(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  const Dtype codes = args.input.dtype;
  if (args.parameters.qtype.bits > 8 || element_size(codes) == 2) {
    return launch_untyped_map(queue, indexer, Requantize<double>(args), args);
  }
  if (codes == Dtype::I32)
    return launch_map<int32_t, uint8_t>(queue, indexer, Requantize<double>(args), args);
  const auto launch = codes == Dtype::I8 ? launch_map<int8_t, uint8_t, Requantize<float>>
                                         : launch_map<uint8_t, uint8_t, Requantize<float>>;
  launch(queue, indexer, Requantize<float>(args), args);
}

}  // namespace torchq::cuda
