// Linear layers on tensor cores, for few rows of 16-bit input.
//
// The weights are the product's `a` and the input is its `b`. A sum may take its terms in any
// order, so each thread reads a *piece* of 16 stored bytes, and the input's columns that go with
// it:
//
//   output g   | t = 0 | t = 1 | t = 2 | t = 3 |  next warp's ...      g = lane / 4, t = lane % 4
//
// A piece lies in one block. It is decoded in registers, to the values that dequantize gives. A
// thread block's warps share its outputs and split the columns, then add up in a fixed order.
#include <cuda_fp8.h>

#include "cuda/mma.cuh"
#include "cuda/weights.cuh"

namespace torchq::cuda {
namespace {

constexpr int kWarps = kThreads / kWarp, kPieceBytes = 16;
using Piece = Words<kPieceBytes / 4>;

// A codec's `decode` gives the weights of the e-th eight codes of a piece.
//
// Integers avoid the slow conversion instruction: a code that is set into the mantissa of a power
// of two, where the last place is 1, adds itself to that power.
template <int bits>
struct Integers {
  static constexpr int kCodes = 8 * kPieceBytes / bits;

  explicit Integers(const QType& qtype)
      : flips(qtype.is_signed ? (bits == 8 ? 0x80808080 : 0x88888888) : 0), qmin(qtype.qmin()) {}

  TORCHQ_DEVICE void decode(const Piece& piece, int e, Group group, float (&weights)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int place = bits == 8 ? 0 : 4 * (i % 4);
      const uint32_t power = (150u - place) << 23;
      const uint32_t word = piece.at[bits == 8 ? 2 * e + i / 4 : e] ^ flips;
      const uint32_t raised = bits == 8 ? __byte_perm(word, power, 0x7440 + i % 4)
                                        : (word >> (i / 4 * 16) & 15u << place) | power;
      const float steps =
          __uint_as_float(raised) - (__uint_as_float(power) + (group.zero_point - qmin));
      weights[i] = fmaf(steps, group.scale, group.offset);
    }
  }

  uint32_t flips;
  float qmin;
};

struct E4M3 {
  static constexpr int kCodes = kPieceBytes;

  explicit E4M3(const QType&) {}

  TORCHQ_DEVICE void decode(const Piece& piece, int e, Group group, float (&weights)[8]) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint16_t codes = piece.at[2 * e + i / 4] >> (i % 4 * 8);
      const float2 levels = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
      weights[i] = levels.x * group.scale;
      weights[i + 1] = levels.y * group.scale;
    }
  }
};

// The weights are read once, so they should not evict the input.
TORCHQ_DEVICE Piece load_piece(const uint8_t* from) {
#ifdef __CUDA_ARCH__
  return bit_cast<Piece>(__ldcs(reinterpret_cast<const uint4*>(from)));
#else
  return *reinterpret_cast<const Piece*>(from);
#endif
}

// A thread has `kOwn` outputs, eight apart. A thread block takes `kBatches` times eight rows.
template <class T, class Codec, int kOwn, int kBatches>
__global__ void __launch_bounds__(kThreads)
    linear_kernel(TORCHQ_IN_PLACE Product product, TORCHQ_IN_PLACE Codec codec, int group_shift) {
  constexpr int kOutputs = 8 * kOwn, kRows = 8 * kBatches, kStride = 4 * Codec::kCodes * kWarps;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, g = lane / 4, t = lane % 4;
  // Neighbouring thread blocks share their weights, so that the second finds them in cache.
  const unsigned passes = (product.rows + kRows - 1) / kRows;
  const int64_t first_output = int64_t{blockIdx.x / passes} * kOutputs;
  const int first_row = blockIdx.x % passes * kRows;

  const uint8_t* codes[kOwn];
  int64_t first_group[kOwn];
#pragma unroll
  for (int o = 0; o < kOwn; ++o) {
    const int64_t output = lesser(first_output + 8 * o + g, product.outputs - 1);
    codes[o] = product.codes + output * product.row_bytes;
    first_group[o] = product.groups.first_of_row(output);
  }

  // Beyond the row's end, the last piece is read again and its weights are taken as zeros.
  Piece next_pieces[kOwn];
  GroupSource::Raw next_groups[kOwn];
  const auto fetch = [&](int column) {
    const unsigned from = lesser(column, product.columns - Codec::kCodes);
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      next_pieces[o] = load_piece(codes[o] + from / Codec::kCodes * kPieceBytes);
      next_groups[o] = product.groups.load(first_group[o] + (from >> group_shift));
    }
  };

  float sums[kOwn / 2][kBatches][4] = {};
  int start = 4 * Codec::kCodes * warp;
  if (start < product.columns) fetch(start + t * Codec::kCodes);
  TORCHQ_KEEP_LOOP
  for (; start < product.columns; start += kStride) {
    const int column = start + t * Codec::kCodes;
    const bool inside = column < product.columns;
    Piece pieces[kOwn];
    Group groups[kOwn];
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      pieces[o] = inside ? next_pieces[o] : Piece{};
      groups[o] =
          inside ? product.groups.get<std::is_same_v<Codec, E4M3>>(next_groups[o]) : Group{};
    }
    if (start + kStride < product.columns) fetch(column + kStride);

