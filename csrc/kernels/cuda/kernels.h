// The CUDA kernels' entry points. They take raw pointers, and their files include nothing of torch.
#pragma once

#include <cuda_runtime_api.h>

#include "core/layout.h"
#include "core/linear.h"
#include "core/range.h"
#include "core/searches.h"

namespace torchq::cuda {

struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that a thread block can have
};

// The stream that one call's kernels run on.
class Queue {
 public:
  virtual cudaStream_t stream() const = 0;
  // Memory for the kernels that are launched while the queue lives.
  virtual void* scratch(int64_t bytes) = 0;
  virtual void check_launch() const = 0;
  virtual Device device() const = 0;
  // The compute capability that the device's copy of a kernel was compiled for, such as 90 for 9.0.
  virtual int compiled_capability(const void* kernel) const = 0;
  // Lets a kernel have as much shared memory as the device offers.
  virtual void allow_all_shared_memory(const void* kernel) const = 0;

 protected:
  ~Queue() = default;
};

// `map` and the two that choose take any packing. The others need `packs_directly`.
TORCHQ_EXPORT void map(Queue& queue, const Layout& layout, const MapArgs& args);
void quantize(Queue& queue, const Layout& layout, const MapArgs& args);
void dequantize(Queue& queue, const Layout& layout, const MapArgs& args);
void quantize_levels(Queue& queue, const Layout& layout, const MapArgs& args);
void dequantize_levels(Queue& queue, const Layout& layout, const MapArgs& args);
void quantize_randomly(Queue& queue, const Layout& layout, const MapArgs& args);
void requantize(Queue& queue, const Layout& layout, const MapArgs& args);
TORCHQ_EXPORT void choose(Queue& queue, const Layout& layout, const MapArgs& args, bool symmetric);
void choose_for_levels(Queue& queue, const Layout& layout, const MapArgs& args);
TORCHQ_EXPORT void backward(Queue& queue, const Layout& layout, const BackwardArgs& args);
TORCHQ_EXPORT void pack(Queue& queue, const PackArgs& args);
TORCHQ_EXPORT void map_range(Queue& queue, const RangeArgs& args);
TORCHQ_EXPORT void search_clips(Queue& queue, const ClipSearchArgs& args);
TORCHQ_EXPORT void round_columns(Queue& queue, const ColumnArgs& args);
TORCHQ_EXPORT void search_trellis(Queue& queue, const TrellisArgs& args);

TORCHQ_EXPORT bool has_linear(Queue& queue, const LinearArgs& args);
TORCHQ_EXPORT void linear(Queue& queue, const LinearArgs& args);
// Its input must also be aligned to 16 bytes.
bool suits_tensor_cores(const Queue& queue, const LinearArgs& args);
void linear_on_tensor_cores(Queue& queue, const LinearArgs& args);

// Whether the packed rows form one stream without padding, which the float32 kernels can address.
inline bool packs_directly(const MapArgs& args) {
  const auto [codes, columns] = args.packing;
  return !args.parameters.float64 && !args.seed &&
         (codes == columns || columns * args.parameters.qtype.bits % 8 == 0);
}

}  // namespace torchq::cuda
