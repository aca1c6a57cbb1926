#include "cpu/allocator.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstdlib>

namespace torchq::cpu {
namespace {

// Below this size, malloc may reuse pages that are already in memory, and asking for alignment
// would prevent that.
constexpr size_t kAlwaysFresh = 32 << 20;

// Only whole huge pages can be used, so an unaligned block starts and ends with small ones.
struct AlignedAllocator final : c10::Allocator {
  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    free(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, kHugePage, bytes) != 0)
      return c10::GetCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Made as the library loads, so that no call takes a lock to make it. Never destroyed, because
// tensors can outlive this library's statics.
c10::Allocator* const aligned_allocator = new AlignedAllocator;

}  // namespace

void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

at::TensorBase empty_dense(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytes(size, stride, c10::elementSize(dtype));
  c10::Allocator* allocator = c10::GetCPUAllocator();
  if (bytes >= kAlwaysFresh && allocator == c10::GetDefaultCPUAllocator())
    allocator = aligned_allocator;
  at::TensorBase tensor = at::detail::empty_strided_generic(
      size, stride, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  if (bytes >= 2 * kHugePage) prefer_huge_pages(tensor.const_data_ptr(), bytes);
  return tensor;
}

}  // namespace torchq::cpu
