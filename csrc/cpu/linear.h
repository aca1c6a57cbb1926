// What each instruction set provides for linear layers. Like the other kernels, these allocate
// nothing, start no thread and throw nothing.
#pragma once

#include "core/linear.h"

namespace torchq::cpu {

// Codes that the kernels sum before they apply a scale: a *run*. Blocks are whole runs.
constexpr int kRun = 32, kRunOfLevels = 16;

struct LinearJob : LinearArgs {
  uint8_t* arranged;  // the input as `multiply` reads it
};

// Both buffers are aligned to 64 bytes, and each thread has a scratch buffer of its own.
struct LinearPlan {
  void (*arrange)(const LinearJob&, int64_t first_row, int64_t end_row);
  void (*multiply)(const LinearJob&, int64_t first_task, int64_t end_task, uint8_t* scratch);
  int64_t tasks, arranged_bytes, scratch_bytes;
};

TORCHQ_INLINE bool has_linear_kernel(const LinearArgs& args) {
  const WeightMatrix& weights = args.weights;
  const QType& qtype = weights.parameters.qtype;
  const int run = qtype.bits == 4 && !qtype.is_integer() ? kRunOfLevels : kRun;
  return 8 % qtype.bits == 0 && weights.has_groups_of_multiple(run) &&
         (!args.has_integer_input() ||
          (qtype.is_integer() &&
           (args.input_block == weights.columns || args.input_block % kRun == 0)));
}

using LinearPlanner = LinearPlan(const LinearArgs&);

// For the instruction set in use.
LinearPlanner plan_linear;

LinearPlanner plan_linear_portable;
#ifdef __x86_64__
LinearPlanner plan_linear_avx2, plan_linear_vnni;
#endif
#ifdef __aarch64__
LinearPlanner plan_linear_dotprod;
#endif

}  // namespace torchq::cpu
