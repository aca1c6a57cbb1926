// Quick looks at many dicts, for torchq/transformers/_decoder/snapshot.py. They run for each token,
// when the weights have pushed every dict out of the cache, so they fetch the dicts ahead of time.
#pragma once

#include <pybind11/pybind11.h>

namespace torchq::python {

// Calls visit(dict) for each item of the list that is one.
template <class Visit>
void for_each_table(const pybind11::list& tables, bool reads_entries, Visit visit) {
  constexpr Py_ssize_t kAhead = 8;
  const Py_ssize_t count = PyList_GET_SIZE(tables.ptr());
  const auto at = [&](Py_ssize_t i) {
    return PyList_GET_ITEM(tables.ptr(), std::min(i, count - 1));
  };
  for (Py_ssize_t i = 0; i < count; ++i) {
    __builtin_prefetch(at(i + 2 * kAhead));
    __builtin_prefetch(&reinterpret_cast<PyDictObject*>(at(i + 2 * kAhead))->ma_keys);
    if (PyObject* next = at(i + kAhead); reads_entries && PyDict_Check(next)) {
      const auto entries =
          reinterpret_cast<uintptr_t>(reinterpret_cast<PyDictObject*>(next)->ma_keys);
      for (int line = 0; line < 3; ++line)
        __builtin_prefetch(reinterpret_cast<void*>(entries + 64 * line));
    }
    if (PyDict_Check(at(i))) visit(at(i));
  }
}

inline Py_ssize_t count_values(const pybind11::list& tables) {
  Py_ssize_t count = 0;
  for_each_table(tables, false, [&](PyObject* table) { count += PyDict_GET_SIZE(table); });
  return count;
}

// Whether the values of the dicts are, in order, the very objects of the list.
inline bool hold_the_same(const pybind11::list& tables, const pybind11::list& values) {
  const Py_ssize_t count = PyList_GET_SIZE(values.ptr());
  Py_ssize_t next = 0;
  bool is_same = true;
  for_each_table(tables, true, [&](PyObject* table) {
    PyObject* value;
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, nullptr, &value); ++next)
      is_same &= next < count && PyList_GET_ITEM(values.ptr(), next) == value;
  });
  return is_same && next == count;
}

}  // namespace torchq::python
