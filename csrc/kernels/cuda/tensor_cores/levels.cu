// The kernels for NF4 and E2M1. The fixed forms are those of `nvfp4`, `mxfp4`, `nf4` and
// bitsandbytes.
#include "kernels/cuda/tensor_cores/kernel.cuh"

namespace torchq::cuda {

void multiply_by_levels(Queue& queue, const LinearArgs& args) {
  launch_first_that_suits<FourBitLevels, Nvfp4Scales, Scales<uint8_t>, Scales<Float16>,
                          Scales<float>, AnyScaling>(queue, args);
}

}  // namespace torchq::cuda
