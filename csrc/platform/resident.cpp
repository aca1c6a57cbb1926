#include "platform/resident.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/portability.h"
#include "platform/huge_pages.h"

namespace torchq::cpu {
namespace {

constexpr size_t kRegionBytes = 64 << 20;
constexpr size_t kLeastPages = 16;

class ResidentArena {
 public:
  ResidentBlock allocate(size_t bytes) {
    if (bytes < kLeastPages * page_) return {};
    const size_t size = round_up(bytes, page_);
    const std::lock_guard lock(mutex_);
    if (size > left_ && !start_region(std::max(size, kRegionBytes))) return {};
    left_ -= size;
    return {std::exchange(next_, next_ + size), size};
  }

  // A child has only the thread that forked it, so a lock that another thread held would never be
  // released there. Holding it across the fork also gives the child a region in a consistent state.
  void before_fork() { mutex_.lock(); }
  void after_fork() { mutex_.unlock(); }

 private:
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
ResidentArena* const arena = new ResidentArena;

[[maybe_unused]] const int kArenaSurvivesForks = pthread_atfork(
    [] { arena->before_fork(); }, [] { arena->after_fork(); }, [] { arena->after_fork(); });

}  // namespace

ResidentBlock allocate_resident(size_t bytes) { return arena->allocate(bytes); }

void free_resident(const ResidentBlock& block) { munmap(block.data, block.bytes); }

}  // namespace torchq::cpu
