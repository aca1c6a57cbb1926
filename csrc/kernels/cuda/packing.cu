// Packing and unpacking as passes of their own: for padded rows, float64 and `int_repr`.
#include "core/packing.h"
#include "kernels/cuda/launch.cuh"

namespace torchq::cuda {
namespace {

// A thread takes one group of one row.
struct Groups {
  struct Group {
    int64_t first_code, first_byte;
    int codes, bytes;
  };

  Groups(Packing packing, const QType& qtype)
      : per_row(ceil_div(packing.columns, kGroup)),
        count(packing.codes / packing.columns * per_row.value()),
        columns(packing.columns),
        row_bytes(packed_bytes(columns, qtype.bits)),
        bits(qtype.bits),
        is_signed(qtype.is_signed) {}

  TORCHQ_DEVICE Group operator[](int64_t index) const {
    const int64_t group = per_row.take(index);
    const int codes = lesser<int64_t>(columns - group * kGroup, int{kGroup});
    return {index * columns + group * kGroup, index * row_bytes + group * bits, codes,
            (codes * bits + 7) / 8};
  }

  Divider per_row;
  int64_t count, columns, row_bytes;
  int bits;
  bool is_signed;
};

TORCHQ_DEVICE uint64_t load_bytes(const uint8_t* from, int count) {
  if (count == 8 && reinterpret_cast<uintptr_t>(from) % 8 == 0)
    return *reinterpret_cast<const uint64_t*>(from);
  uint64_t word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) word |= uint64_t{from[i]} << (8 * i);
  }
  return word;
}

TORCHQ_DEVICE void store_bytes(uint8_t* to, int count, uint64_t word) {
  if (count == 8 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
    *reinterpret_cast<uint64_t*>(to) = word;
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) to[i] = word >> (8 * i);
  }
}

__global__ void pack_rows(TORCHQ_IN_PLACE Groups groups, const uint8_t* codes, uint8_t* packed) {
  if (thread_index() >= groups.count) return;
  const auto group = groups[thread_index()];
  const uint64_t bytes = load_bytes(codes + group.first_code, group.codes);
  store_bytes(packed + group.first_byte, group.bytes, pack_group(bytes, groups.bits));
}

__global__ void unpack_rows(TORCHQ_IN_PLACE Groups groups, const uint8_t* packed, uint8_t* codes) {
  if (thread_index() >= groups.count) return;
  const auto group = groups[thread_index()];
  const uint64_t bytes =
      unpack_group(load_bytes(packed + group.first_byte, group.bytes), groups.bits);
  store_bytes(codes + group.first_code, group.codes,
              groups.is_signed ? extend_signs(bytes, groups.bits) : bytes);
}

}  // namespace

void pack(Queue& queue, const PackArgs& args) {
  const Groups groups(args.packing, args.qtype);
  const int64_t thread_blocks = ceil_div(groups.count, kThreads);
  if (args.unpacks)
    return launch(queue, unpack_rows, thread_blocks, kThreads, groups, args.packed, args.codes);
  launch(queue, pack_rows, thread_blocks, kThreads, groups, args.codes, args.packed);
}

void map(Queue& queue, const Layout& layout, const MapArgs& args) {
  if (args.requantizes()) return requantize(queue, layout, args);
  const bool decodes = args.op == Op::Dequantize;
  const QType& qtype = args.parameters.qtype;
  const auto kernel = args.seed            ? quantize_randomly
                      : qtype.is_integer() ? (decodes ? dequantize : quantize)
                                           : (decodes ? dequantize_levels : quantize_levels);
  if (!args.packing.codes || packs_directly(args)) return kernel(queue, layout, args);

  auto* codes = static_cast<uint8_t*>(queue.scratch(args.packing.codes));
  const Array unpacked{codes, qtype.storage()};
  if (decodes) {
    pack(queue, {true, qtype, args.packing, static_cast<uint8_t*>(args.input.data), codes});
    return kernel(queue, layout, {args.op, args.parameters, unpacked, args.output, {}});
  }
  kernel(queue, layout, {args.op, args.parameters, args.input, unpacked, {}, {}, args.seed});
  pack(queue, {false, qtype, args.packing, static_cast<uint8_t*>(args.output.data), codes});
}

}  // namespace torchq::cuda
