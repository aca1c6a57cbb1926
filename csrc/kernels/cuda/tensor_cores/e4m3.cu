// The kernels for E4M3. The fixed forms are those of `fp8`, FP8 in tiles, and `mxfp8`.
#include "kernels/cuda/tensor_cores/kernel.cuh"

namespace torchq::cuda {

void multiply_by_e4m3(Queue& queue, const LinearArgs& args) {
  launch_first_that_suits<E4M3, WholeRows, Scales<float>, Scales<uint8_t>, AnyScaling>(queue, args);
}

}  // namespace torchq::cuda
