// Turns the codes of core/rotated.h into levels, a vector of bytes at a time.
//
// A level comes out as the unsigned *element* (level + top) / 2, so negating it is flipping its
// bits. A *step* takes a vector of each plane, and gives one for each chain.
#pragma once

#include "kernels/cpu/layers/hadamard.h"
#include "kernels/cpu/matmul/operands.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <int back>
constexpr int earlier_byte(int byte) {
  return byte + sizeof(Bytes) - back;
}

// Gives each byte the one that lies `back` before it. The first ones come from `before`.
template <int back>
TORCHQ_INLINE Bytes earlier_bytes(Bytes before, Bytes bytes) {
#if defined(TORCHQ_X86) && TORCHQ_VECTOR_BYTES == 64
  const __m512i quads = _mm512_alignr_epi64(__m512i(bytes), __m512i(before), 6);
  return Bytes(_mm512_alignr_epi8(__m512i(bytes), quads, 16 - back));
#elif defined(TORCHQ_X86)
  const __m256i quads = _mm256_permute2x128_si256(__m256i(before), __m256i(bytes), 0x21);
  return Bytes(_mm256_alignr_epi8(__m256i(bytes), quads, 16 - back));
#else
  return shuffled<earlier_byte<back> >(before, bytes);
#endif
}

// Takes `set` in the bytes whose flag has this bit, and `clear` in the others.
TORCHQ_INLINE Bytes by_bit(Bytes flags, int bit, Bytes set, Bytes clear) {
#if defined(TORCHQ_X86) && TORCHQ_VECTOR_BYTES == 32
  return Bytes(
      _mm256_blendv_epi8(__m256i(clear), __m256i(set), __m256i(UnsignedWords(flags) << (7 - bit))));
#else
  const uint8_t mask = 1 << bit;
  return (flags & mask) != 0 ? set : clear;
#endif
}

// Swaps a's odd groups of this many bits with b's even ones.
template <int width>
TORCHQ_INLINE void interleave_bits(Bytes& a, Bytes& b) {
  constexpr uint8_t kEven = width == 1 ? 0x55 : 0x33;
  const Bytes down = Bytes(UnsignedWords(a) >> width);
#if defined(TORCHQ_X86) && TORCHQ_VECTOR_BYTES == 32
  const Bytes change = (down ^ b) & kEven;
  a ^= Bytes(UnsignedWords(change) << width), b ^= change;
#else
  // Each of these is one instruction that selects bits.
  const Bytes up = Bytes(UnsignedWords(b) << width);
  a = up ^ ((a ^ up) & kEven), b ^= (down ^ b) & kEven;
#endif
}

TORCHQ_INLINE Bytes nibble(Bytes bytes, int index) {
  return Bytes(UnsignedWords(bytes) >> (4 * index)) & 15;
}

template <int bits>
class TrellisDecoder {
  static constexpr Trellis kTrellis = trellis_of(bits);
  static constexpr int kLowBits = kTrellis.low_bits(), kHighPlanes = kTrellis.high_planes();
  static constexpr int kTables = bits <= 4 ? 1 : 1 << kLowBits;

 public:
  static constexpr int kTop = kTrellis.top, kChains = kTrellis.chains(), kPlanes = 1 + kHighPlanes;
  // Where bytes are signed, the widest elements are stored less this.
  static constexpr int kShift = kSignedBytes && kTop > 127 ? 128 : 0;

  TORCHQ_INLINE explicit TrellisDecoder(const WeightMatrix& weights)
      : length((weights.columns + kChains - 1) / kChains),
        codes_(weights.codes),
        bytes_(weights.rows * length * kPlanes) {}

