// Launching a kernel, and choosing its template arguments.
#pragma once

#include "kernels/cuda/indexing.h"
#include "kernels/cuda/kernels.h"

#define TORCHQ_DEVICE __device__ __forceinline__

// For every struct that a kernel takes: it is read where it lies, in constant memory. Otherwise
// nvcc works on a copy, and version 13.0 can loop for ever in trying to remove it.
#define TORCHQ_IN_PLACE const __grid_constant__

// tests/cuda_on_cpu has its own.
#ifndef TORCHQ_RUN_GRID
#define TORCHQ_RUN_GRID(kernel, thread_blocks, threads, shared_bytes, stream, ...) \
  kernel<<<static_cast<unsigned>(thread_blocks), threads, shared_bytes, stream>>>(__VA_ARGS__)
#endif

namespace torchq::cuda {

template <class... Parameters, class... Arguments>
void launch_with_memory(Queue& queue, void (*kernel)(Parameters...), int64_t thread_blocks,
                        int threads, int shared_bytes, const Arguments&... arguments) {
  if (shared_bytes) queue.allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
  TORCHQ_RUN_GRID(kernel, thread_blocks, threads, shared_bytes, queue.stream(), arguments...);
  queue.check_launch();
}

template <class... Parameters, class... Arguments>
void launch(Queue& queue, void (*kernel)(Parameters...), int64_t thread_blocks, int threads,
            const Arguments&... arguments) {
  launch_with_memory(queue, kernel, thread_blocks, threads, 0, arguments...);
}

TORCHQ_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Calls visit(T{}) with the element type of float32, bfloat16 or float16.
template <class Visit>
void with_float_type(Dtype dtype, Visit visit) {
  if (dtype == Dtype::F32) return visit(float{});
  if (dtype == Dtype::BF16) return visit(BFloat16{});
  visit(Float16{});
}

}  // namespace torchq::cuda