#pragma unroll
    for (int e = 0; e < Codec::kCodes / 8; ++e) {
      Piece inputs[kBatches];
#pragma unroll
      for (int b = 0; b < kBatches; ++b) {
        const int row = first_row + 8 * b + g;
        const T* from = static_cast<const T*>(product.input.data) + int64_t{row} * product.columns;
        inputs[b] = inside && row < product.rows
                        ? *reinterpret_cast<const Piece*>(from + column + 8 * e)
                        : Piece{};
      }
#pragma unroll
      for (int o = 0; o < kOwn; o += 2) {
        float upper[8], lower[8];
        codec.decode(pieces[o], e, groups[o], upper);
        codec.decode(pieces[o + 1], e, groups[o + 1], lower);
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
          const uint32_t a[4] = {
              pair_of<T>(upper[i], upper[i + 1]), pair_of<T>(lower[i], lower[i + 1]),
              pair_of<T>(upper[i + 2], upper[i + 3]), pair_of<T>(lower[i + 2], lower[i + 3])};
#pragma unroll
          for (int b = 0; b < kBatches; ++b) {
            mma<T>(sums[o / 2][b], a, inputs[b].at[i / 2], inputs[b].at[i / 2 + 1]);
          }
        }
      }
    }
  }

  // The padding spreads a warp's writes over the banks.
  __shared__ float partial[kWarps][kRows][kOutputs + 4];
#pragma unroll
  for (int i = 0; i < kOwn / 2 * kBatches * 4; ++i) {
    const int tile = i / 4 / kBatches, b = i / 4 % kBatches;
    partial[warp][8 * b + 2 * t + i % 2][16 * tile + i % 4 / 2 * 8 + g] = sums[tile][b][i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kRows * kOutputs; i += kThreads) {
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += partial[w][i / kOutputs][i % kOutputs];
    product.finish(first_row + i / kOutputs, first_output + i % kOutputs, sum);
  }
}

template <class T, class Codec>
void launch_for(Queue& queue, const LinearArgs& args) {
  const WeightMatrix& weights = args.weights;
  const int group_shift = weights.groups() == 1 ? 31 : __builtin_ctzll(weights.block_columns);
  const auto run = [&](auto kernel, int outputs, int rows) {
    launch(queue, kernel, ceil_div(weights.rows, outputs) * ceil_div(args.rows, rows), kThreads,
           Product(args), Codec(weights.parameters.qtype), group_shift);
  };
  // With more rows, reading the input costs as much as the weights, so more outputs share it.
  if (args.rows <= 8) return run(linear_kernel<T, Codec, 2, 1>, 16, 8);
  if (args.rows <= 16) return run(linear_kernel<T, Codec, 4, 2>, 32, 16);
  run(linear_kernel<T, Codec, 4, 4>, 32, 32);
}

template <class T>
void launch_for(Queue& queue, const LinearArgs& args) {
  const QType& qtype = args.weights.parameters.qtype;
  if (!qtype.is_integer()) return launch_for<T, E4M3>(queue, args);
  if (qtype.bits == 8) return launch_for<T, Integers<8>>(queue, args);
  launch_for<T, Integers<4>>(queue, args);
}

}  // namespace

bool suits_tensor_cores(const Queue& queue, const LinearArgs& args) {
  const WeightMatrix& weights = args.weights;
  const QType& qtype = weights.parameters.qtype;
  const bool has_codec =
      qtype.is_integer() ? qtype.bits == 8 || qtype.bits == 4 : qtype.float8 == Float8Dtype::E4M3Fn;
  const int piece = 8 * kPieceBytes / qtype.bits;
  const int64_t block = weights.block_columns;
  return has_codec && args.input.dtype != Dtype::F32 && weights.columns % piece == 0 &&
         (weights.groups() == 1 || (block >= piece && (block & (block - 1)) == 0)) &&
         reinterpret_cast<uintptr_t>(weights.codes) % kPieceBytes == 0 && queue.capability() >= 80;
}

void linear_on_tensor_cores(Queue& queue, const LinearArgs& args) {
  if (args.input.dtype == Dtype::BF16) return launch_for<BFloat16>(queue, args);
  launch_for<Float16>(queue, args);
}

}  // namespace torchq::cuda
