// Asks Linux for huge pages, which are quicker to fault in and to translate.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace torchq::cpu {

constexpr uintptr_t kHugePage = 2 << 20;

// For memory that has not been touched yet, and spans at least one whole huge page.
inline void prefer_huge_pages(const void* data, size_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace torchq::cpu
