#include "torch/cpu/stored_matrix.h"

#include "torch/ops/leaves/operands.h"
#include "torch/ops/linear.h"

namespace torchq::cpu {

std::optional<StoredMatrix> stored_matrix(const Call& call, int64_t columns) {
  const Checked checked = check_matrix(call, columns);
  if (call.input.element_size() != 1 || call.input.numel() == 0) return {};
  if (is_given(call.zero_point)) {
    if (const auto wanted =
            Requirement::of_zero_point(checked.qtype, call.zero_point->scalar_type())) {
      wanted->check(only_value(call.zero_point->min()));
      wanted->check(only_value(call.zero_point->max()));
    }
  }
  const auto owner = std::make_shared<std::pair<Tensor, leaves::Bound>>(
      call.input.contiguous(), leaves::Bound(call, checked.qtype, leaves::is_cpu_tensor));
  return StoredMatrix{leaves::matrix_of(owner->first, columns, checked.blocks, owner->second),
                      owner};
}

}  // namespace torchq::cpu
