// Packs and unpacks runs of codes. The other kernels see one code a byte, in a tile-sized buffer.
#pragma once

#include "kernels/cpu/elementwise/load_store.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kVectorBytes = sizeof(I), kGroupsPerVector = kVectorBytes / kGroup;

template <class T>
TORCHQ_INLINE T load_bytes(const uint8_t* from, size_t bytes = sizeof(T)) {
  T value{};
  memcpy(&value, from, bytes);
  return value;
}

// Each 16-bit lane's low byte becomes its two codes.
TORCHQ_INLINE I join_nibbles(const uint8_t* codes) {
  const U bytes = load_bytes<U>(codes);
  return I((bytes & 0x000f000f) | ((bytes >> 4) & 0x00f000f0));
}

template <int bits>
void pack_groups(const uint8_t* codes, int groups, uint8_t* packed) {
  int g = 0;
  if constexpr (bits == 4) {
    for (; g + 2 * kGroupsPerVector <= groups; g += 2 * kGroupsPerVector) {
      const uint8_t* from = codes + g * kGroup;
      store_raw(reinterpret_cast<int32_t*>(packed + g * bits),
                join_bytes(join_nibbles(from), join_nibbles(from + kVectorBytes)), Whole{});
    }
  } else if constexpr (bits == 2) {
    for (; g + kGroupsPerVector <= groups; g += kGroupsPerVector) {
      const U bytes = load_bytes<U>(codes + g * kGroup) & 0x03030303;
      const U pairs = bytes | bytes >> 6;
      store_raw(packed + g * bits, I(pairs | pairs >> 12), Whole{});
    }
  } else {
    // A group is stored as eight bytes, and the next one overwrites the excess.
    for (; g + kGroupsPerVector + 2 <= groups; g += kGroupsPerVector) {
      const Groups joined = pack_group(load_bytes<Groups>(codes + g * kGroup), bits);
#pragma GCC unroll 8
      for (int lane = 0; lane < kGroupsPerVector; ++lane) {
        const uint64_t group = joined[lane];
        memcpy(packed + (g + lane) * bits, &group, sizeof(group));
      }
    }
  }
  for (; g < groups; ++g) {
    const uint64_t group = pack_group(load_bytes<uint64_t>(codes + g * kGroup), bits);
    memcpy(packed + g * bits, &group, bits);
  }
}

template <int bits>
void unpack_groups(const uint8_t* packed, int groups, bool is_signed, uint8_t* codes) {
  const auto put = [&](int g, auto bytes) {
    if (is_signed) bytes = extend_signs(bytes, bits);
    memcpy(codes + g * kGroup, &bytes, sizeof(bytes));
  };
  int g = 0;
  if constexpr (bits == 4) {
    for (; g + kGroupsPerVector <= groups; g += kGroupsPerVector) {
      const I quads = load_raw(reinterpret_cast<const uint16_t*>(packed + g * bits), Whole{});
      const I pairs = (quads | quads << 8) & 0x00ff00ff;
      put(g, Groups((pairs | pairs << 4) & 0x0f0f0f0f));
    }
  } else if constexpr (bits == 2) {
    for (; g + kGroupsPerVector <= groups; g += kGroupsPerVector) {
      const I quads = load_raw(packed + g * bits, Whole{});
      const I pairs = quads | quads << 12;
      put(g, Groups((pairs | pairs << 6) & 0x03030303));
    }
  } else {
    for (; g + kGroupsPerVector + 2 <= groups; g += kGroupsPerVector) {
      Groups joined{};
#pragma GCC unroll 8
      for (int lane = 0; lane < kGroupsPerVector; ++lane) {
        joined[lane] = load_bytes<uint64_t>(packed + (g + lane) * bits);
      }
      put(g, unpack_group(joined, bits));
    }
  }
  for (; g < groups; ++g) put(g, unpack_group(load_bytes<uint64_t>(packed + g * bits, bits), bits));
}

// Codes [begin, end) of one group, which has `bytes` bytes in its row.
struct PartialGroup {
  int begin, end, bytes;
  bool ends_row;
};

