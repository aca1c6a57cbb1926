// choose_qparams and quantize_dynamic, for integer types.
#include "kernels/cuda/choose.cuh"

namespace torchq::cuda {
namespace {

using ByteFormula = Encode<Encoded::Integer, float, float>;

// A range is (lowest, highest), with zero included. A symmetric one is (0, greatest magnitude).
template <class T>
struct Choice {
  using Value = T;

  Choice(const Parameters& p, bool symmetric, Dtype input)
      : scales(static_cast<T*>(p.scale.array.data)),
        zero_points(p.zero_point.array),
        levels(symmetric ? p.qtype.half_levels() - 1 : p.qtype.qmax() - p.qtype.qmin()),
        largest(largest_finite<T>(input)),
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
    const V zero_point = asymmetric_zero_point<V>(range.first, scale, qmin, qmax);
    const T extent = range.second - range.first;
    return {finite_scale<V>(extent, scale, zero_point, qmin, qmax, largest), zero_point};
  }

  TORCHQ_DEVICE void write(int64_t block, Pair<T> range) const {
    const auto chosen = parameters_for<double>(range);
    scales[block] = chosen.scale;
    cuda::write(zero_points, block, static_cast<int32_t>(chosen.zero_point));
  }

  TORCHQ_DEVICE auto settle(Pair<T> range, int64_t block, bool writes) const {
    const auto chosen = parameters_for<float>(range);
    if (writes) {
      scales[block] = chosen.scale;
      static_cast<uint8_t*>(zero_points.data)[block] = static_cast<int32_t>(chosen.zero_point);
    }
    return chosen;
  }

  T* scales;
  Array zero_points;
  T levels, largest;
  int32_t qmin, qmax, middle;
  bool symmetric;
};

}  // namespace

void choose(Queue& queue, const Layout& layout, const MapArgs& args, bool symmetric) {
  const QType& qtype = args.parameters.qtype;
  if (!qtype.is_integer()) return choose_for_levels(queue, layout, args);
  const Indexer indexer(layout);
  if (!can_fuse(indexer, args))
    return choose_then_map<Choice>(queue, layout, args, symmetric, args.input.dtype);
  const auto run = args.packing.codes ? fuse<PackedCodes, Choice<float>, ByteFormula>
                                      : fuse<uint8_t, Choice<float>, ByteFormula>;
  run(queue, indexer, args, Choice<float>(args.parameters, symmetric, args.input.dtype));
}

}  // namespace torchq::cuda
