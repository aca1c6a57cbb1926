// The entry points of attention.
#pragma once

#include "kernels/cpu/layers/paged_attention.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

void attend(const Pages& pages, const AttentionTile& tile, float* scratch) {
  if (pages.layout.key_bytes == 4) return TileAttention<false>(pages, tile, scratch).run();
  TileAttention<kMultipliesCodes>(pages, tile, scratch).run();
}

void join_parts(const float* parts, int64_t heads, int64_t room, int64_t count, int64_t width,
                const float* sinks, float* output) {
  const int64_t stride = part_floats(width);
  for (int64_t head = 0; head < heads; ++head, parts += room * stride, output += width) {
    Part total = part_at(parts, width);
    for (int p = 1; p < count; ++p)
      total = merge_parts(total, part_at(parts + p * stride, width), width, output);
    float factor = total.sum == 0 ? 0 : 1 / total.sum;
    if (sinks) factor = normalizer(splat(total.greatest), splat(total.sum), splat(sinks[head]))[0];
    scale_row(total.values, factor, width, output);
  }
}

constexpr AttentionKernels kAttention = {kMultipliesCodes, scan_mask, write_page,
                                         read_page,        attend,    join_parts};

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
