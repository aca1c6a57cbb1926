// Applies an Epilogue to a block of totals that is still in the first cache.
#pragma once

#include "kernels/cpu/layers/activations.h"
#include "kernels/cpu/layers/round_blocks.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

constexpr int kPanelOutputs = kPanelVectors * kWidth;
constexpr int kMaxBlockVectors = kPanelVectors > kTileVectors ? kPanelVectors : kTileVectors;

// Totals as [rows][stride], of which each row's first `outputs` lanes count. They are overwritten.
struct Block {
  F* totals;
  int stride, rows, outputs;

  TORCHQ_INLINE int vectors() const { return (outputs + kWidth - 1) / kWidth; }
};

// Keeps the extremes of some floats. As integers, positive floats are in their own order, and as
// unsigned ones, negative floats are in reverse order above them.
struct ExtremeLanes {
  TORCHQ_INLINE void add(F values) {
    greatest = Greater{}(greatest, I(values));
    least = Greater{}(least, U(values));
  }

  TORCHQ_INLINE Extremes total() const {
    const uint32_t bits = across_lanes(least, Greater{})[0];
    return {across_lanes(greatest, Greater{})[0], bits >> 31 ? bits : 0};
  }

  I greatest{};
  U least{};
};

template <class T>
TORCHQ_INLINE void raise_to(T* shared, T value) {
  T seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(shared, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

// One pass over a block: activation(clamp(total * gain + bias + residual * residual_gain)). For
// codes, that is then multiplied by `inverse_scale`, and held within their range.
struct Pass {
  F gain[kMaxBlockVectors], bias[kMaxBlockVectors];
  float residual_gain, low, high;
  Array residual, output;
  int64_t residual_stride, output_stride;
  BFloat16* wide = nullptr;
  float inverse_scale = 1, zero_point = 0;
};

// Returns the extremes of the floats that it writes, or of the positions of the codes.
template <class Residual, class Output, bool has_wide, Activation activation = Activation::None>
TORCHQ_NOINLINE Extremes run_pass(const Pass& pass, const Block block) {
  constexpr bool kWritesCodes = std::is_same_v<Output, uint8_t>;
  const F low = splat(pass.low), high = splat(pass.high), residual_gain = splat(pass.residual_gain);
  const int64_t residual_stride = pass.residual_stride, output_stride = pass.output_stride;
  const auto* const residual = static_cast<const Residual*>(pass.residual.data);
  auto* const output = static_cast<Output*>(pass.output.data);
  [[maybe_unused]] auto* const wide = reinterpret_cast<uint16_t*>(pass.wide);
  [[maybe_unused]] const F zero_point = splat(pass.zero_point), inverse = splat(pass.inverse_scale);
  const auto value = [&](int r, int v, F gain, F bias, auto lanes) TORCHQ_INLINE_LAMBDA {
    F total = multiply_add(block.totals[r * block.stride + v], gain, bias);
    if constexpr (!std::is_void_v<Residual>) {
      total = multiply_add(load(residual + r * residual_stride + v * kWidth, lanes), residual_gain,
                           total);
    }
    total = bound(total, low, high);
    if constexpr (activation != Activation::None) {
      total = activate<activation>(total);
      if (kWritesCodes) total = bound(multiply_add(total, inverse, zero_point), F{}, splat(255.0f));
    } else if constexpr (has_wide) {
      // A NaN may be lost here, but it spoils the whole sample's scale.
      store_raw(wide + r * output_stride + v * kWidth, I((U(total - zero_point) + 0x8000) >> 16),
                lanes);
      total = bound(total, F{}, splat(255.0f));
    }
    return total;
  };

  ExtremeLanes seen;
  if (kUnrollsRareCases && block.outputs == kPanelOutputs) {
    F gain[kPanelVectors], bias[kPanelVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kPanelVectors; ++v) gain[v] = pass.gain[v], bias[v] = pass.bias[v];
    for (int r = 0; r < block.rows; ++r) {
      F values[4] = {};
#pragma GCC unroll 4
      for (int v = 0; v < kPanelVectors; ++v) {
        values[v] = value(r, v, gain[v], bias[v], Whole{});
        if constexpr (!kWritesCodes) {
          store(output + r * output_stride + v * kWidth, values[v]);
          seen.add(values[v]);
        }
      }
      if constexpr (kWritesCodes) {
        // Only NaN matters here, and a sum keeps it.
        seen.add((values[0] + values[1]) + (values[2] + values[3]));
        const I codes = low_bytes(nearest_int(values[0]), nearest_int(values[1]),
                                  nearest_int(values[2]), nearest_int(values[3]));
        memcpy(output + r * output_stride, &codes, kPanelOutputs);
      }
    }
    return seen.total();
  }
  for_each_vector(0, block.outputs, [&](int first, auto lanes) TORCHQ_INLINE_LAMBDA {
    const int v = first / kWidth;
    const F gain = pass.gain[v], bias = pass.bias[v];
    for (int r = 0; r < block.rows; ++r) {
      const F result = value(r, v, gain, bias, lanes);
      seen.add(first_lanes(result, lanes));
      store_raw(output + r * output_stride + first, kWritesCodes ? nearest_int(result) : I(result),
                lanes);
    }
  });
  return seen.total();
}

// A pass with an activation has no residual, and no wide form.
template <class Output, bool has_wide = false>
TORCHQ_INLINE Extremes run_pass_to(const Pass& pass, const Block& block, Activation activation) {
  switch (has_wide ? Activation::None : activation) {
    case Activation::Gelu:
      return run_pass<void, Output, false, Activation::Gelu>(pass, block);
    case Activation::GeluTanh:
      return run_pass<void, Output, false, Activation::GeluTanh>(pass, block);
    case Activation::Silu:
      return run_pass<void, Output, false, Activation::Silu>(pass, block);
    case Activation::Hardswish:
      return run_pass<void, Output, false, Activation::Hardswish>(pass, block);
    case Activation::None:
      break;
  }
  if (!pass.residual.data) return run_pass<void, Output, has_wide>(pass, block);
  return pass.residual.dtype == Dtype::BF16 ? run_pass<BFloat16, Output, has_wide>(pass, block)
                                            : run_pass<float, Output, has_wide>(pass, block);
}

// Runs a pass over the block itself, and leaves one that changes nothing.
TORCHQ_NOINLINE void run_in_place(Pass& pass, const Block& block, Activation activation) {
  pass.output = {block.totals}, pass.output_stride = block.stride * kWidth;
  run_pass_to<float>(pass, block, activation);
  for (int v = 0; v < block.vectors(); ++v) pass.gain[v] = splat(1.0f), pass.bias[v] = F{};
  pass.residual = {}, pass.low = -__builtin_inff(), pass.high = __builtin_inff();
}

// Each row of a whole panel's totals is one block of the next product's input.
TORCHQ_NOINLINE void write_blocks(const Epilogue& e, const Block block, int64_t first_row,
                                  int64_t first_output) {
  const int64_t blocks = e.row_stride / kPanelOutputs;
  for (int first = 0; first < block.rows; first += kWidth) {
    const int count = lesser(block.rows - first, kWidth);
    int8_t codes[kWidth][kPanelOutputs];
    float scales[kWidth], sums[kWidth];
    round_blocks({reinterpret_cast<float*>(block.totals + first * block.stride), kPanelOutputs,
                  kPanelOutputs, codes[0], scales, sums},
                 0, count);
    for (int64_t r = 0, row = first_row + first; r < count; ++r, ++row) {
      memcpy((e.output + (row * e.row_stride + first_output)).data, codes[r], kPanelOutputs);
      const int64_t index = row * blocks + first_output / kPanelOutputs;
      e.block_scales[index] = scales[r], e.block_sums[index] = sums[r];
    }
  }
}

TORCHQ_NOINLINE void write_planes(const Block block, float* output, int64_t plane_stride) {
  for_each_vector(0, block.rows, [&](int r, auto lanes) TORCHQ_INLINE_LAMBDA {
    const F* rows = block.totals + r * block.stride;
    F padded[kWidth * kMaxBlockVectors];
    if constexpr (!std::is_same_v<decltype(lanes), Whole>) {
      rows = static_cast<F*>(memcpy(padded, rows, lanes * block.stride * sizeof(F)));
    }
    for (int first = 0; first < block.outputs; first += 4) {
      F planes[4];
      load_transposed(reinterpret_cast<const float*>(rows) + first, block.stride * sizeof(F),
                      planes);
#pragma GCC unroll 4
      for (int c = 0; c < 4; ++c) {
        if (first + c < block.outputs)
          store(output + (first + c) * plane_stride + r, planes[c], lanes);
      }
    }
  });
}

// Makes the pass end at the positions of the output's codes, at no further cost.
TORCHQ_INLINE void aim_at_codes(Pass& pass, int vectors) {
  const float inverse = pass.inverse_scale, zero_point = pass.zero_point;
  for (int v = 0; v < vectors; ++v) {
    pass.gain[v] *= inverse;
    pass.bias[v] = pass.bias[v] * inverse + zero_point;
  }
  pass.residual_gain *= inverse;
  for (float* end : {&pass.low, &pass.high}) {
    *end = *end * inverse + zero_point;
    if (!pass.wide) *end = lesser(greater(*end, 0.0f), 255.0f);
  }
}

// Rows of the output are far apart, so each misses the cache. The products can hide that.
TORCHQ_NOINLINE void prefetch_rows(const Epilogue& e, int64_t first_row, int rows, int outputs) {
  if (e.column_stride != 1) return;
  for (const Array& array : {e.output, e.residual, Array{e.wide, Dtype::BF16}}) {
    if (!array.data) continue;
    const int size = element_size(array.dtype);
    for (int r = 0; r < rows; ++r) {
      for (int i = 0; i < outputs * size; i += 64)
        prefetch<64>(array.data, (first_row + r) * e.row_stride * size + i);
    }
  }
}

TORCHQ_NOINLINE void finish(const Epilogue& e, const Block& block, int64_t first_row,
                            int64_t first_output) {
  Pass pass;
  const int vectors = block.vectors();
  for_each_vector(0, block.outputs, [&](int first, auto lanes) TORCHQ_INLINE_LAMBDA {
    const auto of = [&](const float* values, float absent) TORCHQ_INLINE_LAMBDA {
      return values ? load(values + first_output + first, lanes) : splat(absent);
    };
    const F gain = pass.gain[first / kWidth] = of(e.gain, 1) * e.factor;
    F bias = of(e.bias, 0);
    if (e.weight_sums) bias = multiply_add(of(e.weight_sums, 0) * e.shift, gain, bias);
    pass.bias[first / kWidth] = bias;
  });
  pass.residual_gain = e.residual_scale, pass.low = e.low, pass.high = e.high;
  pass.residual =
      e.residual.data ? e.residual + (first_row * e.row_stride + first_output) : Array{};
  pass.residual_stride = e.row_stride;

  Activation activation = e.activation;
  if (activation != Activation::None && pass.residual.data)
    run_in_place(pass, block, Activation::None);
  if (e.column_stride != 1 || e.block_scales || (e.wide && activation != Activation::None))
    run_in_place(pass, block, std::exchange(activation, Activation::None));
  if (e.block_scales) return write_blocks(e, block, first_row, first_output);
  if (e.column_stride != 1) {
    float* planes = static_cast<float*>(e.output.data) + first_output * e.column_stride;
    return write_planes(block, planes + first_row, e.column_stride);
  }
  pass.output = e.output + (first_row * e.row_stride + first_output);
  pass.output_stride = e.row_stride;
  if (e.output.dtype == Dtype::F32) {
    const Extremes written = run_pass_to<float>(pass, block, activation);
    if (!e.extremes) return;
    raise_to(&e.extremes->greatest, written.greatest);
    return raise_to(&e.extremes->least, written.least);
  }
  if (e.wide) pass.wide = e.wide + first_row * e.row_stride + first_output;
  pass.inverse_scale = 1 / e.output_affine.scale, pass.zero_point = e.output_affine.zero_point;
  if (activation == Activation::None) aim_at_codes(pass, vectors);
  const Extremes written = e.wide ? run_pass_to<uint8_t, true>(pass, block, activation)
                                  : run_pass_to<uint8_t>(pass, block, activation);
  const float span = bit_cast<float>(written.greatest) - bit_cast<float>(written.least);
  if (span != span && e.spoiled_scale) {
    float nan = __builtin_nanf("");
    __atomic_store(e.spoiled_scale, &nan, __ATOMIC_RELAXED);
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
