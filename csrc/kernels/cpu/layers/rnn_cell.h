// One step of a recurrent cell, for one row. The gates lie side by side, in torch's order:
//
//   LSTM  | input | forget | candidate | output |
//   GRU   | reset | update | candidate |
#pragma once

#include "kernels/cpu/layers/activations.h"

namespace torchq::cpu::TORCHQ_ISA {
namespace {

void update_cell(const CellJob& given) {
  const CellJob job = given;
  for_each_vector(0, job.size, [&](int i, auto lanes) TORCHQ_INLINE_LAMBDA {
    const auto from = [&](const float* gates, int gate)
                          TORCHQ_INLINE_LAMBDA { return load(gates + gate * job.size + i, lanes); };
    const auto total = [&](int gate) TORCHQ_INLINE_LAMBDA {
      return from(job.from_input, gate) + from(job.from_hidden, gate);
    };
    F hidden = total(0);
    if (job.kind == CellKind::Lstm) {
      const F cell = multiply_add(sigmoid(total(1)), load(job.cell + i, lanes),
                                  sigmoid(hidden) * hyperbolic_tangent(total(2)));
      store(job.cell + i, cell, lanes);
      hidden = sigmoid(total(3)) * hyperbolic_tangent(cell);
    } else if (job.kind == CellKind::Gru) {
      const F candidate = hyperbolic_tangent(
          multiply_add(sigmoid(hidden), from(job.from_hidden, 2), from(job.from_input, 2)));
      hidden = multiply_add(sigmoid(total(1)), load(job.hidden + i, lanes) - candidate, candidate);
    } else {
      hidden = job.kind == CellKind::Tanh ? hyperbolic_tangent(hidden) : hidden < 0 ? F{} : hidden;
    }
    store(job.hidden + i, hidden, lanes);
  });
}

}  // namespace
}  // namespace torchq::cpu::TORCHQ_ISA
