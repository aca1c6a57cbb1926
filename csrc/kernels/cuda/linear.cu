// Linear layers for few rows, without tensor cores: float32, any width of code, any alignment.
//
// A thread block takes a few outputs and a few rows, and its threads take eight columns at a time.
#include "kernels/cuda/level_formulas.cuh"
#include "kernels/cuda/weights.cuh"

namespace torchq::cuda {
namespace {

constexpr int kOutputs = 4, kRows = 4, kTeam = 128;

// Beyond these, dequantizing for cuBLAS moves fewer bytes or does its products faster.
constexpr int kMostRows = 16, kMostRowsOnTensorCores = 256;

// `row` gives an accessor for one row's codes.
struct PackedRows {
  explicit PackedRows(const QType& qtype) : first({}, qtype) {}

  TORCHQ_DEVICE Packed<kGroup> row(const uint8_t* codes) const {
    Packed<kGroup> moved = first;
    moved.bytes = const_cast<uint8_t*>(codes);
    return moved;
  }

  TORCHQ_DEVICE int code(int32_t element) const { return element; }

  Packed<kGroup> first;
};

struct ByteRows {
  explicit ByteRows(const QType& qtype) : qmin(qtype.qmin()) {}

  TORCHQ_DEVICE Typed<uint8_t, kGroup> row(const uint8_t* codes) const {
    return {{const_cast<uint8_t*>(codes), Dtype::U8}};
  }

  TORCHQ_DEVICE int code(int32_t element) const { return (element ^ -qmin) + qmin; }

  int qmin;
};

template <class T, class Rows, bool integer>
__global__ void __launch_bounds__(kTeam)
    linear_kernel(TORCHQ_IN_PLACE Product product, TORCHQ_IN_PLACE Rows stored,
                  TORCHQ_IN_PLACE AnyLevels<Memory> levels) {
  const unsigned passes = (product.rows + kRows - 1) / kRows;
  const int64_t first_output = int64_t{blockIdx.x / passes} * kOutputs;
  const int first_row = blockIdx.x % passes * kRows;
  const Typed<T, kGroup> input{product.input};
  const uint8_t* codes[kOutputs];
  int64_t first_group[kOutputs];
#pragma unroll
  for (int o = 0; o < kOutputs; ++o) {
    const int64_t output = lesser(first_output + o, product.outputs - 1);
    codes[o] = product.codes + output * product.row_bytes;
    first_group[o] = product.groups.first_of_row(output);
  }

  float sums[kRows][kOutputs] = {};
  TORCHQ_KEEP_LOOP
  for (int column = threadIdx.x * kGroup; column < product.columns; column += kTeam * kGroup) {
    Span span{};
    span.start = column, span.count = lesser(product.columns - column, int{kGroup});
    const unsigned group = static_cast<unsigned>(column) / product.block_columns;
    typename decltype(stored.row(nullptr))::Raw raw[kOutputs];
    GroupSource::Raw raw_groups[kOutputs];
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      raw[o] = stored.row(codes[o]).load(span);
      raw_groups[o] = product.groups.load(first_group[o] + group);
    }
    float weights[kOutputs][kGroup];
#pragma unroll
    for (int o = 0; o < kOutputs; ++o) {
      const Group parameters = product.groups.get<!integer>(raw_groups[o]);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const int code = stored.code(stored.row(codes[o]).get(raw[o], i));
        // The power's last place is 1, so this converts the code without the slow instruction.
        const float steps =
            integer ? __uint_as_float(0x4b400000 + code) - (0x1.8p23f + parameters.zero_point)
                    : levels.template value<float>(code);
        weights[o][i] = i < span.count ? fmaf(steps, parameters.scale, parameters.offset) : 0;
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (first_row + r >= product.rows) break;
      span.start = int64_t{first_row + r} * product.columns + column;
      const auto values = input.load(span);
#pragma unroll
      for (int i = 0; i < kOutputs * kGroup; ++i) {
        float& sum = sums[r][i % kOutputs];
        sum = fmaf(weights[i % kOutputs][i / kOutputs], input.get(values, i / kOutputs), sum);
      }
    }
  }

  __shared__ float partial[kTeam / kWarp][kRows * kOutputs];
#pragma unroll
  for (int i = 0; i < kRows * kOutputs; ++i) {
    if (first_row + i / kOutputs >= product.rows) break;
    float sum = sums[i / kOutputs][i % kOutputs];
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp][i] = sum;
  }
  __syncthreads();
  const int i = threadIdx.x, row = first_row + i / kOutputs;
  if (i >= kRows * kOutputs || row >= product.rows) return;
  float sum = 0;
  for (int w = 0; w < kTeam / kWarp; ++w) sum += partial[w][i];
  product.finish(row, first_output + i % kOutputs, sum);
}

template <class T, class Rows>
void launch_for(Queue& queue, const LinearArgs& args) {
  const QType& qtype = args.weights.parameters.qtype;
  launch(queue, qtype.is_integer() ? linear_kernel<T, Rows, true> : linear_kernel<T, Rows, false>,
         ceil_div(args.weights.rows, kOutputs) * ceil_div(args.rows, kRows), kTeam, Product(args),
         Rows(qtype), AnyLevels<Memory>(qtype));
}

}  // namespace

bool has_linear(Queue& queue, const LinearArgs& args) {
  const WeightMatrix& weights = args.weights;
  const Parameters& p = weights.parameters;
  return !args.has_integer_input() && !p.qtype.is_for_matrices() && p.qtype.bits <= 8 &&
         weights.has_groups_of_multiple(kGroup) && GroupSource::can_read(p) &&
         weights.columns < 1 << 30 && weights.rows < 1 << 28 &&
         args.rows <= (suits_tensor_cores(queue, args) ? kMostRowsOnTensorCores : kMostRows);
}

void linear(Queue& queue, const LinearArgs& args) {
  if (suits_tensor_cores(queue, args) && reinterpret_cast<uintptr_t>(args.input.data) % 16 == 0) {
    return linear_on_tensor_cores(queue, args);
  }
  with_float_type(args.input.dtype, [&](auto x) {
    if (args.weights.parameters.qtype.bits < 8)
      return launch_for<decltype(x), PackedRows>(queue, args);
    launch_for<decltype(x), ByteRows>(queue, args);
  });
}

}  // namespace torchq::cuda
