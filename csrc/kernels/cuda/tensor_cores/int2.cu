// The kernels for 2-bit integers. The fixed form is that of the preset `int2`.
#include "kernels/cuda/tensor_cores/kernel.cuh"

namespace torchq::cuda {

template <class T>
using Int2 = Integers<T, 2>;

void multiply_by_int2(Queue& queue, const LinearArgs& args) {
  launch_first_that_suits<Int2, Scales<Float16, Shift::Offset>, AnyScaling>(queue, args);
}

}  // namespace torchq::cuda
