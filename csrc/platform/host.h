// What the engine takes from the framework that hosts it: threads, and memory. Sharing those keeps
// two pools from competing for the cores, and shows workspaces to the framework's profiler.
#pragma once

#include <cstdint>
#include <memory>

#include "core/portability.h"

namespace torchq::cpu {

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);

// `data` is aligned to 64 bytes, and lasts as long as `owner`.
struct Allocation {
  void* data = nullptr;
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
};

struct Host {
  int (*thread_count)();
  // Shares `count` items among the threads, at least `grain` to each, and waits for them.
  void (*parallel_region)(int64_t count, int64_t grain, RangeFunction function, void* context);
  Allocation (*allocate_workspace)(size_t bytes);
};

// The adapter fills this in as it loads, in torch/cpu/host.cpp.
TORCHQ_EXPORT extern Host host;

}  // namespace torchq::cpu
