#include "platform/openmp.h"

#ifdef __linux__

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

// From the runtime that the host loads. It is null if the host has none.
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

void end_pool_before_fork() {
  constexpr int kPauseSoft = 1;
  pool_is_alive |= !kLoadedAfterFork || syscall(SYS_gettid) != getpid();
  if (pool_is_alive && omp_pause_resource_all) omp_pause_resource_all(kPauseSoft);
}

[[maybe_unused]] const int kChildrenHaveThreads =
    pthread_atfork(end_pool_before_fork, nullptr, nullptr);

}  // namespace

void note_pool_is_alive() { pool_is_alive = true; }

}  // namespace torchq::cpu

#else

void torchq::cpu::note_pool_is_alive() {}

#endif
