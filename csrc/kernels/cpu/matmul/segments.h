// The order in which a product is summed, and the input as it is arranged for that.
//
// A vector has an output in each lane, so an input's lane is broadcast and no sum crosses lanes. A
// row is cut into *segments*, in which no scale changes. Each is summed alone, column by column,
// and then added to the total:
//
//   int8 input       total += (Σ code * x * scale + offset * Σx) * the input's scale
//   floating input   total += Σ level * x * scale + offset * Σx
//     zero points    total += (Σ level * x - zero point * Σx) * scale      exact for a one-hot x
//
// The kernels for few rows and for many both do just that. So a row's result has the same bits
// whatever other rows come with it.
//
// The input is arranged as [chunks][rows], so that a tile's share of it is read in order.
//
// Without kFullBytes, a lane's sum is two 16-bit halves, which codes of 5 or 6 bits could overflow.
// Such sums are *centred*: each half starts at -centre * Σx and wraps around, to end as
// Σ (code - centre) * x. That always fits for a run of 5-bit codes, or a short run of 6-bit ones.
#pragma once

#include "kernels/cpu/matmul/operands.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kLongestChunk = 512;

// Longer chunks save calls, but other tiles would outgrow the first cache or gain nothing.
template <class Element>
constexpr int kChunkOf = sizeof(Element) == 2 ? kLongestChunk : 256;

// Sums in 16-bit halves have room for only one run. Short runs are used only where a segment can't
// be longer.
template <class Field, int run>
constexpr bool kSegmentIsOneRun = run == kShortRun || (std::is_same_v<Field, Bytes> && !kFullBytes);

template <class Element, int run, bool centred>
struct IntegerChunk {
  static constexpr int kCodesInRun = run, kRuns = kChunkOf<Element> / run;
  static constexpr bool kCentred = false;

  Element elements[kChunkOf<Element>];
  // Of each segment. A plain tile needs the sum only to undo its codes' bias, as it starts.
  float scales[kRuns];
  union {
    float sums[kRuns];
    int32_t starts[kRuns];
  };
};

template <class Element, int run>
struct IntegerChunk<Element, run, true> : IntegerChunk<Element, run, false> {
  static constexpr bool kCentred = true;

  int32_t centred_starts[IntegerChunk::kRuns];
};

struct FloatChunk {
  static constexpr bool kCentred = false;

  float elements[kChunkOf<float>];
  float sums[kChunkOf<float> / kShortRun];
  alignas(64) bool has_offsets_in_steps;
};

// A *plain* product needs no offsets. With an int8 input, it also leaves the weights' scales, which
// are one for each output, until the end.
template <class Field, bool plain, class Chunk>
TORCHQ_INLINE auto start_segment([[maybe_unused]] const Chunk& input,
                                 [[maybe_unused]] int segment) {
  if constexpr (std::is_same_v<Field, F>) {
    return F{};
  } else if constexpr (Chunk::kCentred) {
    return splat(input.centred_starts[segment]);
  } else {
    return plain && kFullBytes && !kSignedBytes ? splat(input.starts[segment]) : I{};
  }
}

TORCHQ_INLINE F scaled_sum(F sum, F scale, F offset, F input_sum) {
  return multiply_add(offset, input_sum, sum * scale);
}

template <class Field, bool plain, class Sum, class Chunk>
TORCHQ_INLINE F add_segment(F total, Sum sums, const F& scale, const F& offset, const Chunk& input,
                            int segment) {
  F sum = to_floats(finished<Field>(sums));
  if constexpr (std::is_same_v<Field, F>) {
    if (plain) return multiply_add(sum, scale, total);
    const F input_sum = splat(input.sums[segment]);
    return input.has_offsets_in_steps
               ? multiply_add(multiply_add(offset, input_sum, sum), scale, total)
               : total + scaled_sum(sum, scale, offset, input_sum);
  } else {
    if (!plain) sum = scaled_sum(sum, scale, offset, splat(input.sums[segment]));
    return multiply_add(sum, splat(input.scales[segment]), total);
  }
}

