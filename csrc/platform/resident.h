// Memory for layers' weights, which live long and are read whole in each call. Huge pages can
// double the speed of that, but most layers are smaller than one, so they share a region:
//
//   | layer | layer |  unmapped again  | layer | next ...          end |
//
// A block is unmapped as soon as it is freed. So the only waste is the rounding of each block to
// whole pages, at most a sixteenth, and the rest of the one huge page that `next` lies in.
#pragma once

#include <cstddef>

#include "core/portability.h"

namespace torchq::cpu {

struct ResidentBlock {
  void* data = nullptr;
  size_t bytes = 0;
};

// Gives no data if memory is short, or if whole pages would waste too much of so few bytes.
TORCHQ_EXPORT ResidentBlock allocate_resident(size_t bytes);
TORCHQ_EXPORT void free_resident(const ResidentBlock& block);

}  // namespace torchq::cpu
