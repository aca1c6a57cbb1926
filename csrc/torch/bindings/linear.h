// Short ways from Python to torchq::linear and torchq::embedding_bag. torch.ops matches and boxes
// their many arguments, which takes as long as a small layer's own work.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace torchq::python {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Unpacks a call's tensors, starting with the parts of its matrix.
class Operands {
 public:
  explicit Operands(const py::dict& matrix) {
    // Making these strings anew in each call would take longer than looking them up.
    static PyObject* const names[] = {
        PyUnicode_InternFromString("codes"), PyUnicode_InternFromString("scale"),
        PyUnicode_InternFromString("zero_point"), PyUnicode_InternFromString("offset"),
        PyUnicode_InternFromString("tensor_scale")};
    const auto part = [&](int index) { return unpack(matrix[py::handle(names[index])]); };
    codes = part(0), scale = part(1), zero_point = part(2), offset = part(3);
    tensor_scale = part(4);
  }

  OptionalTensor unpack(py::handle object) {
    if (THPVariable_CheckExact(object.ptr())) return THPVariable_Unpack(object.ptr());
    are_plain_ &= object.is_none();
    return {};
  }

  // Whether no __torch_function__ can apply to those that have been unpacked.
  bool are_plain() const { return are_plain_ && codes && scale; }

  OptionalTensor codes, scale, zero_point, offset, tensor_scale;

 private:
  bool are_plain_ = !at::impl::torch_function_mode_enabled();
};

template <class Compute>
py::object call_unlocked(Compute compute) {
  Tensor result;
  {
    const py::gil_scoped_release unlocked;
    result = compute();
  }
  PyObject* wrapped = THPVariable_Wrap(std::move(result));
  if (!wrapped) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(wrapped);
}

// Takes the arguments of `linear` in torchq/_linear_op.py. Returns None where __torch_function__
// may apply, which needs torch.ops, and for an input of another width, which Python refuses.
inline py::object linear(py::handle x, const py::dict& matrix, int64_t columns,
                         std::string_view qtype, std::optional<int64_t> axis,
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
  Operands given(matrix);
  const OptionalTensor rows = given.unpack(x), added = given.unpack(bias),
                       calibrated = given.unpack(input_scale);
  if (!given.are_plain() || !rows) return py::none();
  if (rows->dim() > 0 && !rows->is_nested() && rows->sym_size(-1) != columns) return py::none();

  std::optional<std::string_view> input_qtype;
  int64_t input_block_size = -1, min_rows = 0;
  if (input_scheme) {
    input_qtype = (*input_scheme)[0].cast<std::string_view>();
    input_block_size = (*input_scheme)[1].cast<int64_t>();
    min_rows = (*input_scheme)[2].cast<int64_t>();
  }
  return call_unlocked([&] {
    return op.call(*rows, *given.codes, *given.scale, given.zero_point, qtype, axis,
                   block_size ? at::OptionalIntArrayRef(*block_size) : std::nullopt, added,
                   given.offset, given.tensor_scale, input_qtype, input_block_size,
                   input_qtype ? calibrated : std::nullopt, min_rows);
  });
  END_HANDLE_TH_ERRORS_PYBIND
}

// Returns None where __torch_function__ may apply. The result has the dtype of `like`.
inline py::object embedding_bag(py::handle indices, py::handle offsets, const py::dict& matrix,
                                std::string_view qtype, std::optional<int64_t> axis,
                                const std::optional<std::vector<int64_t>>& block_size,
                                int64_t columns, py::handle like, std::string_view mode,
                                py::handle per_sample_weights, bool include_last_offset,
                                std::optional<int64_t> padding_idx) {
  HANDLE_TH_ERRORS
  static const auto op =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("torchq::embedding_bag", "")
          .typed<Tensor(const Tensor&, const OptionalTensor&, const Tensor&, const Tensor&,
                        const OptionalTensor&, std::string_view, std::optional<int64_t>,
                        at::OptionalIntArrayRef, const OptionalTensor&, const OptionalTensor&,
                        int64_t, at::ScalarType, std::string_view, const OptionalTensor&, bool,
                        std::optional<int64_t>)>();
  Operands given(matrix);
  const OptionalTensor rows = given.unpack(indices), starts = given.unpack(offsets),
                       marker = given.unpack(like), weights = given.unpack(per_sample_weights);
  if (!given.are_plain() || !rows || !marker) return py::none();
  return call_unlocked([&] {
    return op.call(*rows, starts, *given.codes, *given.scale, given.zero_point, qtype, axis,
                   block_size ? at::OptionalIntArrayRef(*block_size) : std::nullopt, given.offset,
                   given.tensor_scale, columns, marker->scalar_type(), mode, weights,
                   include_last_offset, padding_idx);
  });
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace torchq::python
