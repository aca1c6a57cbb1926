// Viterbi's search for the codes of core/rotated.h whose levels are nearest to some targets.
//
// A *state* holds u(1) to u(4), from its lowest bit up, so a code's lowest bit and the state are
// five bits: a *branch*. A branch allows a quarter of the levels, its *subset*.
#pragma once

#include "core/rotated.h"
#include "core/searches.h"

namespace torchq {

// The lowest bit of a branch's indices, and whether its levels are negated.
template <class B>
TORCHQ_INLINE B parity_of(B branch) {
  return (branch ^ branch >> 1 ^ branch >> 4) & 1;
}

template <class B>
TORCHQ_INLINE B negates(B branch) {
  return branch >> 2 & 1;
}

// Returns a bit for each state: whether the best path to it comes from the upper half of the
// states.
template <class V>
TORCHQ_INLINE BitsOf<V> advance_paths(const TrellisArgs& args, V target,
                                      V (&costs)[kTrellisStates]) {
  V errors[2][2];
  TORCHQ_UNROLL
  for (int subset = 0; subset < 4; ++subset) {
    const V x = subset & 2 ? -target : target;
    V error = V{} + __FLT_MAX__;
    for (int i = subset & 1; i < args.count; i += 2)
      error = lesser(error, magnitude_of(x - args.table[i]));
    errors[subset >> 1][subset & 1] = error * error;
  }
  V next[kTrellisStates];
  BitsOf<V> choices{};
  TORCHQ_UNROLL
  for (int state = 0; state < kTrellisStates; ++state) {
    const int other = state + kTrellisStates;
    const V lower = costs[state >> 1] + errors[negates(state)][parity_of(state)];
    const V upper = costs[other >> 1] + errors[negates(other)][parity_of(other)];
    next[state] = lesser(lower, upper);
    choices = upper < lower ? choices | 1 << state : choices;
  }
  TORCHQ_UNROLL
  for (int state = 0; state < kTrellisStates; ++state) costs[state] = next[state];
  return choices;
}

template <class Rows>
TORCHQ_INLINE void search_trellis_of(const TrellisArgs& args, Rows rows) {
  using V = typename Rows::Value;
  using B = BitsOf<V>;
  V costs[kTrellisStates];
  B choices[kMostTrellisSteps], state = rows.read(args.states);
  for (int s = 0; s < kTrellisStates; ++s)
    costs[s] = state == s ? V{} : V{} + bit_cast<float>(0x7f800000u);
  for (int step = 0; step < args.steps; ++step)
    choices[step] = advance_paths(args, rows.read(args.targets + step * args.rows), costs);

  V best = costs[0];
  state = B{};
  for (int s = 1; s < kTrellisStates; ++s)
    state = costs[s] < best ? B{} + s : state, best = lesser(best, costs[s]);
  for (int step = args.steps; step-- > 0;) {
    if (step + 1 == args.kept) rows.write(args.states, state);
    const B branch = state | (choices[step] >> state & 1) * kTrellisStates;
    state = branch >> 1;
    if (step >= args.kept) continue;
    const auto is_odd = parity_of(branch) != 0;
    const V sign = negates(branch) != 0 ? V{} - 1 : V{} + 1;
    const V x = rows.read(args.targets + step * args.rows) * sign;
    V level = is_odd ? V{} + args.table[1] : V{} + args.table[0];
    B code = branch & 1;
    for (int i = 2; i < args.count; i += 2) {
      const V higher = is_odd ? V{} + args.table[i + 1] : V{} + args.table[i];
      const auto is_nearer = 2 * x > level + higher;
      level = is_nearer ? higher : level, code = is_nearer ? code + 2 : code;
    }
    rows.write(args.codes + step * args.rows, code);
    rows.write(args.levels + step * args.rows, level * sign);
  }
}

}  // namespace torchq
