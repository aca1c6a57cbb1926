// Cuts a run of a program into passes. Taking some of the rows at a time through all the steps
// keeps their values in cache, and bounds the memory.
#pragma once

#include "engine/program.h"

namespace torchq::cpu {

// Each step's work is `units` equal parts, and a pass is a range of those. A unit is some whole
// samples. If the run `streams`, it is one token, and a pass may end within a sequence.
struct Passes {
  Passes(std::span<const Step>, const Run&);

  int64_t units = 0, count = 1;
  bool streams = true;
};

// Whether each row of the step's result depends on that row of its inputs alone.
bool takes_rows_alone(const Step&, const Shape&);

inline Shape shape_of(const Extent& extent, std::span<const int64_t> numbers) {
  return {numbers[extent.samples], numbers[extent.height], numbers[extent.width]};
}

}  // namespace torchq::cpu
