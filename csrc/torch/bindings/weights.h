// A quantized matrix as the engine takes it, and the packing of its codes.
#pragma once

#include <ATen/ops/empty.h>

#include "engine/product.h"
#include "engine/projections.h"
#include "torch/bindings/linear.h"
#include "torch/cpu/allocators.h"
#include "torch/cpu/stored_matrix.h"

namespace torchq::python {

// Points into a layer's own tensors.
class Weights {
 public:
  Weights(const py::dict& parts, std::string_view qtype, std::optional<int64_t> axis,
          const std::optional<std::vector<int64_t>>& block_size, int64_t columns) {
    const auto part = [&](const char* name) { return parts[name].cast<OptionalTensor>(); };
    const Scheme scheme{qtype, axis, block_size ? BlockSize(*block_size) : std::nullopt};
    stored = cpu::stored_matrix({*part("codes"), *part("scale"), scheme, part("zero_point"),
                                 part("offset"), part("tensor_scale")},
                                columns);
  }

  bool takes_codes() const { return stored && cpu::can_multiply_codes(stored->weights); }
  bool can_pack() const { return stored && cpu::can_pack(stored->weights); }

  // A block of 0 stands for floats.
  bool takes_blocks(int64_t block, int64_t min_rows) const {
    return stored && cpu::has_kernels({stored->weights, {}, block, min_rows});
  }

  std::optional<cpu::StoredMatrix> stored;
};

// A copy of some codes, in panels for the present instruction set. It lacks the rows' scales.
class PackedWeights {
 public:
  PackedWeights(const Weights& weights, bool for_blocks, int64_t groups, int64_t taps) {
    TORCH_CHECK(weights.can_pack() && groups > 0 && taps > 0 &&
                    weights.stored->weights.rows % groups == 0 &&
                    weights.stored->weights.columns % taps == 0,
                "torchq: these weights can't be packed");
    const WeightMatrix& stored = weights.stored->weights;
    matrix = {&cpu::product_kernels(),
              for_blocks ? cpu::PackedFor::Blocks : cpu::PackedFor::Codes,
              groups,
              stored.rows / groups,
              stored.columns / taps,
              taps};
    const int64_t sums_at = round_up(matrix.panel_bytes(), 64);
    bytes = sums_at + matrix.sum_count() * sizeof(int32_t);
    memory_ = cpu::resident_allocator().allocate(bytes);
    matrix.panels = static_cast<uint8_t*>(memory_.get());
    matrix.sums = reinterpret_cast<int32_t*>(matrix.panels + sums_at);
    cpu::Schedule schedule;
    cpu::add_packing(schedule, stored.codes, matrix);
    schedule.run();
  }

  Tensor unpack() const {
    const Tensor codes = at::empty({matrix.groups * matrix.outputs, matrix.columns()}, at::kChar);
    cpu::unpack(matrix, static_cast<uint8_t*>(codes.mutable_data_ptr()));
    return codes;
  }

  cpu::PackedMatrix matrix;
  int64_t bytes;

 private:
  c10::DataPtr memory_;
};

inline void bind_weights(py::module_& m) {
  py::class_<Weights>(m, "Weights")
      .def(py::init<const py::dict&, std::string_view, std::optional<int64_t>,
                    const std::optional<std::vector<int64_t>>&, int64_t>())
      .def("is_readable", [](const Weights& each) { return each.stored.has_value(); })
      .def("takes_codes", &Weights::takes_codes)
      .def("takes_blocks", &Weights::takes_blocks)
      .def("can_pack", &Weights::can_pack);
  py::class_<PackedWeights>(m, "PackedWeights")
      .def(py::init<const Weights&, bool, int64_t, int64_t>())
      .def("unpack", &PackedWeights::unpack)
      .def_readonly("nbytes", &PackedWeights::bytes);
}

}  // namespace torchq::python
