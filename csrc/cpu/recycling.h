// Reuses the memory of outputs and workspaces that were freed a moment ago.
//
// Fresh pages cost several times as much to fault in as to fill. On a virtual machine the cost also
// varies tenfold, since the host takes back the huge pages that its guest frees.
#pragma once

#include <c10/core/Allocator.h>

#include "cpu/isa.h"

namespace torchq::cpu {

constexpr uintptr_t kHugePage = 2 << 20;

// For memory that has not been touched yet, and spans at least one whole huge page.
void prefer_huge_pages(const void* data, size_t bytes);

// Aligns to 64 bytes. It leaves small blocks to torch, and all if torch's allocator was replaced.
TORCHQ_EXPORT c10::Allocator& output_allocator();

// Frees at once what would otherwise be kept for a little longer, and returns how many bytes.
TORCHQ_EXPORT size_t release_recycled_memory();

}  // namespace torchq::cpu