  // Calls visit(place, elements) for each step of a row. Elements beyond a chain's end mean
  // nothing.
  template <class Visit>
  TORCHQ_INLINE void decode(int64_t row, Visit visit) const {
    const int64_t start = row * length * kPlanes;
    const uint8_t* const codes = codes_ + start;
    // From here on, a vector of the last plane would reach beyond the matrix.
    const int64_t whole = lesser(length, bytes_ - start - kHighPlanes * length - kStep + 1);
    int64_t place = 0;
    if (whole > 0) {
      Bytes before = take_after(Bytes{}, 0, codes, length, visit);
      for (place = kStep; place < whole; place += kStep) {
        // Every shifted load of 64 bytes would span two cache lines, which slows a stream.
        if constexpr (kStep == 64) {
          before = take_after(before, place, codes + place, length, visit);
        } else {
          take(place, codes + place, length, visit);
        }
      }
    }
    for (; place < length; place += kStep) [[unlikely]] {
      uint8_t spare[kMemory + kPlanes * kStep] = {};
      if (place > 0) memcpy(spare, codes + place - kMemory, kMemory);
      for (int p = 0; p < kPlanes; ++p) {
        memcpy(spare + kMemory + p * kStep, codes + p * length + place,
               lesser(length - place, kStep));
      }
      take(place, spare + kMemory, kStep, visit);
    }
  }

  // Writes a row's elements in order, and up to kStep bytes beyond those of its last chain.
  template <class Each>
  TORCHQ_INLINE void write(int64_t row, uint8_t* to, Each each_step) const {
    // A chain's last step runs into the next chain's first, so those are written last.
    Bytes firsts[kChains] = {};
    const int64_t stride = length;
    decode(row, [&](int64_t place, const Bytes* elements) TORCHQ_INLINE_LAMBDA {
      each_step();
      unrolled<kChains>([&](int c) TORCHQ_INLINE_LAMBDA {
        place == 0 ? void(firsts[c] = elements[c])
                   : store_vector(to + c * stride + place, elements[c]);
      });
    });
    unrolled<kChains>([&](int c)
                          TORCHQ_INLINE_LAMBDA { store_vector(to + c * stride, firsts[c]); });
  }

  static constexpr int64_t kStep = sizeof(Bytes);
  const int64_t length;  // of a chain

 private:
  static constexpr int kMemory = 4;

  static constexpr auto kElements = [] {
    struct {
      alignas(64) uint8_t at[kTables][sizeof(Bytes)];
    } tables{};
    for (int table = 0; table < kTables; ++table) {
      for (size_t i = 0; i < sizeof(Bytes); ++i) {
        // Up to 3 bits, an index also says whether to negate. The others hold negated levels.
        const int index = i % 16, high = index >> 2;
        const int level = bits == 2 ? kTrellis.level_at(index & 3) * (high & 1 ? -1 : 1)
                          : bits == 3
                              ? kTrellis.level_at(2 * high + (index & 1)) * (index & 2 ? -1 : 1)
                              : -kTrellis.level_at(index * kTables + table);
        tables.at[table][i] = (kTop + level) / 2 - kShift;
      }
    }
    return tables;
  }();

  // The bits of `low` from `bit` up choose the table.
  template <int count = kTables>
  static TORCHQ_INLINE Bytes look_up(Bytes indices, Bytes low = Bytes{}, int bit = 0,
                                     int first = 0) {
    if constexpr (count == 1) {
      return look_up_bytes(load_vector<Bytes>(kElements.at[first]), indices);
    } else {
      return by_bit(low, bit + count / 4, look_up<count / 2>(indices, low, bit, first + count / 2),
                    look_up<count / 2>(indices, low, bit, first));
    }
  }

  static TORCHQ_INLINE Bytes negated_unless(Bytes flags, int bit, Bytes elements) {
    const Bytes top = Bytes{} + static_cast<uint8_t>(kTop);
#if defined(TORCHQ_X86) && TORCHQ_VECTOR_BYTES == 32
    // The shuffle gives zero for an index whose top bit is set.
    return elements ^ look_up_bytes(top, Bytes(UnsignedWords(flags) << (7 - bit)));
#else
    return by_bit(flags, bit, elements, kShift == 0 ? top - elements : ~elements);
#endif
  }

  // Returns the first plane's vector, which is the next step's `before`.
  template <class Visit>
  static TORCHQ_INLINE Bytes take_after(Bytes before, int64_t place, const uint8_t* planes,
                                        int64_t stride, Visit& visit) {
    const Bytes low = load_vector<Bytes>(planes);
    emit(place, planes, stride, low, earlier_bytes<1>(before, low) ^ earlier_bytes<4>(before, low),
         earlier_bytes<2>(before, low), visit);
    return low;
  }

