#include "engine/routing.h"

namespace torchq::cpu {

Routing::Routing(std::span<const int64_t> choices, int64_t experts) {
  // Each thread keeps a whole group's input, which should stay in its cache.
  constexpr int64_t kMostRowsInGroup = 192;
  std::vector<int64_t> counts(experts + 1), next_row(experts + 1, kNoRow);
  for (const int64_t expert : choices) ++counts[expert];
  choice_of_row.resize(choices.size() - counts[experts]);
  row_of_choice.resize(choices.size(), kNoRow);
  int64_t rows = 0;
  for (size_t choice = 0; choice < choices.size(); ++choice) {
    const int64_t expert = choices[choice];
    if (expert == experts) continue;
    if (next_row[expert] == kNoRow) {
      next_row[expert] = rows;
      for (int64_t left = counts[expert]; left > 0;) {
        const int64_t taken = ceil_div(left, ceil_div(left, kMostRowsInGroup));
        groups.push_back({expert, rows, taken});
        rows += taken, left -= taken;
      }
    }
    choice_of_row[row_of_choice[choice] = next_row[expert]++] = choice;
  }
}

void add_experts(Schedule& schedule, std::shared_ptr<const Routing> routing, const float* x,
                 int64_t sharing, const Projection& stack, int64_t experts, float* output) {
  const int64_t choices = routing->row_of_choice.size(), width = stack.weights.rows / experts;
  const bool is_in_order = routing->choice_of_row == routing->row_of_choice &&
                           std::ranges::is_sorted(routing->choice_of_row);
  float* const sorted = is_in_order ? output : schedule.borrow<float>(choices * width);
  const auto row = [=, columns = stack.weights.columns](int64_t index, int64_t, uint8_t*, bool) {
    return x + routing->choice_of_row[index] / sharing * columns;
  };
  add_grouped_projections(schedule, routing->groups, {row, 1}, stack, experts, sorted);
  if (is_in_order) return;
  schedule.add(choices, choices * width, 0, [=](int64_t choice, int64_t end, Worker&) {
    for (; choice < end; ++choice) {
      const int64_t index = routing->row_of_choice[choice];
      float* const place = output + choice * width;
      index == Routing::kNoRow ? std::fill_n(place, width, 0.0f)
                               : std::copy_n(sorted + index * width, width, place);
    }
  });
  schedule.release(sorted);
}

}  // namespace torchq::cpu
