// Shares a job's tasks among torch's threads.
#pragma once

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>

namespace torchq::cpu {

// Fewer elements than this take less time than waking another thread.
constexpr int64_t kElementsPerThread = 16384;

// Runs body(begin, end) over `count` items, which hold `elements` elements in all. The loop inside
// libtorch uses torch's own pool, so this library needs no OpenMP.
template <class Body>
void parallel_for(int64_t count, int64_t elements, Body body) {
  if (count == 1 || elements < 2 * kElementsPerThread) return body(0, count);
  const int64_t grain = std::max<int64_t>(count / (elements / kElementsPerThread), 1);
  const auto trampoline = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, trampoline, &body) == AOTI_TORCH_SUCCESS,
              "torchq: torch's thread pool failed to run a kernel");
}

inline int thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return threads;
}

template <class Job>
void run(void (*kernel)(const Job&, int64_t, int64_t), const Job& job, int64_t count,
         int64_t elements) {
  parallel_for(count, elements, [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}

}  // namespace torchq::cpu
