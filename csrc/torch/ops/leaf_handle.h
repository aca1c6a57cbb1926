// Typed calls to the leaves through the dispatcher. Only source files include this, because
// Dispatcher.h is slow to compile.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <memory>

#include "torch/ops/call.h"
#include "torch/ops/fork_safety.h"

namespace torchq::leaf {

// Finds a leaf when it is first called. It takes no lock if it is declared `static constinit`:
// torch/ops/fork_safety.h says why that matters.
template <class Signature>
class Handle {
 public:
  constexpr explicit Handle(const char* name) : name_(name) {}

  const c10::TypedOperatorHandle<Signature>* operator->() {
    const Found* found = found_.load(std::memory_order_acquire);
    return found ? found : find();
  }

 private:
  using Found = c10::TypedOperatorHandle<Signature>;

  // Threads that race here all find the same leaf, and the first one's result is kept.
  C10_NOINLINE const Found* find() {
    auto found = std::make_unique<const Found>(
        c10::Dispatcher::singleton().findSchemaOrThrow(name_, "").template typed<Signature>());
    const Found* earlier = nullptr;
    return found_.compare_exchange_strong(earlier, found.get()) ? found.release() : earlier;
  }

  const char* const name_;
  std::atomic<const Found*> found_{nullptr};
};

// For a leaf whose schema starts with a call's tensors and scheme, and goes on with `Rest`.
template <class Result, class... Rest>
class CallHandle {
 public:
  constexpr explicit CallHandle(const char* name) : handle_(name) {}

  // The inverse of call_from_schema.
  Result operator()(const Call& call, Rest... rest) {
    const Scheme& scheme = call.scheme;
    return handle_->call(call.input, call.scale, call.second_parameter(), scheme.qtype, scheme.axis,
                         scheme.block_size, call.offset.has_value(), rest...);
  }

 private:
  Handle<Result(const Tensor&, const Tensor&, const OptionalTensor&, std::string_view, Axis,
                BlockSize, bool, Rest...)>
      handle_;
};

// Most leaves take a seed next.
template <class Result, class... Rest>
using SeededHandle = CallHandle<Result, const OptionalTensor&, Rest...>;

}  // namespace torchq::leaf
