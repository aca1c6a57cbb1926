// Allocates layers' weights, which live long and are read whole in each call. Huge pages can double
// the speed of that, but most layers are smaller than one, so they share a region:
//
//   | layer | layer |  unmapped again  | layer | next ...          end |
//
// A block is unmapped as soon as it is freed. So the only waste is the rounding of each block to
// whole pages, at most a sixteenth, and the rest of the one huge page that `next` lies in.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <mutex>

#include "core/portability.h"
#include "cpu/allocator.h"

namespace torchq::cpu {
namespace {

constexpr size_t kRegionBytes = 64 << 20;

// Blocks are rounded up to whole pages. That would waste too much of a tensor smaller than this, so
// it goes to torch's allocator.
constexpr size_t kLeastPages = 16;

class ResidentAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const size_t size = round_up(bytes, page_);
    char* data = bytes < kLeastPages * page_ ? nullptr : take(size);
    if (!data) return c10::GetCPUAllocator()->allocate(bytes);
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, new Block{data, size}, release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // A child has only the thread that forked it, so a lock that another thread held would never be
  // released there. Holding it across the fork also gives the child a region in a consistent state.
  void before_fork() { mutex_.lock(); }
  void after_fork() { mutex_.unlock(); }

 private:
  struct Block {
    char* data;
    size_t size;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    c10::profiledCPUMemoryReporter().Delete(block->data);
    munmap(block->data, block->size);
  }

  char* take(size_t size) {
    const std::lock_guard lock(mutex_);
    if (size > left_ && !start_region(std::max(size, kRegionBytes))) return nullptr;
    left_ -= size;
    return std::exchange(next_, next_ + size);
  }

  bool start_region(size_t size) {
    const size_t mapped = size + kHugePage;
    void* region =
        mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED) return false;
    if (left_ != 0) munmap(next_, left_);
    const size_t skipped = -reinterpret_cast<uintptr_t>(region) % kHugePage;
    if (skipped != 0) munmap(region, skipped);
    next_ = static_cast<char*>(region) + skipped;
    left_ = mapped - skipped;
    prefer_huge_pages(next_, left_);
    return true;
  }

  const size_t page_ = sysconf(_SC_PAGESIZE);
  std::mutex mutex_;
  char* next_ = nullptr;
  size_t left_ = 0;
};

// Made as the library loads, so that no call takes a lock to make it. Never destroyed, because
// tensors can outlive this library's statics.
ResidentAllocator* const residents = new ResidentAllocator;

at::Tensor resident_copy(const at::Tensor& tensor) {
  const at::Tensor copy = at::detail::empty_generic(
      tensor.sizes(), residents, c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.scalar_type(),
      at::MemoryFormat::Contiguous);
  return copy.copy_(tensor);
}

at::Tensor plain_copy(const at::Tensor& tensor) {
  return tensor.clone(at::MemoryFormat::Contiguous);
}

TORCH_LIBRARY_IMPL(torchq, CPU, m) {
  const auto after_fork = [] { residents->after_fork(); };
  pthread_atfork([] { residents->before_fork(); }, after_fork, after_fork);
  m.impl("_resident_copy", resident_copy);
}

TORCH_LIBRARY_IMPL(torchq, CompositeExplicitAutograd, m) { m.impl("_resident_copy", plain_copy); }

}  // namespace

c10::Allocator& resident_allocator() { return *residents; }

}  // namespace torchq::cpu
