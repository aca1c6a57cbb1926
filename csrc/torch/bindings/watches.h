// Quick looks at all that a captured graph depends on, for torchq/_graph/snapshot.py. They run for
// each token, when the weights have pushed all of it out of the cache, so they fetch ahead.
#pragma once

#include <ATen/EmptyTensor.h>

#include <cstring>

#include "torch/bindings/dict_versions.h"
#include "torch/bindings/linear.h"

namespace torchq::python {

// Tells whether some dicts and lists hold the very objects that they did, and whether other objects
// have the same classes.
class ContainerWatch {
 public:
  // `entries` has pairs of a mapping and a key, where the mapping's other keys don't matter.
  ContainerWatch(std::vector<py::object> containers,
                 std::vector<std::pair<py::object, py::object>> entries)
      : owners_(std::move(containers)), entries_(std::move(entries)) {
    for (const py::object& each : owners_)
      (PyDict_Check(each.ptr()) ? dicts_ : others_).push_back(each.ptr());
    version_ = version_of(dicts_);
    visit_dicts(
        [&](PyObject* item) { dict_items_.push_back(py::reinterpret_borrow<py::object>(item)); });
    visit_others(
        [&](PyObject* item) { other_items_.push_back(py::reinterpret_borrow<py::object>(item)); });
  }

  bool is_unchanged() {
    if (const uint64_t version = version_of(dicts_); version == kNoVersion || version != version_) {
      Comparison dicts{dict_items_};
      visit_dicts(dicts);
      if (!dicts.is_same) return false;
      version_ = version;
    }
    Comparison others{other_items_};
    visit_others(others);
    return others.is_same;
  }

  // Shows the garbage collector what is held, or a model that refers to itself would never be
  // freed.
  int traverse(visitproc visit, void* arg) const {
    for (const auto* objects : {&owners_, &dict_items_, &other_items_}) {
      for (const py::object& each : *objects) Py_VISIT(each.ptr());
    }
    for (const auto& [mapping, key] : entries_) {
      Py_VISIT(mapping.ptr());
      Py_VISIT(key.ptr());
    }
    return 0;
  }

 private:
  struct Comparison {
    void operator()(PyObject* item) {
      is_same &= next < items.size() && items[next++].ptr() == item;
    }

    const std::vector<py::object>& items;
    size_t next = 0;
    bool is_same = true;
  };

  // Each container's items end with a null.
  template <class Visit>
  void visit_dicts(Visit&& visit) const {
    for (PyObject* dict : dicts_) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) visit(key), visit(value);
      visit(nullptr);
    }
  }

  template <class Visit>
  void visit_others(Visit&& visit) const {
    for (PyObject* each : others_) __builtin_prefetch(each);
    for (PyObject* each : others_) {
      visit(reinterpret_cast<PyObject*>(Py_TYPE(each)));
      if (!PyList_Check(each)) continue;
      for (Py_ssize_t at = 0; at < PyList_GET_SIZE(each); ++at) visit(PyList_GET_ITEM(each, at));
      visit(nullptr);
    }
    for (const auto& [mapping, key] : entries_) {
      if (PyDict_Check(mapping.ptr())) {
        visit(PyDict_GetItem(mapping.ptr(), key.ptr()));
      } else {
        visit(PySequence_Contains(mapping.ptr(), key.ptr()) == 1 ? py::object(mapping[key]).ptr()
                                                                 : nullptr);
      }
    }
  }

  const std::vector<py::object> owners_;
  const std::vector<std::pair<py::object, py::object>> entries_;
  std::vector<PyObject*> dicts_, others_;
  std::vector<py::object> dict_items_, other_items_;
  uint64_t version_;
};

// Tells whether tensors have the memory and the dtype that they had, and whether those that have
// been `copied` have the same contents. A write through `.data` leaves no other trace.
class TensorWatch {
 public:
  TensorWatch(const std::vector<Tensor>& shared, const std::vector<Tensor>& copied) {
    for (const Tensor& tensor : shared) watch(tensor);
    for (const Tensor& tensor : copied) {
      const int64_t bytes = tensor.numel() == 0
                                ? 0
                                : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                                   tensor.element_size());
      const char* first = static_cast<const char*>(tensor.const_data_ptr());
      watch(tensor).contents.assign(first, first + bytes);
    }
  }

  bool is_unchanged() const {
    for (const Watched& w : watched_) {
      const auto* tensor = reinterpret_cast<const char*>(w.tensor.unsafeGetTensorImpl());
      for (size_t i = 0; i < sizeof(c10::TensorImpl); i += 64) __builtin_prefetch(tensor + i);
      __builtin_prefetch(w.owner.unsafeGetStorageImpl());
      if (!w.contents.empty()) __builtin_prefetch(w.data), __builtin_prefetch(w.contents.data());
    }
    return std::ranges::all_of(watched_, [](const Watched& w) {
      return w.tensor.is_cpu() && w.tensor.const_data_ptr() == w.data &&
             w.tensor.scalar_type() == w.dtype && w.tensor.sizes() == at::IntArrayRef(w.sizes) &&
             w.tensor.strides() == at::IntArrayRef(w.strides) &&
             (w.contents.empty() || std::memcmp(w.data, w.contents.data(), w.contents.size()) == 0);
    });
  }

 private:
  // `owner` keeps the memory alive even if the tensor is given other memory.
  struct Watched {
    Tensor tensor;
    c10::Storage owner;
    const void* data;
    at::ScalarType dtype;
    c10::SmallVector<int64_t, 2> sizes, strides;
    std::vector<char> contents;
  };

  Watched& watch(const Tensor& tensor) {
    return watched_.emplace_back(Watched{tensor,
                                         tensor.storage(),
                                         tensor.const_data_ptr(),
                                         tensor.scalar_type(),
                                         {tensor.sizes().begin(), tensor.sizes().end()},
                                         {tensor.strides().begin(), tensor.strides().end()},
                                         {}});
  }

  std::vector<Watched> watched_;
};

inline void bind_watches(py::module_& m) {
  const py::custom_type_setup collected([](PyHeapTypeObject* heap) {
    heap->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    heap->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
      Py_VISIT(Py_TYPE(self));
      if (!py::detail::is_holder_constructed(self)) return 0;
      return py::cast<const ContainerWatch&>(py::handle(self)).traverse(visit, arg);
    };
  });
  py::class_<ContainerWatch>(m, "ContainerWatch", collected)
      .def(py::init<std::vector<py::object>, std::vector<std::pair<py::object, py::object>>>())
      .def("is_unchanged", &ContainerWatch::is_unchanged);
  py::class_<TensorWatch>(m, "TensorWatch")
      .def(py::init<const std::vector<Tensor>&, const std::vector<Tensor>&>())
      .def("is_unchanged", &TensorWatch::is_unchanged);
}

}  // namespace torchq::python