template <class Field, class Chunk>
TORCHQ_INLINE Field broadcast(const Chunk& input, size_t column) {
  using Lane = std::conditional_t<std::is_same_v<Field, F>, float, int32_t>;
  return Field(splat(load_vector<Lane>(input.elements + column)));
}

template <class Fields>
struct Segments {
  using Element = typename Fields::Element;
  using Field = typename Fields::Field;
  static constexpr bool kInteger = !std::is_same_v<Element, float>;
  static constexpr int kChunk = kChunkOf<Element>, kCodesInRun = Fields::kCodesInRun;
  static constexpr bool kMayBePlain = !kInteger || (Fields::kBits == 8 && kCodesInRun == kRun);
  // One below the middle, since a half can hold -2^15 but not 2^15.
  static constexpr uint16_t kCentre = Fields::kOverflows ? (1 << (Fields::kBits - 1)) - 1 : 0;
  static_assert(kCodesInRun / 2 * 128 * (kCentre + 1) <= 1 << 15);
  using Chunk =
      std::conditional_t<kInteger, IntegerChunk<Element, kCodesInRun, kCentre != 0>, FloatChunk>;

  // Which lane of the arranged input meets a field of a lane of codes.
  static TORCHQ_INLINE unsigned line_of(unsigned lane, int field) {
    constexpr unsigned kLanes = kCodesInRun / Fields::kCodesInLane;
    if (!kInteger) return lane * Fields::kFields + field;
    return (lane / kLanes * Fields::kFields + field) * kLanes + lane % kLanes;
  }

  static int64_t arranged_bytes(const LinearArgs& args) {
    return args.rows * ceil_div(args.weights.columns, kChunk) * int64_t{sizeof(Chunk)};
  }

  static bool has_offsets_in_steps(const WeightMatrix& weights) {
    return !kInteger && !weights.parameters.offset.is_given;
  }

  static GroupReader reader_of(const WeightMatrix& weights) {
    return {weights, Fields(weights.parameters.qtype).bias + kCentre, Fields::kUnit,
            has_offsets_in_steps(weights)};
  }

  static bool is_plain(const WeightMatrix& weights) {
    if (!kInteger) return !reader_of(weights).has_offsets;
    return kMayBePlain && weights.groups() == 1 && !weights.is_shifted() &&
           weights.parameters.qtype.is_signed;
  }

  static int segment_size(const LinearArgs& args) {
    if (!kInteger) return args.weights.has_groups_of_multiple(kRun) ? kRun : kShortRun;
    if (kSegmentIsOneRun<Field, kCodesInRun> || !args.has_integer_input()) return kCodesInRun;
    const auto dividing = [&](int64_t block) {
      return block == args.weights.columns ? kChunk : lesser<int64_t>(block & -block, kChunk);
    };
    return lesser(dividing(args.weights.block_columns), dividing(args.input_block));
  }

  // Sums in the products' order, so that a block at its zero point can give exactly zero.
  static TORCHQ_INLINE void sum_floats(Chunk& chunk, int count, int segment) {
    for (int first = 0; first * segment < count; first += kWidth) {
      F sums{};
      // A vector may have more lanes than the chunk has segments.
      const int64_t stride = segment * sizeof(float);
      float spare[kWidth * kRun] = {};
      const int length = lesser(count - first * segment, kWidth * segment);
      memcpy(spare, chunk.elements + first * segment, length * sizeof(float));
      for (int column = 0; column < segment; column += 4) {
        F columns[4];
        load_transposed(spare + column, stride, columns);
        sums = sums + columns[0] + columns[1] + columns[2] + columns[3];
      }
      store(chunk.sums + first, sums);
    }
  }

