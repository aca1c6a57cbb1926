// In a build without CUDA, makes every leaf explain how to rebuild when it gets a CUDA tensor.
#include <torch/library.h>

#include "torch/ops/leaves/list.h"

namespace torchq::cuda {
namespace {

void explain(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false,
              "torchq: got a CUDA tensor, but torchq was built without CUDA. Install its +cuda "
              "wheel. Or, with nvcc on the PATH or under CUDA_HOME, rebuild it from the folder, "
              "sdist or git URL that you installed it from:\n    TORCHQ_CUDA=1 python -m pip "
              "install --force-reinstall --no-deps --no-cache-dir SOURCE");
}

TORCH_LIBRARY_IMPL(torchq, CUDA, m) {
#define TORCHQ_REGISTER(name, function) \
  m.impl(name, torch::CppFunction::makeFromBoxedFunction<&explain>());
  TORCHQ_FOR_EACH_LEAF(TORCHQ_REGISTER)
  TORCHQ_FOR_EACH_SEARCH(TORCHQ_REGISTER)
#undef TORCHQ_REGISTER
}

}  // namespace
}  // namespace torchq::cuda
