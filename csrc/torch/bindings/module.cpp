// The module torchq._C, which has the few functions that Python can't reach through torch.ops.
#include <c10/core/StorageImpl.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/rotated.h"
#include "kernels/registry.h"
#include "platform/recycling.h"
#include "torch/bindings/generation.h"
#include "torch/bindings/linear.h"
#include "torch/bindings/program.h"
#include "torch/bindings/watches.h"
#include "torch/ops/fork_safety.h"
#include "torch/ops/types.h"

namespace py = pybind11;

// Lists the level that each code stands for. The list is empty for an integer type.
static std::vector<float> levels_of(const torchq::QType& qtype) {
  std::vector<float> levels;
  for (int code = 0; !qtype.is_integer() && code <= qtype.qmax(); ++code) {
    levels.push_back(qtype.bits == 8 ? qtype.minifloat.value<float>(code)
                                     : torchq::kLevelTables.at[qtype.table].level[code]);
  }
  return levels;
}

PYBIND11_MODULE(_C, m) {
  m.def("supported_isas", torchq::cpu::supported_isas);
  m.def("current_isa", torchq::cpu::current_isa);
  m.def("use_isa", torchq::cpu::use_isa);
  m.def("linear", torchq::python::linear);
  m.def("embedding_bag", torchq::python::embedding_bag);
  torchq::python::bind_programs(m);
  torchq::python::bind_generation(m);
  torchq::python::bind_watches(m);
  m.def("release_recycled_memory", torchq::cpu::release_recycled_memory);
  m.def("has_cuda", [] { return TORCHQ_HAS_CUDA; });
  // Takes a storage's address. torch binds this in its CUDA builds alone.
  m.def("refuse_data_access", [](uintptr_t storage, std::string message) {
    reinterpret_cast<c10::StorageImpl*>(storage)
        ->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
  });
  m.def("rotated_qtypes", [] {
    py::list table;
    for (const torchq::QType& qtype : torchq::kRotatedTypes)
      table.append(
          py::make_tuple(qtype.name, qtype.bits, torchq::trellis_of(qtype.bits).deviation));
    return table;
  });
  m.def("k_quants", [] {
    py::list table;
    for (const torchq::QType& qtype : torchq::kKQuants) {
      table.append(py::make_tuple(qtype.name, qtype.bits, qtype.qmin(), qtype.qmax(),
                                  levels_of(qtype), qtype.block,
                                  torchq::factors_in_super_block(qtype)));
    }
    return table;
  });
  m.def("qtypes", [] {
    py::list table;
    for (const torchq::QType& qtype : torchq::kQTypes) {
      const std::string dtype(c10::getDtypeNames(torchq::storage_of(qtype)).first);
      table.append(py::make_tuple(qtype.name, qtype.bits, qtype.qmin(), qtype.qmax(), dtype,
                                  levels_of(qtype), qtype.block,
                                  qtype.scaling == torchq::Scaling::Float8));
    }
    return table;
  });
}
