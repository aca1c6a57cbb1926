// Gives the engine torch's threads and allocator, and lets a forked child have threads too.
#include "platform/host.h"

#include <ATen/Parallel.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <torch/csrc/stable/c/shim.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "torch/cpu/allocators.h"

// From the OpenMP runtime that torch loads. It is null if torch was built without one.
extern "C" __attribute__((weak, visibility("default"))) int omp_pause_resource_all(int kind);

namespace torchq::cpu {
namespace {

// Whether this process came from a fork with no exec, by the flags in proc_pid_stat(5).
bool is_forked() {
  constexpr unsigned kForkNoExec = 0x40;
  std::string line, skipped;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return flags & kForkNoExec;
}

// A process that was forked before it loaded this library may have inherited a pool with no threads
// left in it, on its first thread. Ending that pool would wait for ever, so it is left alone until
// it has been seen to work.
const bool kLoadedAfterFork = is_forked();
thread_local bool pool_is_alive = false;

// GNU OpenMP keeps a pool for each thread that starts a parallel region. A child inherits the pool
// without its threads, and would hang in its first region. So the thread that forks ends its own
// pool first, and each process starts another when it needs one. Other threads' pools carry on.
void end_pool_before_fork() {
  constexpr int kPauseSoft = 1;
  pool_is_alive |= !kLoadedAfterFork || syscall(SYS_gettid) != getpid();
  if (pool_is_alive && omp_pause_resource_all) omp_pause_resource_all(kPauseSoft);
}

[[maybe_unused]] const int kChildrenHaveThreads =
    pthread_atfork(end_pool_before_fork, nullptr, nullptr);

}  // namespace

int thread_count() { return at::get_num_threads(); }

// The loop inside libtorch uses torch's own pool, so this library is compiled without OpenMP.
void parallel_region(int64_t count, int64_t grain, RangeFunction function, void* context) {
  TORCH_CHECK(torch_parallel_for(0, count, grain, function, context) == AOTI_TORCH_SUCCESS,
              "torchq: torch's thread pool failed to run a kernel");
  if (kLoadedAfterFork) pool_is_alive |= count > grain && thread_count() > 1;
}

Allocation allocate_workspace(size_t bytes) {
  c10::DataPtr memory = output_allocator().allocate(bytes);
  return {memory.get(), memory.move_context()};
}

}  // namespace torchq::cpu
