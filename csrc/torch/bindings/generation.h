// Gives torchq/_runtime/generation.py the loops that generate. They hold the GIL only to call back.
#pragma once

#include <ATen/ops/from_blob.h>

#include "generation/loops.h"
#include "torch/bindings/program.h"

namespace torchq::python {

inline Tensor tensor_of(const cpu::Texts& texts) {
  const Tensor tokens = at::empty({std::ssize(texts), std::ssize(texts[0])}, at::kLong);
  int64_t* row = tokens.mutable_data_ptr<int64_t>();
  for (const cpu::Text& text : texts) row = std::ranges::copy(text, row).out;
  return tokens;
}

inline Tensor tensor_of(std::span<const int64_t> values) {
  return tensor_of(cpu::Texts{{values.begin(), values.end()}}).view(-1);
}

inline void copy_scores(py::handle given, int64_t sequences, int64_t vocabulary, float* to) {
  const Tensor scores = given.cast<Tensor>(),
               all = at::from_blob(to, {sequences, vocabulary}, at::kFloat);
  TORCH_CHECK_VALUE(scores.sizes() == all.sizes(), "torchq: expected scores of shape ", all.sizes(),
                    ", but got ", scores.sizes());
  all.copy_(scores);
}

// A `Model` of generation.py.
class Model final : public cpu::ModelHost {
 public:
  Model(py::handle model, int64_t sequences, int64_t held) : model_(model) {
    const Tensor given = model.attr("logits").cast<Tensor>(),
                 logits = given.to(at::kFloat).contiguous();
    TORCH_CHECK(
        logits.is_cpu() && logits.dim() == 2 && logits.size(0) == sequences && logits.numel() > 0,
        "torchq: a model gave logits of shape ", logits.sizes(), " for ", sequences, " sequences");
    const Dtype dtype = given.element_size() == 2 ? array_of(given).dtype : Dtype::F32;
    decoder.emplace(*this, held, std::span(logits.const_data_ptr<float>(), logits.numel()),
                    logits.size(1), dtype);
  }

  cpu::Stream* stream(const cpu::Texts& texts, int64_t held, int64_t count) override {
    const py::gil_scoped_acquire locked;
    Stream* const found = model_.attr("stream")(tensor_of(texts), held, count).cast<Stream*>();
    return found ? &found->stream : nullptr;
  }

  void read(const cpu::Texts& texts, int64_t held, float* logits) override {
    const py::gil_scoped_acquire locked;
    copy_scores(model_.attr("read")(tensor_of(texts), held),
                texts.size() * (texts[0].size() - held), decoder->vocabulary(), logits);
  }

  void select(std::span<const int64_t> sources) override {
    const py::gil_scoped_acquire locked;
    model_.attr("select")(tensor_of(sources));
  }

  bool can_take_back() override {
    const py::gil_scoped_acquire locked;
    return model_.attr("can_take_back")().cast<bool>();
  }

  void take_back(int64_t count) override {
    const py::gil_scoped_acquire locked;
    model_.attr("take_back")(count);
  }

  bool has_changed() {
    const py::gil_scoped_acquire locked;
    return model_.attr("has_changed")().cast<bool>();
  }

  std::optional<cpu::Decoder> decoder;

