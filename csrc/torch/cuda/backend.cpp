// CUDA's side of the leaves: the device, its current stream and its allocator.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "kernels/cuda/kernels.h"
#include "torch/ops/leaves/all.h"

namespace torchq::cuda {
namespace {

int attribute_of(at::Device device, cudaDeviceAttr attribute) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, device.index()));
  return value;
}

class CurrentStream final : public Queue {
 public:
  explicit CurrentStream(at::Device device)
      : guard_(device), stream_(c10::cuda::getCurrentCUDAStream(device.index())) {}

  cudaStream_t stream() const override { return stream_; }

  // The allocator reuses freed memory only for later work on the same stream.
  void* scratch(int64_t bytes) override {
    return scratch_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }

  void check_launch() const override { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

  Device device() const override {
    return {attribute_of(guard_.current_device(), cudaDevAttrMultiProcessorCount),
            attribute_of(guard_.current_device(), cudaDevAttrMaxSharedMemoryPerBlockOptin)};
  }

  int compiled_capability(const void* kernel) const override {
    cudaFuncAttributes attributes;
    C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, kernel));
    return attributes.ptxVersion;
  }

  void allow_all_shared_memory(const void* kernel) const override {
    C10_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        device().shared_bytes));
  }

 private:
  c10::cuda::CUDAGuard guard_;
  cudaStream_t stream_;
  std::vector<at::DataPtr> scratch_;
};

struct Backend {
  static Tensor empty(at::IntArrayRef size, at::IntArrayRef stride, ScalarType dtype,
                      at::Device device) {
    return at::detail::empty_strided_cuda(size, stride, dtype, device);
  }

  static constexpr auto is_on_host = leaves::is_cpu_tensor;

  // Reading a device tensor back would stall the stream.
  static void check_values(const Tensor& parameter, const Requirement& requirement) {
    if (parameter.is_cpu()) requirement.check(only_value(parameter));
  }

  static Tensor total(const Tensor& sums) { return sums.sum(); }

  static void map(at::Device device, const Layout& layout, const MapArgs& args) {
    CurrentStream queue(device);
    cuda::map(queue, layout, args);
  }

  static void choose(at::Device device, const Layout& layout, const MapArgs& args, bool symmetric) {
    CurrentStream queue(device);
    cuda::choose(queue, layout, args, symmetric);
  }

  static void backward(at::Device device, const Layout& layout, const BackwardArgs& args) {
    CurrentStream queue(device);
    cuda::backward(queue, layout, args);
  }

  static void pack(at::Device device, const PackArgs& args) {
    CurrentStream queue(device);
    cuda::pack(queue, args);
  }

  static void map_range(at::Device device, const RangeArgs& args) {
    CurrentStream queue(device);
    cuda::map_range(queue, args);
  }

  static bool has_linear(at::Device device, const LinearArgs& args) {
    CurrentStream queue(device);
    return cuda::has_linear(queue, args);
  }

  static void linear(at::Device device, const LinearArgs& args) {
    CurrentStream queue(device);
    cuda::linear(queue, args);
  }

  static void search_clips(at::Device device, const ClipSearchArgs& args) {
    CurrentStream queue(device);
    cuda::search_clips(queue, args);
  }

  static void round_columns(at::Device device, const ColumnArgs& args) {
    CurrentStream queue(device);
    cuda::round_columns(queue, args);
  }

  static void search_trellis(at::Device device, const TrellisArgs& args) {
    CurrentStream queue(device);
    cuda::search_trellis(queue, args);
  }

  // Most layers are one tile, and a large vocabulary's head doesn't take gigabytes.
  static constexpr int64_t kDecodedTileElements = 1 << 27;

  static ScalarType product_dtype(ScalarType x, int64_t) { return x; }

  // Devices have float8 tensor cores from compute capability 8.9.
  static bool has_float8_product(at::Device device) {
    const int major = attribute_of(device, cudaDevAttrComputeCapabilityMajor);
    return 10 * major + attribute_of(device, cudaDevAttrComputeCapabilityMinor) >= 89;
  }
};

TORCH_LIBRARY_IMPL(torchq, CUDA, m) { register_leaves<Backend>(m); }

}  // namespace
}  // namespace torchq::cuda
