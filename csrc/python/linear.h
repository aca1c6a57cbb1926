// A short way from Python to torchq::linear. torch.ops matches and boxes its 14 arguments, which
// takes as long as a small layer's product.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace torchq::python {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Takes the arguments of `linear` in torchq/_linear_op.py. Returns None where __torch_function__
// may apply, which needs torch.ops.
inline py::object linear(py::handle x, const py::dict& matrix, std::string_view qtype,
                         std::optional<int64_t> axis,
                         const std::optional<std::vector<int64_t>>& block_size, py::handle bias,
                         const std::optional<py::tuple>& input_scheme, py::handle input_scale) {
  HANDLE_TH_ERRORS
  static const auto op =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("torchq::linear", "")
          .typed<Tensor(const Tensor&, const Tensor&, const Tensor&, const OptionalTensor&,
                        std::string_view, std::optional<int64_t>, at::OptionalIntArrayRef,
                        const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
                        std::optional<std::string_view>, int64_t, const OptionalTensor&,
                        int64_t)>();
  bool is_plain = !at::impl::torch_function_mode_enabled();
  const auto unpack = [&](py::handle object) -> OptionalTensor {
    if (THPVariable_CheckExact(object.ptr())) return THPVariable_Unpack(object.ptr());
    is_plain &= object.is_none();
    return {};
  };
  // Making these strings anew in each call would take longer than looking them up.
  static PyObject* const names[] = {
      PyUnicode_InternFromString("codes"), PyUnicode_InternFromString("scale"),
      PyUnicode_InternFromString("zero_point"), PyUnicode_InternFromString("offset"),
      PyUnicode_InternFromString("tensor_scale")};
  const auto part = [&](int index) { return unpack(matrix[py::handle(names[index])]); };
  const OptionalTensor rows = unpack(x), codes = part(0), scale = part(1), zero_point = part(2),
                       offset = part(3), tensor_scale = part(4), added = unpack(bias),
                       calibrated = unpack(input_scale);
  if (!is_plain || !rows || !codes || !scale) return py::none();

  std::optional<std::string_view> input_qtype;
  int64_t input_block_size = -1, min_rows = 0;
  if (input_scheme) {
    input_qtype = (*input_scheme)[0].cast<std::string_view>();
    input_block_size = (*input_scheme)[1].cast<int64_t>();
    min_rows = (*input_scheme)[2].cast<int64_t>();
  }
  Tensor result;
  {
    const py::gil_scoped_release unlocked;
    result = op.call(*rows, *codes, *scale, zero_point, qtype, axis,
                     block_size ? at::OptionalIntArrayRef(*block_size) : std::nullopt, added,
                     offset, tensor_scale, input_qtype, input_block_size,
                     input_qtype ? calibrated : std::nullopt, min_rows);
  }
  PyObject* wrapped = THPVariable_Wrap(std::move(result));
  if (!wrapped) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(wrapped);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace torchq::python
