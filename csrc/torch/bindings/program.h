// Gives torchq/_runtime the engine's programs and caches.
#pragma once

#include <c10/util/strides.h>

#include <numeric>

#include "engine/stream.h"
#include "torch/bindings/steps.h"

namespace torchq::python {

inline Tensor empty_rows(int64_t rows, int64_t channels) {
  return cpu::empty_dense({rows, channels}, {channels, 1}, at::kFloat);
}

inline void notice_signals() {
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

class Program {
 public:
  // Only rounding can read an image whose channels come first, so `takes_planes` has a flag for
  // each input.
  Program(const std::vector<int64_t>& channels, std::vector<bool> takes_planes, py::list steps,
          const std::vector<int>& outputs, std::optional<std::vector<int>> gates)
      : takes_planes(std::move(takes_planes)),
        program(channels, converted(steps, channels), outputs, std::move(gates)),
        owners_(steps) {}

  const std::vector<bool> takes_planes;
  const cpu::Program program;

 private:
  static std::vector<cpu::Step> converted(const py::list& steps,
                                          const std::vector<int64_t>& channels) {
    std::vector<cpu::Step> result;
    for (const py::handle step : steps) result.push_back(StepReader(step, channels).read());
    return result;
  }

  const py::tuple owners_;  // the steps, which hold the tensors that the program points into
};

// The inputs, numbers, masks, caches and states of a run. An input may have any dtype and strides,
// and has its channels last.
using Tensors = std::vector<Tensor>;
using RunArguments =
    std::tuple<Tensors, std::vector<int64_t>, Tensors, std::vector<cpu::KvCache*>, Tensors>;

// Holds all that a run points into, but for its caches.
class Run {
 public:
  Run(const Program& owner, RunArguments given) : given_(std::move(given)) {
    auto& [inputs, numbers, masks, caches, states] = given_;
    TORCH_CHECK(
        inputs.size() == owner.takes_planes.size() && std::ranges::count(caches, nullptr) == 0,
        "torchq: a program got the wrong inputs");
    for (size_t i = 0; i < inputs.size(); ++i)
      run.inputs.push_back(
          value_of(inputs[i], owner.program.channels_of(i), owner.takes_planes[i]));
    for (Tensor& mask : masks) masks_.push_back(mask_of(mask));
    for (const Tensor& state : states) {
      TORCH_CHECK(state.is_cpu() && state.is_contiguous() && state.is_floating_point() &&
                      state.element_size() <= 4 && state.element_size() > 1,
                  "torchq: a recurrent state can't be a ", state.toString());
      states_.push_back({array_of(state), state.numel()});
    }
    run.numbers = numbers, run.masks = masks_, run.caches = caches, run.states = states_;
    run.poll = notice_signals;
  }
  Run(const Run&) = delete;

  cpu::Run run;

 private:
  // Each of these replaces the tensor with a copy, if it needs one.
  static cpu::Value value_of(Tensor& tensor, int64_t channels, bool takes_planes) {
    TORCH_CHECK(tensor.is_cpu() && tensor.numel() % channels == 0,
                "torchq: a fused layer can't take a ", tensor.toString(), " of shape ",
                tensor.sizes());
    if (tensor.scalar_type() != at::kFloat) tensor = tensor.to(at::kFloat);
    const int64_t rows = tensor.numel() / channels;
    cpu::Value value{{rows, 1, 1, channels}};
    if (!tensor.is_contiguous()) {
      if (takes_planes && tensor.movedim(-1, 1).is_contiguous()) {
        value = {{tensor.size(0), rows / tensor.size(0), 1, channels}, cpu::Form::Planes};
      } else {
        tensor = tensor.contiguous();
      }
    }
    value.data = const_cast<void*>(tensor.const_data_ptr());
    return value;
  }

  static cpu::Mask mask_of(Tensor& mask) {
    TORCH_CHECK(mask.is_cpu() && mask.dim() == 4, "torchq: a mask can't have the shape ",
                mask.sizes());
    for (int d = 0; d < 3; ++d) {
      if (mask.stride(d) == 0 && mask.size(d) > 1) mask = mask.narrow(d, 0, 1);
    }
    const bool is_bool = mask.scalar_type() == at::kBool;
    if (!is_bool && mask.scalar_type() != at::kFloat) mask = mask.to(at::kFloat);
    if (mask.stride(3) != 1 && mask.size(3) > 1) mask = mask.contiguous();
    return {{const_cast<void*>(mask.const_data_ptr()), is_bool ? Dtype::U8 : Dtype::F32},
            {mask.size(0), mask.size(1), mask.size(2), mask.size(3)},
            {mask.stride(0), mask.stride(1), mask.stride(2)}};
  }

  RunArguments given_;
  std::vector<cpu::Mask> masks_;
  std::vector<cpu::State> states_;
};

// The outputs are matrices.
inline Tensors run_program(const Program& owner, const py::args& arguments) {
  HANDLE_TH_ERRORS
  auto given = arguments.cast<RunArguments>();
  const py::gil_scoped_release unlocked;
  Run bound(owner, std::move(given));
  Tensors outputs(owner.program.outputs().size());
  bound.run.make_output = [&](size_t position, int64_t rows, int64_t channels) {
    return (outputs[position] = empty_rows(rows, channels)).mutable_data_ptr<float>();
  };
  owner.program.run(bound.run);
  return outputs;
  END_HANDLE_TH_ERRORS_PYBIND
}

struct Stream {
  py::tuple owners;  // of the program and the caches
  std::unique_ptr<Run> bound;
  cpu::Stream stream;
};

// Gives null if the run can't be streamed.
inline std::unique_ptr<Stream> stream_program(py::handle self, int64_t sequences, int64_t tokens,
                                              int token_input, const py::args& arguments) {
  HANDLE_TH_ERRORS
  const Program& owner = self.cast<const Program&>();
  auto bound = std::make_unique<Run>(owner, arguments.cast<RunArguments>());
  const cpu::Run& run = bound->run;
  if (!cpu::Stream::can_run(owner.program, run, {sequences, tokens})) return {};
  return std::unique_ptr<Stream>(
      new Stream{py::make_tuple(self, arguments),
                 std::move(bound),
                 {owner.program, run, {sequences, tokens}, token_input}});
  END_HANDLE_TH_ERRORS_PYBIND
}

// transformers keeps all of a batch's sequences at one length, so these treat them alike.
inline void bind_cache(py::module_& m) {
  using cpu::KvCache;
  py::class_<KvCache>(m, "KvCache")
      .def(py::init([](std::tuple<int64_t, int64_t, int64_t, int, int> given, int64_t sequences,
                       int64_t start) {
        const auto [heads, key_width, value_width, key_bytes, value_bytes] = given;
        TORCH_CHECK(std::min({heads, key_width, value_width, sequences}) > 0 && start >= 0 &&
                        std::min(key_bytes, value_bytes) >= 1 &&
                        std::max(key_bytes, value_bytes) <= 2,
                    "torchq: a cache can't have these sizes");
        return KvCache({heads, key_width, value_width, key_bytes, value_bytes}, sequences, start);
      }))
      .def("fork", [](const KvCache& cache) { return KvCache(cache); })
      .def_property_readonly("format",
                             [](const KvCache& cache) {
                               const cpu::CacheFormat& f = cache.format();
                               return std::tuple(f.heads, f.key_width, f.value_width, f.key_bytes,
                                                 f.value_bytes);
                             })
      .def_property_readonly("sequences", &KvCache::sequences)
      .def_property_readonly("start", [](const KvCache& cache) { return cache.start(0); })
      .def_property_readonly("nbytes", &KvCache::bytes)
      .def("share_equal_pages", &KvCache::share_equal_pages)
      .def("select",
           [](KvCache& cache, const std::vector<int64_t>& sources) {
             TORCH_CHECK(!sources.empty() && std::ranges::min(sources) >= 0 &&
                             std::ranges::max(sources) < cache.sequences(),
                         "torchq: the cache has ", cache.sequences(), " sequences to choose among");
             cache.select(sources);
           })
      .def("keep", [](KvCache& cache, int64_t start, int64_t length) {
        TORCH_CHECK(greater(start, cache.start(0)) <= length, "torchq: the cache lacks the token ",
                    length);
        for (int64_t sequence = 0; sequence < cache.sequences(); ++sequence) {
          cache.set_length(sequence, length);
          if (start > cache.start(sequence)) cache.forget_before(sequence, start);
        }
      });
}

inline void bind_programs(py::module_& m) {
  bind_weights(m);
  bind_cache(m);
#define TORCHQ_NAME(name) #name,
  m.attr("ROW_OPS") = std::vector<std::string>{TORCHQ_ROW_OPS(TORCHQ_NAME)};
#undef TORCHQ_NAME
  m.attr("PAGE_TOKENS") = cpu::kPageTokens;
  m.attr("MOST_TAPS") = cpu::kMostTaps;
  py::class_<Program>(m, "Program")
      .def(py::init<const std::vector<int64_t>&, std::vector<bool>, py::list,
                    const std::vector<int>&, std::optional<std::vector<int>>>(),
           py::arg(), py::arg(), py::arg(), py::arg(), py::arg("gates") = py::none())
      .def("run", run_program)
      .def("stream", stream_program);
  py::class_<Stream>(m, "Stream")
      .def_property_readonly("unread", [](const Stream& each) { return each.stream.unread(); })
      .def("can_join", [](const Stream& a, const Stream& b) { return a.stream.can_join(b.stream); })
      .def_property_readonly("is_invariant",
                             [](const Stream& each) { return each.stream.is_invariant(); })
      .def_property_readonly("has_hidden_states",
                             [](const Stream& each) { return each.stream.has_hidden_states(); })
      .def("hidden_states", [](const Stream& each, int64_t skipped) {
        const std::span<const float> all = each.stream.hidden_states();
        const auto rest = all.subspan(std::clamp<int64_t>(skipped, 0, all.size()));
        const Tensor copy = at::empty({std::ssize(rest)}, at::kFloat);
        std::ranges::copy(rest, copy.mutable_data_ptr<float>());
        return copy;
      });
}

}  // namespace torchq::python
