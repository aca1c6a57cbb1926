#include "torch/ops/geometry.h"

#include <algorithm>
#include <numeric>

#include "core/half.h"

namespace torchq {

Geometry::Geometry(const Tensor& dense, const Blocks& blocks) {
  if (dense.numel() == 0) return;
  const at::IntArrayRef size = dense.sizes(), stride = dense.strides();
  const auto dim = [&](int64_t d) {
    const int64_t extent = blocks.extents()[d];
    return Dim{size[d], extent == Blocks::kWhole ? size[d] : std::min(extent, size[d])};
  };
  if (dense.is_contiguous()) {
    for (size_t d = 0; d < size.size(); ++d) layout_.append(dim(d));
    return;
  }
  at::DimVector order(size.size()), divided;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return stride[a] > stride[b]; });
  for (const int64_t d : order) {
    layout_.append(dim(d));
    if (dim(d).blocks() > 1) divided.push_back(d);
  }
  if (std::is_sorted(divided.begin(), divided.end())) return;
  order_ = order;
  for (size_t d = 0; d < size.size(); ++d) grid_.push_back(dim(d).blocks());
}

Tensor Geometry::in_kernel_order(const Tensor& parameter) const {
  if (order_.empty()) return parameter.contiguous();
  return parameter.reshape(grid_).permute(order_).contiguous();
}

Tensor Geometry::in_caller_order(Tensor parameter) const {
  if (order_.empty()) return parameter;
  at::DimVector permuted_grid;
  std::vector<int64_t> inverse(order_.size());
  for (size_t i = 0; i < order_.size(); ++i) {
    permuted_grid.push_back(grid_[order_[i]]);
    inverse[order_[i]] = i;
  }
  return parameter.view(permuted_grid).permute(inverse).clone(at::MemoryFormat::Contiguous);
}

double only_value(const Tensor& tensor) {
  const Array array = array_of(tensor);
  const auto as = [&](auto value) {
    memcpy(&value, array.data, sizeof(value));
    return value;
  };
  switch (array.dtype) {
    case Dtype::F32:
      return as(float{});
    case Dtype::F64:
      return as(double{});
    case Dtype::F16:
      return from_float16<float>(uint32_t{as(uint16_t{})});
    case Dtype::BF16:
      return from_bfloat16<float>(uint32_t{as(uint16_t{})});
    case Dtype::I8:
      return as(int8_t{});
    case Dtype::U8:
      return as(uint8_t{});
    case Dtype::I16:
      return as(int16_t{});
    case Dtype::U16:
      return as(uint16_t{});
    case Dtype::I32:
      return as(int32_t{});
    default:
      return as(int64_t{});
  }
}

}  // namespace torchq
