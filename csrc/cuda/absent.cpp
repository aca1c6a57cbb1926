// Takes backend.cpp's place in a build without CUDA.
#include <torch/library.h>

namespace torchq::cuda {
namespace {

void explain(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false,
              "torchq: got a CUDA tensor, but torchq was built without CUDA. With nvcc on the PATH "
              "or under CUDA_HOME, rebuild it from the folder, sdist or git URL that you installed "
              "it from:\n    TORCHQ_CUDA=1 python -m pip install --force-reinstall --no-deps "
              "--no-cache-dir SOURCE");
}

TORCH_LIBRARY_IMPL(torchq, CUDA, m) {
  for (const char* leaf :
       {"_quantize", "_dequantize", "_fake_quantize", "_map_into", "_fused_backward",
        "choose_qparams", "_quantize_dynamic", "_quantize_blocks", "_quantize_packed",
        "_dequantize_packed", "_pack", "_unpack", "_requantize", "_quantize_range",
        "_dequantize_range", "_linear", "_matmul"}) {
    m.impl(leaf, torch::CppFunction::makeFromBoxedFunction<&explain>());
  }
}

}  // namespace
}  // namespace torchq::cuda
