// Reuses the memory of outputs and workspaces that were freed a moment ago.
//
// Fresh pages cost several times as much to fault in as to fill. On a virtual machine the cost also
// varies tenfold, since the host takes back the huge pages that its guest frees.
#pragma once

#include <cstddef>

#include "core/portability.h"

namespace torchq::cpu {

// glibc keeps smaller blocks for itself, but may give larger ones back to the system.
constexpr size_t kLeastRecycled = 64 << 10;

// Aligns to 64 bytes. Returns null if memory is short, after freeing all that was kept.
TORCHQ_EXPORT void* allocate_recycled(size_t bytes);
TORCHQ_EXPORT void recycle(void* data);

// Frees at once what would otherwise be kept for a little longer, and returns how many bytes.
TORCHQ_EXPORT size_t release_recycled_memory();

}  // namespace torchq::cpu
