// Quick looks at many dicts, for torchq/_integrations/transformers/decoder/snapshot.py. They run
// for each token, when the weights have pushed every dict out of the cache.
#pragma once

#include <pybind11/pybind11.h>

namespace torchq::python {

// Calls visit(dict) for each item of the list that is one.
template <class Visit>
void for_each_dict(const pybind11::list& dicts, Visit visit) {
  constexpr Py_ssize_t kAhead = 8;
  const Py_ssize_t count = PyList_GET_SIZE(dicts.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) {
    __builtin_prefetch(PyList_GET_ITEM(dicts.ptr(), std::min(i + kAhead, count - 1)));
    if (PyObject* item = PyList_GET_ITEM(dicts.ptr(), i); PyDict_Check(item)) visit(item);
  }
}

inline Py_ssize_t count_values(const pybind11::list& dicts) {
  Py_ssize_t count = 0;
  for_each_dict(dicts, [&](PyObject* dict) { count += PyDict_Size(dict); });
  return count;
}

// Whether the values of the dicts are, in order, the very objects of the list.
inline bool hold_the_same(const pybind11::list& dicts, const pybind11::list& values) {
  const Py_ssize_t count = PyList_GET_SIZE(values.ptr());
  Py_ssize_t next = 0;
  bool is_same = true;
  for_each_dict(dicts, [&](PyObject* dict) {
    PyObject* value;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, nullptr, &value); ++next)
      is_same &= next < count && PyList_GET_ITEM(values.ptr(), next) == value;
  });
  return is_same && next == count;
}

}  // namespace torchq::python
