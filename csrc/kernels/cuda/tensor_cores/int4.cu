// The kernels for 4-bit integers. The fixed forms are those of `int4`, `w4a16`, and GPTQ or AWQ.
#include "kernels/cuda/tensor_cores/kernel.cuh"

namespace torchq::cuda {

template <class T>
using Int4 = Integers<T, 4>;

void multiply_by_int4(Queue& queue, const LinearArgs& args) {
  launch_first_that_suits<Int4, Scales<Float16, Shift::Offset>, Scales<BFloat16>, Scales<Float16>,
                          Scales<Float16, Shift::ZeroPoint>, AnyScaling>(queue, args);
}

}  // namespace torchq::cuda
