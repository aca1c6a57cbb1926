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
//   void search_clips(Device, const ClipSearchArgs&)
//   void round_columns(Device, const ColumnArgs&)
//   void search_trellis(Device, const TrellisArgs&)
//
// For the products that go to ATen, it has:
//
//   kDecodedTileElements              how many weights to dequantize at a time
//   ScalarType product_dtype(ScalarType x, int64_t rows)
//   bool has_float8_product(Device)
#pragma once

#include <torch/library.h>

#include "torch/ops/leaves/backward.h"
#include "torch/ops/leaves/choose.h"
#include "torch/ops/leaves/linear.h"
#include "torch/ops/leaves/list.h"
#include "torch/ops/leaves/map.h"
#include "torch/ops/leaves/packing.h"
#include "torch/ops/leaves/range.h"
#include "torch/ops/leaves/searches.h"

namespace torchq {

template <class Backend>
void register_leaves(torch::Library& m) {
#define TORCHQ_REGISTER(name, function) m.impl(name, TORCHQ_FLAT(leaves::function<Backend>));
  TORCHQ_FOR_EACH_LEAF(TORCHQ_REGISTER)
#undef TORCHQ_REGISTER
#define TORCHQ_REGISTER(name, function) m.impl(name, leaves::function<Backend>);
  TORCHQ_FOR_EACH_SEARCH(TORCHQ_REGISTER)
#undef TORCHQ_REGISTER
}

}  // namespace torchq