  // Here loads do the shifting.
  template <class Visit>
  static TORCHQ_INLINE void take(int64_t place, const uint8_t* planes, int64_t stride,
                                 Visit& visit) {
    const auto at = [&](int back) TORCHQ_INLINE_LAMBDA {
      return Bytes(in_order(load_vector<I>(planes - back)));
    };
    emit(place, planes, stride, at(0), at(1) ^ at(4), at(2), visit);
  }

  template <class Visit>
  static TORCHQ_INLINE void emit(int64_t place, const uint8_t* planes, int64_t stride, Bytes low,
                                 Bytes parities, Bytes negations, Visit& visit) {
    constexpr uint8_t kLowestBits = 255 / ((1 << kLowBits) - 1);
    low ^= parities & kLowestBits;
    Bytes high[kPlanes], elements[kChains];
    for (int p = 0; p < kHighPlanes; ++p)
      high[p] = Bytes(in_order(load_vector<I>(planes + (p + 1) * stride)));
    if constexpr (bits <= 3) {
      if (bits == 3) interleave_bits<1>(low, negations);
      Bytes first[] = {low, negations};
      unrolled<kChains / 4>([&](int c) TORCHQ_INLINE_LAMBDA {
        Bytes second = bits == 3 ? high[c] : negations;
        interleave_bits<2>(first[c], second);
        unrolled<4>([&](int pair) TORCHQ_INLINE_LAMBDA {
          elements[c + pair * kChains / 4] =
              look_up(nibble(pair % 2 ? second : first[c], pair / 2));
        });
      });
    } else {
      unrolled<kChains>([&](int c) TORCHQ_INLINE_LAMBDA {
        const Bytes indices = nibble(bits == 4 ? low : high[c % (kChains / 2)], c / (kChains / 2));
        elements[c] = negated_unless(negations, c * kLowBits, look_up(indices, low, c * kLowBits));
      });
    }
    visit(place, elements);
  }

  const uint8_t* const codes_;
  const int64_t bytes_;
};

// Calls visit with the number of bits as a constant.
template <class Visit>
TORCHQ_INLINE auto with_trellis_bits(int bits, Visit visit) {
  return bits == 2   ? visit(std::integral_constant<int, 2>{})
         : bits == 3 ? visit(std::integral_constant<int, 3>{})
         : bits == 4 ? visit(std::integral_constant<int, 4>{})
         : bits == 5 ? visit(std::integral_constant<int, 5>{})
                     : visit(std::integral_constant<int, 6>{});
}

template <int bits>
TORCHQ_NOINLINE void write_levels(const WeightMatrix& weights, int64_t row, float* to) {
  using Decoder = TrellisDecoder<bits>;
  const Decoder decoder(weights);
  decoder.decode(row, [&](int64_t place, const Bytes* found) TORCHQ_INLINE_LAMBDA {
    uint8_t elements[Decoder::kChains][Decoder::kStep];
    memcpy(elements, found, sizeof(elements));
#pragma GCC unroll 1
    for (int c = 0; c < Decoder::kChains; ++c) {
      const int64_t first = c * decoder.length + place;
      const int count =
          lesser(lesser(decoder.length - place, Decoder::kStep), weights.columns - first);
      for_each_vector(0, count, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
        const I unshifted = load_raw(elements[c] + i, Whole{}) ^ Decoder::kShift;
        store(to + first + i, to_floats(2 * unshifted - Decoder::kTop), lanes);
      });
    }
  });
}

[[maybe_unused]] void decode_rotated(const WeightMatrix& weights, int64_t row, float* to) {
  const Parameters& p = weights.parameters;
  with_trellis_bits(p.qtype.bits, [&](auto bits) { write_levels<bits>(weights, row, to); });
  unrotate(to, weights.columns);
  float scale;
  read_or_share(p.scale, row, 1, &scale);
  scale_columns(to, weights.columns, Parameter::number(scale), to);
  scale_columns(to, weights.columns, p.tensor_scale, to);
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
