#include "engine/schedule.h"

#include <sched.h>

#include <atomic>
#include <span>

#include "kernels/cpu/layers.h"
#include "platform/threads.h"

namespace torchq::cpu {
namespace {

// Threads that are already running can share this little.
constexpr int64_t kLeastShare = kElementsPerThread / 4;

void pause_briefly() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// Each thread has a share of each stage. The shares are in the same order every time, so a thread
// mostly reads what it wrote itself. A thread that has finished takes from the others' shares.
//
// Threads wait for tasks to be done, never for one another. So it doesn't matter how many of them
// really start, as when torch is already inside a parallel region.
class Schedule::Team {
 public:
  Team(std::span<const Stage> stages, int threads) : stages_(stages), cursors_(threads) {}

  void work(int thread, uint8_t* scratch) {
    int64_t due = 0;
    for (size_t index = 0; index < stages_.size(); ++index) {
      const Stage& stage = stages_[index];
      Worker worker{scratch};
      int64_t done = 0, begin, end;
      for (int i = 0; i < stage.threads; ++i) {
        for (const int owner = (thread + i) % stage.threads; take(index, owner, begin, end);) {
          stage.run(begin, end, worker);
          done += end - begin;
        }
      }
      if (index + 1 == stages_.size()) return;
      if (done != 0) done_.fetch_add(done, std::memory_order_release);
      due += stage.tasks;
      for (int spins = 0; done_.load(std::memory_order_acquire) < due; ++spins) {
        spins < 2000 ? pause_briefly() : void(sched_yield());
      }
    }
  }

 private:
  // A stage's index, above the count of the tasks that have been taken from one share of it.
  struct alignas(64) Cursor {
    std::atomic<uint64_t> value{0};
  };
  static constexpr int kTaskBits = 40;

  // Takes ever shorter ranges, so that a slow core doesn't keep the others waiting.
  bool take(uint64_t index, int owner, int64_t& begin, int64_t& end) {
    const Stage& stage = stages_[index];
    const int64_t first = stage.tasks * owner / stage.threads;
    const int64_t count = stage.tasks * (owner + 1) / stage.threads - first;
    std::atomic<uint64_t>& cursor = cursors_[owner].value;
    const uint64_t start = index << kTaskBits;
    uint64_t seen = cursor.load(std::memory_order_relaxed);
    do {
      const uint64_t taken = std::max(seen, start) - start;
      if (taken >= static_cast<uint64_t>(count)) return false;
      const int64_t left = count - taken;
      begin = first + taken;
      end =
          begin + (stage.threads == 1 ? left : std::min(left, std::max(left / 3, count / 32 + 1)));
    } while (!cursor.compare_exchange_weak(seen, start + (end - first), std::memory_order_relaxed));
    return true;
  }

  const std::span<const Stage> stages_;
  std::vector<Cursor> cursors_;
  alignas(64) std::atomic<int64_t> done_{0};
};

Schedule::Schedule() : threads_(host.thread_count()) {
  stages_.reserve(4);
  buffers_.reserve(4);
}

void Schedule::add(int64_t tasks, int64_t work, int64_t scratch_bytes, Tasks run) {
  if (tasks == 0) return;
  scratch_bytes_ = std::max(scratch_bytes_, round_up(scratch_bytes + kSlack, 64));
  const int threads = std::clamp<int64_t>(std::min(work / kLeastShare, tasks), 1, threads_);
  stages_.push_back({tasks, threads, std::move(run)});
  work_ += work;
}

void* Schedule::take(int64_t bytes, bool reuses) {
  Buffer* best = nullptr;
  for (Buffer& buffer : buffers_) {
    const bool fits = reuses && buffer.is_free && buffer.bytes >= bytes;
    if (fits && (!best || buffer.bytes < best->bytes)) best = &buffer;
  }
  if (!best)
    best = &buffers_.emplace_back(Buffer{host.allocate_workspace(bytes + kSlack), bytes, false});
  best->is_free = false;
  return best->memory.data;
}

void Schedule::release(const void* data) {
  for (Buffer& buffer : buffers_) buffer.is_free |= buffer.memory.data == data;
}

void Schedule::release_all() {
  for (Buffer& buffer : buffers_) buffer.is_free = true;
}

void Schedule::run() {
  int threads = 1;
  for (const Stage& stage : stages_) threads = std::max(threads, stage.threads);
  threads = std::clamp<int64_t>(work_ / kElementsPerThread, 1, threads);
  if (const int64_t bytes = threads * scratch_bytes_; bytes > scratch_.bytes)
    scratch_ = {host.allocate_workspace(bytes), bytes, false};
  run_stages(threads, static_cast<uint8_t*>(scratch_.memory.data));
  stages_.clear();
  work_ = 0;
}

void Schedule::run_stages(int threads, uint8_t* scratch) {
  // No thread is woken to watch another work.
  std::span<Stage> stages(stages_);
  for (; !stages.empty() && (threads == 1 || stages[0].threads == 1); stages = stages.subspan(1)) {
    Worker worker{scratch};
    stages[0].run(0, stages[0].tasks, worker);
  }
  if (stages.empty()) return;
  for (Stage& stage : stages) stage.threads = std::min(stage.threads, threads);
  Team team(stages, threads);
  parallel_for(threads, threads * kElementsPerThread, [&](int64_t thread, int64_t) {
    team.work(thread, scratch + thread * scratch_bytes_);
  });
}

}  // namespace torchq::cpu
