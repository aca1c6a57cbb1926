// quantize_range. Its inverse is dequantize with an offset.
#pragma once

#include "kernels/cpu/elementwise/row.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

template <class In, class Out>
void quantize_carefully(const Range range, const In* input, Out* output, int begin, int end) {
  for_each_vector(begin, end, [&](int i, auto count) TORCHQ_INLINE_LAMBDA {
    const F position =
        bound(range.position<U>(load(input + i, count)), splat(range.qmin), splat(range.qmax));
    const I codes = __builtin_convertvector(position == position ? position : F{}, I);
    if constexpr (std::is_integral_v<Out>) {
      store_raw(output + i, codes, count);
    } else {
      store(output + i, position == position ? __builtin_convertvector(codes, F) : position, count);
    }
  });
}

// As HopefulRow does. Returns how many elements are done.
template <bool is_signed, class In>
int quantize_hopefully([[maybe_unused]] Range range, [[maybe_unused]] const In* input,
                       [[maybe_unused]] uint8_t* output, [[maybe_unused]] int count) {
  int i = 0;
#ifdef TORCHQ_X86
  // As constants, these cost no operation.
  if (is_signed) range.offset = 0;
  ByteNarrower narrower(is_signed ? -127 : 0, is_signed ? 127 : 255);
  for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
    prefetch<4 * kWidth * sizeof(In)>(input + i, kPrefetchBytes);
    const auto code = [&](int k) TORCHQ_INLINE_LAMBDA {
      const F x = load(input + i + k * kWidth);
      // Unsigned codes saturate at 0, so which way negative values round doesn't matter.
      return truncated_int(is_signed ? range.position<U>(x)
                                     : (x - range.offset) * range.multiplier + range.half);
    };
    narrower.store(output + i, code, [&](int) TORCHQ_INLINE_LAMBDA { return I{}; });
  }
  if (narrower.failed()) return 0;
#endif
  return i;
}

void quantize_range(const RangeArgs& job, int64_t first, int64_t end) {
  const Range range(job.min.value, job.max.value, job.is_signed);
  for (; first < end; first += kTileElements) {
    const int count = lesser<int64_t>(end - first, kTileElements);
    void* output = (job.output + first).data;
    as_values(job.input + first, [&](const auto* input) {
      if (job.output.dtype == Dtype::F32) {
        return quantize_carefully(range, input, static_cast<float*>(output), 0, count);
      }
      auto* codes = static_cast<uint8_t*>(output);
      const int done = job.is_signed ? quantize_hopefully<true>(range, input, codes, count)
                                     : quantize_hopefully<false>(range, input, codes, count);
      quantize_carefully(range, input, codes, done, count);
    });
  }
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
