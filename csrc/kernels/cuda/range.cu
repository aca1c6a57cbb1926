// quantize_range and dequantize_range.
#include "kernels/cuda/map.cuh"

namespace torchq::cuda {
namespace {

template <Op op, class Code>
struct OverRange {
  using Result = std::conditional_t<op == Op::Quantize, Code, float>;

  struct Block : Range {
    static constexpr bool ordinary = true;
  };

  static TORCHQ_DEVICE float value(Number number) {
    return number.array.data ? read<float>(number.array, 0) : number.value;
  }

  TORCHQ_DEVICE Block prepare(int64_t) const {
    const Range range(value(args.min), value(args.max), args.is_signed);
    if (op == Op::Quantize && thread_index() == 0) {
      *args.used_min = range.min;
      *args.used_max = range.max;
    }
    return {range};
  }

  TORCHQ_DEVICE Result exact(float input, const Block& range) const {
    if constexpr (op == Op::Dequantize) {
      return input * range.scale + range.offset;
    } else {
      const float position = lesser_or_nan(
          greater_or_nan(range.template position<uint32_t>(input), range.qmin), range.qmax);
      if constexpr (std::is_integral_v<Code>) {
        return __float2int_rz(position);  // NaN converts to 0
      } else {
        return truncf(position) + 0.0f;  // never -0
      }
    }
  }

  TORCHQ_DEVICE Result fast(float input, const Block& range) const { return exact(input, range); }

  RangeArgs args;
};

template <Op op, class Code, class From, class To>
void run(Queue& queue, const RangeArgs& args) {
  constexpr int W = 16 / sizeof(To);
  Layout layout;
  layout.append({args.count, args.count});
  launch_in_memory_order(queue, Indexer(layout), OverRange<op, Code>{args},
                         Typed<From, W>{args.input}, Typed<To, W>{args.output});
}

}  // namespace

void map_range(Queue& queue, const RangeArgs& args) {
  if (args.op == Op::Dequantize) {
    if (args.input.dtype == Dtype::I8)
      return run<Op::Dequantize, float, int8_t, float>(queue, args);
    if (args.input.dtype == Dtype::U8)
      return run<Op::Dequantize, float, uint8_t, float>(queue, args);
    return run<Op::Dequantize, float, float, float>(queue, args);
  }
  with_float_type(args.input.dtype, [&](auto x) {
    if (args.output.dtype == Dtype::F32)
      return run<Op::Quantize, float, decltype(x), float>(queue, args);
    run<Op::Quantize, int32_t, decltype(x), uint8_t>(queue, args);
  });
}

}  // namespace torchq::cuda
