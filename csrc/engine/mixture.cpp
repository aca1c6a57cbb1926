#include "engine/mixture.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "engine/routing.h"

namespace torchq::cpu {
namespace {

// Writes [rows][experts]. A task is some experts for one row.
void add_scores(Schedule& schedule, int64_t rows, const RowSource& source, int64_t columns,
                const Router& router, float* scores) {
  constexpr int64_t kExpertsInTask = 16;
  const int64_t pieces = ceil_div(router.experts, kExpertsInTask);
  schedule.add(rows * pieces, rows * router.experts * columns / 2, columns * sizeof(float),
               [=](int64_t begin, int64_t end, Worker& worker) {
                 float* const input = reinterpret_cast<float*>(worker.scratch);
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t row = task / pieces, first = task % pieces * kExpertsInTask;
                   const int64_t count = lesser(router.experts - first, kExpertsInTask);
                   float* const output = scores + row * router.experts + first;
                   if (std::exchange(worker.prepared, row) != row) source(row, input);
                   layer_kernels().multiply_floats(router.weight + first * columns, count, input,
                                                   columns, output);
                   if (router.bias.data)
                     layer_kernels().add_scaled(router.bias + first, 1, count, output);
                 }
               });
}

// Chooses one token's experts, best first. A NaN among the scores makes its weights NaN.
void choose_experts(const Router& router, const float* scores, int64_t* experts, float* weights) {
  for (int64_t expert = 0; expert < router.experts; ++expert) {
    const float score = scores[expert];
    int64_t place = lesser(expert, router.chosen);
    for (; place > 0 && (score > scores[experts[place - 1]] || score != score); --place) {
      if (place < router.chosen) experts[place] = experts[place - 1];
    }
    if (place < router.chosen) experts[place] = expert;
  }
  const float best = scores[experts[0]];
  float sum = 0;
  for (int64_t i = 0; i < (router.normalizes ? router.chosen : router.experts); ++i)
    sum += std::exp(scores[router.normalizes ? experts[i] : i] - best);
  for (int64_t i = 0; i < router.chosen; ++i)
    weights[i] = std::exp(scores[experts[i]] - best) / sum;
}

}  // namespace

RowSource Gate::rows(const float* inputs, int64_t count) const {
  return [=, *this](int64_t row, float* values) {
    const float* const gates = inputs + 2 * row * count;
    limit != 0 ? layer_kernels().clamp_and_gate(limit, sharpness, gates, count, values)
               : layer_kernels().gate(activation, gates, gates + count, count, values);
  };
}

void add_mixture(Schedule& schedule, int64_t rows, const RowSource& source, const Router& router,
                 const Projection& first, const Gate& gate, const Projection& last, float factor,
                 float* output) {
  const int64_t channels = first.weights.columns, width = last.weights.columns;
  const int64_t chosen = router.chosen, choices = rows * chosen;
  float* const scores = schedule.borrow<float>(rows * router.experts);
  add_scores(schedule, rows, source, channels, router, scores);
  schedule.run();

  std::vector<int64_t> experts(choices);
  std::vector<float> weights(choices);
  for (int64_t row = 0; row < rows; ++row) {
    choose_experts(router, scores + row * router.experts, &experts[row * chosen],
                   &weights[row * chosen]);
  }
  schedule.release(scores);
  const auto routing = std::make_shared<const Routing>(experts, router.experts);

  float* const inputs = schedule.borrow<float>(choices * 2 * width);
  add_grouped_projections(
      schedule, routing->groups,
      [=](int64_t row, float* values) { source(routing->choice_of_row[row] / chosen, values); },
      first, router.experts, inputs);
  float* const results = schedule.borrow<float>(choices * channels);
  add_grouped_projections(schedule, routing->groups, gate.rows(inputs, width), last, router.experts,
                          results);
  schedule.add(rows, choices * channels / 2, 0,
               [=, weights = std::move(weights)](int64_t begin, int64_t end, Worker&) {
                 for (int64_t choice = begin * chosen; choice < end * chosen; ++choice) {
                   layer_kernels().add_scaled({results + routing->row_of_choice[choice] * channels},
                                              factor * weights[choice], channels,
                                              output + choice / chosen * channels);
                 }
               });
  schedule.release(inputs);
  schedule.release(results);
}

}  // namespace torchq::cpu
