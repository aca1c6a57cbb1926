#include "platform/recycling.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "platform/huge_pages.h"

#ifdef __APPLE__
#include <malloc/malloc.h>
#define malloc_usable_size malloc_size
#else
#include <malloc.h>
#endif

namespace torchq::cpu {
namespace {

constexpr size_t kLeastHuge = 2 * kHugePage;
// What is kept is at most this much, and for this long.
constexpr size_t kMostKeptBytes = 256 << 20, kMostKeptBlocks = 64;
constexpr std::chrono::seconds kKeptFor(2);

class Recycler {
 public:
  Recycler() { kept_.reserve(kMostKeptBlocks + 1); }

  void* allocate(size_t bytes) {
    void* data = take(bytes);
    if (data) return data;
    // Only whole huge pages can be used, so an unaligned block starts and ends with small ones.
    const bool is_huge = bytes >= kLeastHuge;
    if (posix_memalign(&data, is_huge ? kHugePage : 64, bytes) != 0) {
      drop_older_than(Clock::time_point::max());
      return nullptr;
    }
    if (is_huge) prefer_huge_pages(data, bytes);
    return data;
  }

  void keep(void* data) {
    const size_t bytes = malloc_usable_size(data);
    if (bytes > kMostKeptBytes) return free(data);
    const std::lock_guard lock(mutex_);
    if (!has_sweeper_ && !(has_sweeper_ = start_sweeper())) return free(data);
    kept_.push_back({data, bytes, Clock::now()});
    kept_bytes_ += bytes;
    while (kept_bytes_ > kMostKeptBytes || kept_.size() > kMostKeptBlocks) drop_oldest();
  }

  using Clock = std::chrono::steady_clock;

  size_t drop_older_than(Clock::time_point time) {
    const std::lock_guard lock(mutex_);
    const size_t before = kept_bytes_;
    while (!kept_.empty() && kept_.front().freed < time) drop_oldest();
    return before - kept_bytes_;
  }

  // A child has only the thread that forked it, so it has no sweeper, and nobody to release a lock.
  void before_fork() { mutex_.lock(); }
  void after_fork(bool is_child) {
    while (is_child && !kept_.empty()) drop_oldest();
    has_sweeper_ &= !is_child;
    mutex_.unlock();
  }

 private:
  struct Kept {
    void* data;
    size_t bytes;
    Clock::time_point freed;
  };

  // The newest block that wastes at most a quarter, since it is the likeliest to be in cache.
  void* take(size_t bytes) {
    // Aligning a block to a huge page can leave that much unused after it.
    const size_t most = bytes + bytes / 4 + (bytes >= kLeastHuge ? kHugePage : 0);
    const std::lock_guard lock(mutex_);
    for (auto block = kept_.end(); block != kept_.begin();) {
      if ((--block)->bytes < bytes || block->bytes > most) continue;
      void* data = block->data;
      kept_bytes_ -= block->bytes;
      kept_.erase(block);
      return data;
    }
    return nullptr;
  }

  void drop_oldest() {
    free(kept_.front().data);
    kept_bytes_ -= kept_.front().bytes;
    kept_.erase(kept_.begin());
  }

  // The thread ends once nothing is kept. It blocks signals, which are the program's own business.
  bool start_sweeper() {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool started = pthread_create(&thread, nullptr, sweep, this) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started) pthread_detach(thread);
    return started;
  }

  static void* sweep(void* context) {
    Recycler& self = *static_cast<Recycler*>(context);
    for (bool goes_on = true; goes_on;) {
      usleep(500'000);
      self.drop_older_than(Clock::now() - kKeptFor);
      const std::lock_guard lock(self.mutex_);
      goes_on = self.has_sweeper_ = !self.kept_.empty();
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::vector<Kept> kept_;  // from the oldest to the newest
  size_t kept_bytes_ = 0;
  bool has_sweeper_ = false;
};

// Made as the library loads, so that no call takes a lock to make it. Never destroyed, because
// tensors can outlive this library's statics.
Recycler* const recycler = new Recycler;

[[maybe_unused]] const int kRecyclerSurvivesForks =
    pthread_atfork([] { recycler->before_fork(); }, [] { recycler->after_fork(false); },
                   [] { recycler->after_fork(true); });

}  // namespace

void* allocate_recycled(size_t bytes) { return recycler->allocate(bytes); }

void recycle(void* data) { recycler->keep(data); }

size_t release_recycled_memory() {
  return recycler->drop_older_than(Recycler::Clock::time_point::max());
}

}  // namespace torchq::cpu