 private:
  const py::handle model_;
};

// The result refers to `given` and to the model, which must outlive it.
inline cpu::Rules rules_from(py::handle given, const cpu::Texts& prompts, Model& model) {
  const int64_t vocabulary = model.decoder->vocabulary();
  cpu::Rules rules{};
  for (const py::handle each : given.attr("processors")) {
    const auto [kind, number, count, end, values, function] =
        each.cast<std::tuple<int, double, int64_t, int64_t, std::vector<int64_t>, py::handle>>();
    rules.processors.push_back(
        {static_cast<cpu::Processor::Kind>(kind), number, count, end, values, {}});
    if (function.is_none()) continue;
    rules.processors.back().custom = [vocabulary, custom = function](const cpu::Texts& texts,
                                                                     float* scores) {
      const py::gil_scoped_acquire locked;
      const Tensor copy =
          at::from_blob(scores, {std::ssize(texts), vocabulary}, at::kFloat).clone();
      copy_scores(custom(tensor_of(texts), copy), texts.size(), vocabulary, scores);
    };
  }
  const auto read = [&]<class T>(T& field, const char* name) {
    field = given.attr(name).cast<T>();
  };
  read(rules.seed, "seed"), read(rules.max_length, "max_length"), read(rules.padding, "padding");
  read(rules.end_tokens, "end_tokens");
  rules.prompt_length = prompts[0].size();
  if (const auto triggers = given.attr("triggers").cast<OptionalTensor>()) {
    const Tensor flags = triggers->to(at::kBool).contiguous();
    rules.triggers.emplace(flags.const_data_ptr<bool>(),
                           flags.const_data_ptr<bool>() + flags.numel());
  }
  if (!given.attr("custom_ends").is_none()) {
    rules.custom_ends = [given](const cpu::Texts& texts) {
      const py::gil_scoped_acquire locked;
      auto ends = given.attr("custom_ends")(tensor_of(texts)).cast<std::vector<bool>>();
      TORCH_CHECK_VALUE(ends.size() == texts.size(),
                        "torchq: a stopping criterion must give one flag for each sequence");
      return ends;
    };
  }
  if (!given.attr("streamer").is_none()) {
    rules.streamer = [given](const cpu::Text& tokens) {
      const py::gil_scoped_acquire locked;
      given.attr("streamer")(tensor_of(tokens));
    };
  }
  // The caller's code may change the model at any step. Without any, the GIL is seldom taken,
  // because another thread could keep it for milliseconds.
  const auto is_custom = [](const cpu::Processor& each) { return bool(each.custom); };
  const bool calls_back =
      rules.custom_ends || rules.streamer || std::ranges::any_of(rules.processors, is_custom);
  rules.poll = [&model, calls_back, due = 0.0]() mutable {
    if (!calls_back && cpu::seconds_now() < due) return false;
    notice_signals();
    due = cpu::seconds_now() + 0.2;
    return model.has_changed();
  };
  return rules;
}

// Holds all that a `cpu::Sampler` refers to. Each of the last two arguments may be None.
class Sampler {
 public:
  Sampler(py::handle model, py::handle rules, const cpu::Texts& texts, int64_t most_drafted,
          bool are_drafts_asked_for, py::handle assistant, py::handle heads)
      : owners_(py::make_tuple(model, rules, assistant, heads)),
        model_(model, texts.size(), texts.at(0).size()),
        rules_(rules_from(rules, texts, model_)),
        taken_(texts[0].size()) {
    cpu::DraftOptions options{most_drafted, are_drafts_asked_for, nullptr, {}};
    if (!assistant.is_none())
      options.assistant = &*assistant_.emplace(assistant, texts.size(), taken_).decoder;
    if (!heads.is_none()) {
      options.heads = [heads, vocabulary = model_.decoder->vocabulary()](const cpu::Texts& so_far) {
        const py::gil_scoped_acquire locked;
        const py::object given = heads(tensor_of(so_far));
        const int64_t count = py::len(given);
        std::vector<float> logits(count * vocabulary);
        copy_scores(given, count, vocabulary, logits.data());
        return logits;
      };
    }
    sampler_.emplace(*model_.decoder, rules_, options, texts);
  }

  bool goes_on() const { return sampler_->goes_on(); }

  Tensor finish() {
    const py::gil_scoped_release unlocked;
    while (goes_on()) sampler_->step();
    return tensor_of(sampler_->texts());
  }

  // Takes steps together until one of them ends, or the time has passed.
  static void advance(const std::vector<Sampler*>& given, double seconds) {
    std::vector<cpu::Sampler*> all;
    for (Sampler* each : given) {
      TORCH_CHECK(each->goes_on() && each->sampler_->texts().size() == 1,
                  "torchq: only single texts that have not ended can be extended together");
      all.push_back(&*each->sampler_);
    }
    const py::gil_scoped_release unlocked;
    const double end = cpu::seconds_now() + seconds;
    do cpu::Sampler::step_together(all);
    while (cpu::seconds_now() < end && std::ranges::all_of(all, &cpu::Sampler::goes_on));
  }

  // Returns the first text's tokens since the last call, or raises the error that has ended it.
  cpu::Text take() {
    sampler_->rethrow();
    const cpu::Text& text = sampler_->texts()[0];
    return {text.begin() + std::exchange(taken_, text.size()), text.end()};
  }

 private:
  const py::tuple owners_;
  Model model_;
  std::optional<Model> assistant_;
  const cpu::Rules rules_;
  std::optional<cpu::Sampler> sampler_;
  int64_t taken_;
};

inline auto search_beams(py::handle given, py::handle given_rules, const cpu::Texts& texts,
                         int64_t beams, int64_t candidates, double length_penalty, int stopping)
    -> std::vector<std::tuple<cpu::Text, float, cpu::Text>> {
  HANDLE_TH_ERRORS
  Model model(given, texts.size(), texts.at(0).size());
  TORCH_CHECK(0 < beams && beams <= candidates && texts.size() % beams == 0,
              "torchq: there can't be ", beams, " beams");
  const cpu::Rules rules = rules_from(given_rules, texts, model);
  const py::gil_scoped_release unlocked;
  const cpu::BeamOptions options{beams, candidates, length_penalty,
                                 static_cast<cpu::BeamOptions::Stopping>(stopping)};
  std::vector<std::tuple<cpu::Text, float, cpu::Text>> results;
  for (const cpu::Beam& beam : cpu::search_beams(*model.decoder, rules, options, texts))
    results.emplace_back(beam.text, beam.score, beam.sources);
  return results;
  END_HANDLE_TH_ERRORS_PYBIND
}

inline void bind_generation(py::module_& m) {
  py::class_<Sampler>(m, "Sampler")
      .def(py::init<py::handle, py::handle, const cpu::Texts&, int64_t, bool, py::handle,
                    py::handle>())
      .def_property_readonly("goes_on", &Sampler::goes_on)
      .def("finish", torch::wrap_pybind_function([](Sampler& each) { return each.finish(); }))
      .def("take", torch::wrap_pybind_function([](Sampler& each) { return each.take(); }))
      .def_static("advance", torch::wrap_pybind_function(Sampler::advance));
  m.def("search_beams", search_beams);
}

}  // namespace torchq::python
