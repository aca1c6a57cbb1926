// Choosing scales for the types that aren't integers, block formats included.
#include "kernels/cuda/choose.cuh"
#include "kernels/cuda/level_formulas.cuh"

namespace torchq::cuda {
namespace {

// A range is (0, greatest magnitude).
template <class T>
struct Choice {
  using Value = T;

  explicit Choice(const Parameters& p)
      : reader(p),
        zero_points(static_cast<uint8_t*>(p.zero_point.array.data)),
        largest(p.qtype.largest) {}

  __host__ __device__ bool wanted() const { return true; }

  TORCHQ_DEVICE Pair<T> combine(Pair<T> a, Pair<T> b) const {
    return {0, greater_or_nan(a.second, b.second)};
  }

  template <class In, int N>
  TORCHQ_DEVICE void widen(const In& in, const typename In::Raw& raw, Pair<T> (&ranges)[N]) const {
    if (reader.scaling == Scaling::OfTensor) {
#pragma unroll
      for (int i = 0; i < In::kWidth; ++i) {
        const T magnitude = fabs(in.get(raw, i));
        if (magnitude <= Limits<T>::kLargest)
          ranges[i % N].second = greater(ranges[i % N].second, magnitude);
      }
    } else {
#pragma unroll
      for (int i = 0; i < In::kWidth; ++i) {
        ranges[i % N].second = greater_or_nan<T>(ranges[i % N].second, fabs(in.get(raw, i)));
      }
    }
  }

  TORCHQ_DEVICE Scale<T> settle(Pair<T> range, int64_t block, bool writes) const {
    const T most = range.second;
    if (zero_points) {
      const T scale = reader.scaling == Scaling::Real ? symmetric_scale(most, largest)
                                                      : tensor_scale_for(most, largest);
      if (writes) static_cast<T*>(reader.scales.array.data)[block] = scale, zero_points[block] = 0;
      return {scale, 0};
    }
    const T tensor_scale = reader.tensor_scales[0];
    const int byte = reader.scaling == Scaling::Float8 ? float8_byte(most, largest, tensor_scale)
                                                       : power_of_two_byte(most, largest);
    if (writes) static_cast<uint8_t*>(reader.scales.array.data)[block] = byte;
    return reader.of_byte(byte, tensor_scale);
  }

  TORCHQ_DEVICE void write(int64_t block, Pair<T> range) const { settle(range, block, true); }

  ScaleReader<T> reader;
  uint8_t* zero_points;  // null for a block format
  T largest;
};

template <class To, class Levels, Formats formats>
constexpr auto fused =
    fuse<To, Choice<float>, EncodeLevels<Encoded::Integer, float, Levels, formats>>;

}  // namespace

void choose_for_levels(Queue& queue, const Layout& layout, const MapArgs& args) {
  const Indexer indexer(layout);
  const QType& qtype = args.parameters.qtype;
  if (!can_fuse(indexer, args) || (qtype.bits < 8 && !args.packing.codes)) {
    return choose_then_map<Choice>(queue, layout, args);
  }
  const bool block = qtype.is_block_format();
  const auto run = qtype.codec == Codec::Table ? fused<PackedCodes, Table, Formats::Plain>
                   : qtype.bits == 8 ? (block ? fused<uint8_t, Float8, Formats::Block>
                                              : fused<uint8_t, Float8, Formats::Plain>)
                                     : (block ? fused<PackedCodes, Float4, Formats::Block>
                                              : fused<PackedCodes, Float4, Formats::Plain>);
  run(queue, indexer, args, Choice<float>(args.parameters));
}

}  // namespace torchq::cuda
