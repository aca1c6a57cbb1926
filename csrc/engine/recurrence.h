// Runs one direction of one recurrent layer over all of its steps.
#pragma once

#include <optional>

#include "engine/projections.h"

namespace torchq::cpu {

// Each step has a row for each sequence that is long enough, and the longest come first. So the
// rows of a step belong to the first rows of the state, whichever way time runs.
struct Recurrence {
  CellKind kind;
  Projection recurrent;                  // its bias is float32
  std::optional<Projection> projection;  // from the cell's output to the hidden state
  std::span<const int64_t> batch_sizes;
  bool is_reversed;
  const float* from_input;  // [rows][gates], the input's share of the gates
  float *hidden, *cell;     // the initial state, which the final one replaces
  float* output;            // [rows][hidden]
  // The recurrent weights' scale for each row, if they are to be packed.
  const float* gains = nullptr;
};

// Whether packing the recurrent weights first would take less time than it saves.
TORCHQ_EXPORT bool gains_from_packing(const Recurrence&);

// The sizes are trusted.
TORCHQ_EXPORT void run_recurrence(const Recurrence&);

}  // namespace torchq::cpu
