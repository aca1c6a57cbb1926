// Shares a job's tasks among the host's threads.
#pragma once

#include <algorithm>

#include "platform/host.h"

namespace torchq::cpu {

// Fewer elements than this take less time than waking another thread.
constexpr int64_t kElementsPerThread = 16384;

// Runs body(begin, end) over `count` items, which hold `elements` elements in all.
template <class Body>
void parallel_for(int64_t count, int64_t elements, Body body) {
  if (count == 1 || elements < 2 * kElementsPerThread) return body(0, count);
  const int64_t grain = std::max<int64_t>(count / (elements / kElementsPerThread), 1);
  const auto trampoline = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  host.parallel_region(count, grain, trampoline, &body);
}

template <class Job>
void run(void (*kernel)(const Job&, int64_t, int64_t), const Job& job, int64_t count,
         int64_t elements) {
  parallel_for(count, elements, [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}

}  // namespace torchq::cpu
