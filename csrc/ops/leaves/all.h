// The leaves' kernels, up to the point where a device takes over: checks, dense operands, outputs.
//
// A Backend has these static functions, and those that run kernels are never given an empty tensor:
//
//   Tensor empty(size, stride, dtype, device)
//   bool is_on_host(const Tensor&)    whether a one-element parameter is passed by value
//   void check_values(const Tensor&, const Requirement&)
//   Tensor total(const Tensor&)       the 0-d sum, the same from run to run
//   void map(Device, const Layout&, const MapArgs&)
//   void choose(Device, const Layout&, const MapArgs&, bool symmetric)
//                                     writes the parameters, and quantizes if there is an output
//   void backward(Device, const Layout&, const BackwardArgs&)
//   void pack(Device, const PackArgs&)
//   void map_range(Device, const RangeArgs&)
//   bool has_linear(Device, const LinearArgs&)    looks at everything but the input's addresses
//   void linear(Device, const LinearArgs&)
//
// For the products that go to ATen, it has:
//
//   kDecodedTileElements              how many weights to dequantize at a time
//   ScalarType product_dtype(ScalarType x, int64_t rows)
//   bool has_float8_product(Device)
#pragma once

#include <torch/library.h>

#include "ops/leaves/backward.h"
#include "ops/leaves/choose.h"
#include "ops/leaves/linear.h"
#include "ops/leaves/map.h"
#include "ops/leaves/packing.h"
#include "ops/leaves/range.h"

namespace torchq {

template <class Backend>
void register_leaves(torch::Library& m) {
  using namespace leaves;
  m.impl("_quantize", TORCHQ_FLAT(map<Backend, Op::Quantize>));
  m.impl("_dequantize", TORCHQ_FLAT(map<Backend, Op::Dequantize>));
  m.impl("_fake_quantize", TORCHQ_FLAT(map<Backend, Op::FakeQuantize>));
  m.impl("choose_qparams", TORCHQ_FLAT(choose_qparams<Backend>));
  m.impl("_map_into", TORCHQ_FLAT(map_into<Backend>));
  m.impl("_fused_backward", TORCHQ_FLAT(fused_backward<Backend>));
  m.impl("_quantize_dynamic", TORCHQ_FLAT(quantize_dynamic<Backend>));
  m.impl("_quantize_blocks", TORCHQ_FLAT(quantize_blocks<Backend>));
  m.impl("_quantize_packed", TORCHQ_FLAT(quantize_packed<Backend>));
  m.impl("_dequantize_packed", TORCHQ_FLAT(dequantize_packed<Backend>));
  m.impl("_requantize", TORCHQ_FLAT(requantize<Backend>));
  m.impl("_quantize_range", TORCHQ_FLAT(quantize_range<Backend>));
  m.impl("_dequantize_range", TORCHQ_FLAT(dequantize_range<Backend>));
  m.impl("_pack", TORCH_FN(pack<Backend>));
  m.impl("_unpack", TORCH_FN(unpack<Backend>));
  m.impl("_linear", TORCHQ_FLAT(linear<Backend>));
  m.impl("_matmul", TORCHQ_FLAT(matmul<Backend>));
}

}  // namespace torchq
