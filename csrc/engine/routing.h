// Sorts the choices that tokens have made by expert, so that each expert's weights are read once.
#pragma once

#include <memory>

#include "engine/projections.h"

namespace torchq::cpu {

// Each choice gets a row. An expert's rows are adjacent, and experts are in the order in which they
// were first chosen. So the choices of a single token keep their order.
struct TORCHQ_EXPORT Routing {
  static constexpr int64_t kNoRow = -1;

  // The choices are trusted to be from 0 to `experts`. The last of those stands for no expert.
  Routing(std::span<const int64_t> choices, int64_t experts);

  std::vector<RowGroup> groups;
  std::vector<int64_t> choice_of_row, row_of_choice;
};

// Multiplies each choice's row by its expert. A row of `x` serves `sharing` adjacent choices. The
// output has a row for each choice, in their own order.
TORCHQ_EXPORT void add_experts(Schedule&, std::shared_ptr<const Routing>, const float* x,
                               int64_t sharing, const Projection& stack, int64_t experts,
                               float* output);

}  // namespace torchq::cpu
