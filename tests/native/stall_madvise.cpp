// Preloaded into a test's process, this stalls a thread inside the resident allocator's lock. The
// allocator asks for huge pages while it holds that lock, whenever it starts a region.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

namespace {

std::atomic<int> report_to{-1};

}  // namespace

// The next request for huge pages writes a byte to this file, and then waits for a second.
extern "C" void stall_next_request(int file) { report_to = file; }

extern "C" int madvise(void* address, size_t bytes, int advice) noexcept {
  const int file = advice == MADV_HUGEPAGE ? report_to.exchange(-1) : -1;
  if (file >= 0 && write(file, "!", 1) == 1) sleep(1);
  return syscall(SYS_madvise, address, bytes, advice);
}
