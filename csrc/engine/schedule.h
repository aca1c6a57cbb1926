// Runs the stages of one or many layers in a single parallel region, on memory that they share.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "kernels/registry.h"
#include "platform/host.h"

namespace torchq::cpu {

// What one thread keeps between the tasks of a stage.
struct Worker {
  uint8_t* scratch;
  int64_t prepared = -1;  // the stage's own label for what the scratch holds
};

// Stages are added first, and run later. Each starts once the one before it has ended.
class TORCHQ_EXPORT Schedule {
 public:
  using Tasks = std::function<void(int64_t begin, int64_t end, Worker&)>;

  Schedule();

  int threads() const { return threads_; }
  int64_t work() const { return work_; }  // of the stages that have yet to run

  // `work` is in units of quantizing one element, and decides how many threads are worth waking.
  void add(int64_t tasks, int64_t work, int64_t scratch_bytes, Tasks run);

  // Memory is aligned to 64 bytes, has slack after it, and lasts as long as the schedule. What
  // `borrow` gives may still be in use by earlier stages, so only later ones can touch it.
  template <class T>
  T* borrow(int64_t count) {
    return static_cast<T*>(take(count * sizeof(T), true));
  }
  // This can be written at once.
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(take(count * sizeof(T), false));
  }
  // Lets the stages that are added from now on reuse the memory. Any other pointer is ignored.
  void release(const void* data);
  void release_all();

  // Runs the stages, and forgets them. More can be added afterwards, on the same memory.
  void run();

 private:
  struct Stage {
    int64_t tasks;
    int threads;
    Tasks run;
  };

  struct Buffer {
    Allocation memory;
    int64_t bytes;
    bool is_free;
  };

  class Team;

  void* take(int64_t bytes, bool reuses);
  void run_stages(int threads, uint8_t* scratch);

  const int threads_;
  int64_t scratch_bytes_ = 0, work_ = 0;
  std::vector<Stage> stages_;
  std::vector<Buffer> buffers_;
  Buffer scratch_{};
};

}  // namespace torchq::cpu
