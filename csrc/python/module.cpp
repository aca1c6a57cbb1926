// What Python needs that the dispatcher can't carry.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/qtype.h"
#include "cpu/isa.h"

namespace py = pybind11;

PYBIND11_MODULE(_C, m) {
  m.def("supported_isas", torchq::cpu::supported_isas);
  m.def("current_isa", torchq::cpu::current_isa);
  m.def("use_isa", torchq::cpu::use_isa);
  m.def("has_cuda", [] { return TORCHQ_HAS_CUDA; });
  m.def("qtypes", [] {
    py::list table;
    for (const torchq::QType& qtype : torchq::kQTypes) {
      table.append(py::make_tuple(qtype.name, qtype.bits, qtype.qmin(), qtype.qmax()));
    }
    return table;
  });
}
