// Keeps a walk of the stack from leaving the coroutine that it starts in.
#pragma once

#include <Python.h>

namespace torchq::python {

// Calls a function from a frame that has no return address, so that unwinders stop there.
//
// torch records a backtrace for each of its errors, even one that is then caught. Once a greenlet
// has been resumed, the frames that started it have been overwritten, and reading them would crash.
inline PyObject* call_as_first_frame(PyObject* /*module*/, PyObject* function) {
#if defined(__x86_64__)
  asm volatile(".cfi_undefined %%rip" ::: "memory");
#elif defined(__aarch64__)
  asm volatile(".cfi_undefined x30" ::: "memory");
#endif
  PyObject* result = PyObject_CallNoArgs(function);
  // A tail call would remove this frame.
  asm volatile("" ::: "memory");
  return result;
}

// These bypass pybind11, which needs its calls to end in the opposite order to how they began.
inline PyMethodDef coroutine_functions[] = {
    {"call_as_first_frame", call_as_first_frame, METH_O, nullptr}, {}};

}  // namespace torchq::python
