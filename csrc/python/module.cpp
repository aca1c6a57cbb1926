// What Python needs that the dispatcher can't carry.
#include <c10/core/StorageImpl.h>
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
  // Takes a storage's `_cdata`. torch binds this in its CUDA builds alone.
  m.def("refuse_data_access", [](uintptr_t storage, std::string message) {
    reinterpret_cast<c10::StorageImpl*>(storage)
        ->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
  });
  m.def("qtypes", [] {
    py::list table;
    for (const torchq::QType& qtype : torchq::kQTypes) {
      table.append(py::make_tuple(qtype.name, qtype.bits, qtype.qmin(), qtype.qmax()));
    }
    return table;
  });
}
