// Asks Linux for huge pages, which are quicker to fault in and to translate. macOS has none to ask
// for.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace torchq::cpu {

constexpr uintptr_t kHugePage = 2 << 20;

// For memory that has not been touched yet, and spans at least one whole huge page.
inline void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace torchq::cpu
