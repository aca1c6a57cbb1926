// The vector loops of the types that aren't integers, and of stochastic rounding.
//
// They divide outright, which is exact for any scale: the divider works while the codec does.
#pragma once

#include "kernels/cpu/elementwise/row.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

// Only the storage of codes is decoded here. Floating levels are like any floating codes.
template <Op op, class Levels, class In, bool multiplies = false>
struct LevelFormula {
  static constexpr bool kNarrows = false, kIsCommon = false;

  const In* input;
  Levels levels;

  template <class Count>
  TORCHQ_INLINE auto result(int i, Count count, const Lanes& lanes) const {
    if constexpr (op == Op::Dequantize) {
      return levels.template value<F>(load_raw(input + i, count)) * lanes.scale;
    } else {
      const F x = load(input + i, count);
      const F ratio = multiplies ? x * lanes.reciprocal : x / lanes.scale;
      if constexpr (op == Op::Quantize && std::is_same_v<Levels, Minifloat>) {
        return levels.code_in_low_byte(ratio);
      } else if constexpr (op == Op::Quantize) {
        return levels.code(ratio);
      } else {
        return levels.level(ratio) * lanes.scale;
      }
    }
  }
};

// Gives floating codes, for the rarer cases to finish in a second pass.
template <bool integer, bool random>
struct StagingFormula {
  static constexpr bool kNarrows = false, kIsCommon = false;

  const float* input;
  AnyLevels<Memory> levels;
  float qmin, qmax;
  bool multiplies, keeps_nan;
  int64_t seed, first;

  template <class Count>
  TORCHQ_INLINE F result(int i, Count count, const Lanes& lanes) const {
    const F x = load(input + i, count), zero_point = lanes.zero_point;
    const F noise = noise_at<F>(seed, first + i, U(lane_indices()));
    if constexpr (integer) {
      const F steps = random_steps_of((x - lanes.offset) / lanes.scale, qmin - zero_point,
                                      qmax - zero_point, noise);
      return (keeps_nan ? steps : steps == steps ? steps : F{}) + zero_point;
    } else {
      const F ratio = multiplies ? x * lanes.reciprocal : x / lanes.scale;
      return random ? levels.random_level(ratio, noise) : levels.level(ratio);
    }
  }
};

// One row of a tile. `first` is its first element's index in the tensor.
struct LevelRun {
  const MapJob& job;
  const Grid& grid;
  const Strip& strip;
  int64_t first, ahead;
  int columns;

  static bool applies(const MapJob& job) {
    const bool scales_only = job.op == Op::Dequantize && is_floating(job.input.dtype);
    return job.seed || (!job.parameters.qtype.is_integer() && !scales_only);
  }

  void map(Array input, Array output) const {
    const QType& qtype = job.parameters.qtype;
    const Tabulated<Memory> table{qtype.table};
    if (job.op == Op::Dequantize) {
      return qtype.bits == 8 ? decode(qtype.minifloat, input, output)
                             : decode(table, input, output);
    }
    if (job.seed || (job.op == Op::Quantize && is_floating(output.dtype))) {
      return encode_in_stages(input, output);
    }
    if (qtype.codec == Codec::Table) return encode<false>(table, input, output);
    if (qtype.is_block_format()) return encode<true>(qtype.minifloat, input, output);
    encode<false>(qtype.minifloat, input, output);
  }

 private:
  template <class Formula, class Out>
  void run(const Formula& formula, Out* output) const {
    map_row(Row<Formula, Out>{formula, output, ahead}, grid, strip, columns, job.parameters.qtype);
  }

  template <class Levels>
  void decode(Levels levels, Array input, Array output) const {
    const LevelFormula<Op::Dequantize, Levels, uint8_t> formula{static_cast<uint8_t*>(input.data),
                                                                levels};
    as_values(output, [&](auto* values) { run(formula, values); });
  }

  template <bool multiplies, class Levels>
  void encode(Levels levels, Array input, Array output) const {
    as_values(input, [&](auto* x) {
      using X = std::decay_t<decltype(*x)>;
      if (job.op == Op::Quantize) {
        return run(LevelFormula<Op::Quantize, Levels, X, multiplies>{x, levels},
                   static_cast<uint8_t*>(output.data));
      }
      run(LevelFormula<Op::FakeQuantize, Levels, X, multiplies>{x, levels},
          static_cast<X*>(output.data));
    });
  }

  template <bool integer, bool random>
  void stage(const float* x, bool keeps_nan, float* codes) const {
    const QType& qtype = job.parameters.qtype;
    run(StagingFormula<integer, random>{x, AnyLevels<Memory>(qtype),
                                        static_cast<float>(qtype.qmin()),
                                        static_cast<float>(qtype.qmax()), qtype.is_block_format(),
                                        keeps_nan, random ? *job.seed : 0, first},
        codes);
  }

  void encode_in_stages(Array input, Array output) const {
    const QType& qtype = job.parameters.qtype;
    alignas(64) float buffer[kTileElements];
    const float* x = static_cast<float*>(input.data);
    if (input.dtype != Dtype::F32) {
      as_values(input, [&](const auto* values) {
        for_each_vector(0, columns, [&](int i, auto count) TORCHQ_INLINE_LAMBDA {
          store(buffer + i, load(values + i, count));
        });
      });
      x = buffer;
    }
    const bool finished = job.op == Op::Quantize && output.dtype == Dtype::F32;
    const auto first_pass = qtype.is_integer() ? &LevelRun::stage<true, true>
                            : job.seed         ? &LevelRun::stage<false, true>
                                               : &LevelRun::stage<false, false>;
    (this->*first_pass)(x, is_floating(output.dtype),
                        finished ? static_cast<float*>(output.data) : buffer);
    if (finished) return;
    if (job.op == Op::FakeQuantize) {
      return as_values(output, [&](auto* values) {
        using Y = std::decay_t<decltype(*values)>;
        run(IntegerFormula<Op::Dequantize, true, float, Y>{buffer}, values);
      });
    }
    if (qtype.is_integer() || is_floating(output.dtype)) return write(buffer, columns, output);
    const AnyLevels<Memory> levels(qtype);
    auto* codes = static_cast<uint8_t*>(output.data);
    for_each_vector(0, columns, [&](int i, auto count) TORCHQ_INLINE_LAMBDA {
      store_raw(codes + i, levels.code(load(buffer + i, count)), count);
    });
  }
};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