  // Each run gets a scale of its own, which is NaN unless the run is finite.
  static TORCHQ_INLINE void round_to_words(const float* from, int count, Chunk& chunk) {
    if constexpr (sizeof(Element) == 2 && kCodesInRun == kRun) {
      constexpr int kVectors = kRun / kWidth;
      memset(chunk.elements, 0, sizeof(chunk.elements));
      for (int run = 0; run * kRun < count; ++run) {
        F x[kVectors] = {};
        I size{};
        for_each_vector(
            0, lesser(count - run * kRun, kRun), [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
              size = Greater{}(size,
                               I(x[i / kWidth] = load(from + run * kRun + i, lanes)) & 0x7fffffff);
            });
        const float greatest = F(across_lanes(size, Greater{}))[0];
        const float scale = greater(greatest * (1.0f / 32767), __FLT_MIN__);
        chunk.scales[run] = scale + (greatest - greatest);
        for (int v = 0; v < kVectors; v += 2) {
          const I a = nearest_int(x[v] * (1 / scale)), b = nearest_int(x[v + 1] * (1 / scale));
          Element* const to = chunk.elements + run * kRun + v / 2 * kWidth;
          store_raw(to, evens(a, b), Whole{}), store_raw(to + kRun / 2, odds(a, b), Whole{});
        }
      }
    }
  }

  static void arrange(const LinearJob& job, int64_t first_row, int64_t end_row) {
    const int64_t columns = job.weights.columns;
    const int segment = segment_size(job);
    const bool plain = is_plain(job.weights);
    const int bias = Fields(job.weights.parameters.qtype).bias;
    for (int64_t row = first_row; row < end_row; ++row) {
      InputScaleCursor scales(job, row);
      Chunk* chunk = reinterpret_cast<Chunk*>(job.arranged) + row;
      for (int64_t column = 0; column < columns; column += kChunk, chunk += job.rows) {
        const int count = lesser<int64_t>(columns - column, kChunk);
        const Array from = job.input + (row * columns + column);
        if (kInteger && !job.has_integer_input()) {
          round_to_words(static_cast<const float*>(from.data), count, *chunk);
        } else {
          arrange_input<kInteger ? Fields::kFields : 1, kInteger ? kCodesInRun : kRun>(
              from, count, kChunk, chunk->elements);
        }
        if constexpr (kInteger) {
          int32_t sums[Chunk::kRuns] = {};
          if (!plain || bias != 0) sum_runs(*chunk, sums);
          for (int first = 0, s = 0; first < count; first += segment, ++s) {
            int32_t sum = 0;
            for (int run = first / kCodesInRun; run < (first + segment) / kCodesInRun; ++run) {
              sum += sums[run];
            }
            if (job.has_integer_input()) chunk->scales[s] = scales.take(segment);
            if (plain) {
              chunk->starts[s] = bias * sum;
            } else {
              chunk->sums[s] = sum;
            }
          }
        } else if (!plain) {
          sum_floats(*chunk, count, segment);
          chunk->has_offsets_in_steps = has_offsets_in_steps(job.weights);
        }
      }
    }
  }

  // Also gives a centred chunk its starts.
  static TORCHQ_INLINE void sum_runs(Chunk& chunk, int32_t* sums) {
    constexpr int kLanes = kCodesInRun * sizeof(Element) / 4;
    constexpr int kInVector = sizeof(I) / sizeof(Element);
    constexpr int kRuns = kWidth < Chunk::kRuns ? kWidth : Chunk::kRuns;
    for (int run = 0; run < Chunk::kRuns; run += kRuns) {
      const Element* elements = chunk.elements + run * kCodesInRun;
      I lanes[kLanes] = {};
#pragma GCC unroll 16
      for (int v = 0; v < kRuns * kCodesInRun / kInVector; ++v) {
        lanes[v] = add_products(I{}, Fields::ones(), load_vector<Field>(elements + v * kInVector));
      }
      const I joined = join_runs<Field, kLanes>(lanes), folded = finished<Field>(joined);
      memcpy(sums + run, &folded, kRuns * sizeof(int32_t));
      if constexpr (Chunk::kCentred) {
        const UnsignedWords starts = -(UnsignedWords(joined) * kCentre);
        memcpy(chunk.centred_starts + run, &starts, kRuns * sizeof(int32_t));
      }
    }
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
