// The kernels for 8-bit integers. The fixed forms are those of `int8`, and of every preset's head.
#include "kernels/cuda/tensor_cores/kernel.cuh"

namespace torchq::cuda {

template <class T>
using Int8 = Integers<T, 8>;

void multiply_by_int8(Queue& queue, const LinearArgs& args) {
  launch_first_that_suits<Int8, WholeRows, Scales<Float16>, AnyScaling>(queue, args);
}

}  // namespace torchq::cuda
