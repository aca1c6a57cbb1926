// Tells that some dicts have not been written to, far sooner than a look at their items could.
#pragma once

#include <Python.h>

#include <cstdint>
#include <span>

namespace torchq::python {

inline constexpr uint64_t kNoVersion = 0;

// Gives a number that stays the same only if all of the dicts have, from the versions of PEP 509.
// From Python 3.13 an object's attributes can change with no new version, and unseen by watchers.
inline uint64_t version_of([[maybe_unused]] std::span<PyObject* const> dicts) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  uint64_t sum = 0;
  for (PyObject* dict : dicts) sum += reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
  return sum;
#pragma GCC diagnostic pop
#else
  return kNoVersion;
#endif
}

}  // namespace torchq::python
