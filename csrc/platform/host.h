// What the engine takes from the framework that hosts it: threads, and memory. Sharing those keeps
// two pools from competing for the cores, and shows workspaces to the framework's profiler.
// torch/cpu/host.cpp defines these functions.
#pragma once

#include <cstdint>
#include <memory>

namespace torchq::cpu {

int thread_count();

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);

// Shares `count` items among the threads, at least `grain` to each, and waits for them.
void parallel_region(int64_t count, int64_t grain, RangeFunction function, void* context);

// `data` is aligned to 64 bytes, and lasts as long as `owner`.
struct Allocation {
  void* data = nullptr;
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
};

Allocation allocate_workspace(size_t bytes);

}  // namespace torchq::cpu
