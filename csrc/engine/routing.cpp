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

}  // namespace torchq::cpu
