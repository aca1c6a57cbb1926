// Serves CPU tensors with the CUDA kernels, so that the ordinary tests run them.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <bit>

#include "kernels/cuda/kernels.h"
#include "torch/ops/leaves/all.h"

namespace torchq::cuda {
namespace {

// Fresh memory is filled with ones, to show up a kernel that leaves some unwritten.
Tensor poisoned(Tensor fresh) {
  if (fresh.numel()) memset(fresh.mutable_data_ptr(), 0xff, fresh.nbytes());
  return fresh;
}

class HostQueue final : public Queue {
 public:
  cudaStream_t stream() const override { return nullptr; }
  void check_launch() const override {}
  int compiled_capability(const void*) const override { return 90; }
  void allow_all_shared_memory(const void*) const override {}

  // The tests choose the card by the number of threads: one like an H100, or a small one with the
  // least shared memory of any that has these tensor cores.
  Device device() const override {
    return at::get_num_threads() == 1 ? Device{2, 99 << 10} : Device{132, 227 << 10};
  }

  void* scratch(int64_t bytes) override {
    return scratch_.emplace_back(poisoned(at::detail::empty_cpu({bytes}, at::kByte))).data_ptr();
  }

 private:
  std::vector<Tensor> scratch_;
};

template <auto kernel>
constexpr auto on_host = nullptr;

template <class Result, class... Arguments, Result (*kernel)(Queue&, Arguments...)>
constexpr auto on_host<kernel> = [](at::Device, Arguments... arguments) {
  HostQueue queue;
  return kernel(queue, arguments...);
};

struct Backend {
  static Tensor empty(at::IntArrayRef size, at::IntArrayRef stride, ScalarType dtype, at::Device) {
    return poisoned(at::detail::empty_strided_cpu(size, stride, dtype));
  }

  // On a GPU, a 0-d parameter may be on either device, and any other is on the GPU. Here its value
  // decides, so that the tests take both paths and each test takes the same one every time.
  static bool is_on_host(const Tensor& parameter) {
    return parameter.dim() == 0 &&
           std::popcount(bit_cast<uint64_t>(only_value(parameter))) % 2 == 0;
  }

  static void check_values(const Tensor&, const Requirement&) {}
  static Tensor total(const Tensor& sums) { return sums.sum(); }

  static constexpr auto map = on_host<cuda::map>;
  static constexpr auto choose = on_host<cuda::choose>;
  static constexpr auto backward = on_host<cuda::backward>;
  static constexpr auto pack = on_host<cuda::pack>;
  static constexpr auto map_range = on_host<cuda::map_range>;
  static constexpr auto has_linear = on_host<cuda::has_linear>;
  static constexpr auto linear = on_host<cuda::linear>;
  static constexpr auto search_clips = on_host<cuda::search_clips>;
  static constexpr auto round_columns = on_host<cuda::round_columns>;
  static constexpr auto search_trellis = on_host<cuda::search_trellis>;

  static constexpr int64_t kDecodedTileElements = 1 << 19;
  static ScalarType product_dtype(ScalarType x, int64_t) { return x; }
  static bool has_float8_product(at::Device) { return true; }
};

TORCH_LIBRARY_IMPL(torchq, CPU, m) { register_leaves<Backend>(m); }

}  // namespace
}  // namespace torchq::cuda