// Another thread may own the rest of a byte, so shared bytes change atomically.
void pack_partial(const uint8_t* codes, PartialGroup part, int bits, uint8_t* packed) {
  uint64_t group = 0;
  for (int i = part.begin; i < part.end; ++i) {
    group |= (codes[i - part.begin] & low_bits(bits)) << (i * bits);
  }
  const uint64_t owned =
      low_bits((part.ends_row ? kGroup : part.end) * bits) & ~low_bits(part.begin * bits);
  for (int b = 0; b < part.bytes; ++b) {
    const uint8_t mask = owned >> (8 * b), byte = group >> (8 * b);
    if (mask == 0xff) {
      packed[b] = byte;
    } else if (mask != 0) {
      __atomic_fetch_and(packed + b, static_cast<uint8_t>(~mask), __ATOMIC_RELAXED);
      __atomic_fetch_or(packed + b, byte, __ATOMIC_RELAXED);
    }
  }
}

void unpack_partial(const uint8_t* packed, PartialGroup part, const QType& qtype, uint8_t* codes) {
  uint64_t group = 0;
  for (int b = 0; b < part.bytes; ++b) group |= uint64_t{packed[b]} << (8 * b);
  uint64_t bytes = unpack_group(group, qtype.bits);
  if (qtype.is_signed) bytes = extend_signs(bytes, qtype.bits);
  for (int i = part.begin; i < part.end; ++i) codes[i - part.begin] = bytes >> (8 * i);
}

// Cuts the codes [first, first + count) of a tensor into runs of whole groups and partial groups.
// Both callbacks first get the position among those codes and the byte offset in packed storage.
template <class OnGroups, class OnPartial>
TORCHQ_INLINE void for_each_packed_run(Packing packing, int bits, int64_t first, int count,
                                       OnGroups on_groups, OnPartial on_partial) {
  // Rows of whole bytes make one continuous stream.
  const int64_t columns = packing.columns * bits % 8 == 0 ? packing.codes : packing.columns;
  const int64_t row_bytes = packed_bytes(columns, bits);
  int64_t row = floor_div(first, columns), column = first - row * columns;
  for (int done = 0; done < count;) {
    const int available = lesser<int64_t>(count - done, columns - column);
    const int begin = column % kGroup;
    const int64_t in_row = column / kGroup * bits, offset = row * row_bytes + in_row;
    int taken;
    if (begin == 0 && available >= kGroup) {
      taken = available / kGroup * kGroup;
      on_groups(done, offset, taken / kGroup);
    } else {
      taken = lesser(available, kGroup - begin);
      const int bytes = lesser<int64_t>(bits, row_bytes - in_row);
      on_partial(done, offset,
                 PartialGroup{begin, begin + taken, bytes, column + taken == columns});
    }
    done += taken;
    column += taken;
    if (column == columns) column = 0, ++row;
  }
}

void pack_run(const QType& qtype, Packing packing, const uint8_t* codes, int64_t first, int count,
              uint8_t* packed) {
  static constexpr decltype(&pack_groups<2>) kByBits[] = {pack_groups<2>, pack_groups<3>,
                                                          pack_groups<4>, pack_groups<5>,
                                                          pack_groups<6>, pack_groups<7>};
  for_each_packed_run(
      packing, qtype.bits, first, count,
      [&](int done, int64_t offset, int groups) {
        kByBits[qtype.bits - 2](codes + done, groups, packed + offset);
      },
      [&](int done, int64_t offset, PartialGroup part) {
        pack_partial(codes + done, part, qtype.bits, packed + offset);
      });
}

void unpack_run(const QType& qtype, Packing packing, const uint8_t* packed, int64_t first,
                int count, uint8_t* codes) {
  static constexpr decltype(&unpack_groups<2>) kByBits[] = {unpack_groups<2>, unpack_groups<3>,
                                                            unpack_groups<4>, unpack_groups<5>,
                                                            unpack_groups<6>, unpack_groups<7>};
  for_each_packed_run(
      packing, qtype.bits, first, count,
      [&](int done, int64_t offset, int groups) {
        kByBits[qtype.bits - 2](packed + offset, groups, qtype.is_signed, codes + done);
      },
      [&](int done, int64_t offset, PartialGroup part) {
        unpack_partial(packed + offset, part, qtype, codes + done);
      });
}

void pack(const PackArgs& job, int64_t first, int64_t end) {
  for (; first < end; first += kTileElements) {
    const int count = lesser<int64_t>(end - first, kTileElements);
    if (job.unpacks) {
      unpack_run(job.qtype, job.packing, job.packed, first, count, job.codes + first);
    } else {
      pack_run(job.qtype, job.packing, job.codes + first, first, count, job.packed);
    }
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
