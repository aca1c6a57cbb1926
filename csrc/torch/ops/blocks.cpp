#include "torch/ops/blocks.h"

namespace torchq {

Blocks::Blocks(const Scheme& scheme, int64_t rank)
    : extents_(rank, scheme.block_size ? 1 : kWhole), blocked_(scheme.block_size.has_value()) {
  if (scheme.axis) {
    TORCH_CHECK(!blocked_, "torchq: give axis or block_size, not both; got axis=", *scheme.axis,
                " and block_size=", *scheme.block_size);
    TORCH_CHECK(-rank <= *scheme.axis && *scheme.axis < rank, "torchq: axis ", *scheme.axis,
                " is out of range for a tensor of ", rank, " dimensions");
    axis_ = *scheme.axis + (*scheme.axis < 0 ? rank : 0);
    extents_[*axis_] = 1;
  } else if (blocked_) {
    const at::IntArrayRef given = *scheme.block_size;
    const int64_t missing = rank - static_cast<int64_t>(given.size());
    TORCH_CHECK(missing >= 0, "torchq: block_size ", given, " has more entries than the tensor's ",
                rank, " dimensions");
    for (size_t i = 0; i < given.size(); ++i) {
      TORCH_CHECK(
          given[i] > 0 || given[i] == kWhole,
          "torchq: block_size entries must be positive, or -1 for a whole dimension, but got ",
          given);
      extents_[missing + i] = given[i];
    }
  }
}

c10::SymDimVector Blocks::grid(c10::SymIntArrayRef size) const {
  c10::SymDimVector counts;
  for (size_t d = 0; d < size.size(); ++d) {
    const int64_t extent = extents_[d];
    if (extent == kWhole) {
      counts.emplace_back(1);
    } else if (const auto known = size[d].maybe_as_int()) {
      counts.emplace_back(ceil_div(*known, extent));
    } else {
      counts.push_back(extent == 1 ? size[d] : (size[d] + (extent - 1)) / extent);
    }
  }
  return counts;
}

c10::SymDimVector Blocks::scale_shape(c10::SymIntArrayRef size) const {
  if (blocked_) return grid(size);
  return axis_ ? c10::SymDimVector{size[*axis_]} : c10::SymDimVector{};
}

}  // namespace torchq
