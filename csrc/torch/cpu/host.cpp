// Gives the engine torch's threads and allocator.
#include "platform/host.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include "platform/openmp.h"
#include "torch/cpu/allocators.h"

namespace torchq::cpu {
namespace {

// The loop inside libtorch uses torch's own pool, so this library is compiled without OpenMP.
void parallel_region(int64_t count, int64_t grain, RangeFunction function, void* context) {
  TORCH_CHECK(torch_parallel_for(0, count, grain, function, context) == AOTI_TORCH_SUCCESS,
              "torchq: torch's thread pool failed to run a kernel");
  if (count > grain && at::get_num_threads() > 1) note_pool_is_alive();
}

Allocation allocate_workspace(size_t bytes) {
  c10::DataPtr memory = output_allocator().allocate(bytes);
  return {memory.get(), memory.move_context()};
}

[[maybe_unused]] const Host& kTorchIsHost =
    host = {at::get_num_threads, parallel_region, allocate_workspace};

}  // namespace
}  // namespace torchq::cpu
