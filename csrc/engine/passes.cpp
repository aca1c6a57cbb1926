#include "engine/passes.h"

#include <numeric>

namespace torchq::cpu {
namespace {

constexpr int64_t kMostTokensInPass = 384;
// Less than this would spend too much of its time on reading the weights.
constexpr int64_t kLeastElementsInPass = 400'000, kLeastRowsInPass = 512;

template <class... Kinds>
bool is_any_of(const Step& step) {
  return (std::holds_alternative<Kinds>(step.kind) || ...);
}

// Whether no token's result depends on a later token of the run.
bool can_stream(const Step& step, const Shape& shape, const Run& run) {
  if (const auto* attention = std::get_if<steps::Attention>(&step.kind)) {
    if (!attention->cache) return false;
    const int64_t keys = run.numbers[attention->end_key] - run.numbers[attention->first_key];
    return step.inputs.size() == 1 || shape.pixels() == 1 ||
           (attention->scoring.is_causal && keys >= shape.pixels()) ||
           (attention->mask && run.masks[*attention->mask].is_causal(shape.pixels()));
  }
  if (const auto* convolution = std::get_if<steps::ShortConvolution>(&step.kind))
    return convolution->state.has_value();
  return is_any_of<steps::DeltaRule, steps::StateSpace>(step) || takes_rows_alone(step, shape);
}

}  // namespace

bool takes_rows_alone(const Step& step, const Shape& shape) {
  if (const auto* product = std::get_if<steps::Product>(&step.kind))
    return shape.pixels() == 1 && product->window.is_identity();
  return shape.pixels() == 1 &&
         is_any_of<steps::Rows, steps::LookUp, steps::Round, steps::RoundBlocks, steps::Linear,
                   steps::FloatLinear, steps::Experts>(step);
}

Passes::Passes(std::span<const Step> all, const Run& run) {
  const int64_t rows = shape_of(all[0].extent, run.numbers).rows();
  bool has_sequences = false;
  for (const Step& step : all) {
    const Shape shape = shape_of(step.extent, run.numbers);
    units = std::gcd(units, shape.samples);
    has_sequences |= shape.pixels() > 1 || is_any_of<steps::Attention>(step);
    streams = streams && shape.rows() == rows && can_stream(step, shape, run);
    for (const ChainInput& input : step.source.inputs) {
      if (!input.divisor_and_modulus || input.value < std::ssize(run.inputs)) continue;
      // Every pass would need all the rows of a value that repeats.
      const auto [divisor, modulus] = *input.divisor_and_modulus;
      if (run.numbers[divisor] * run.numbers[modulus] != shape.rows()) units = 1, streams = false;
    }
  }
  if ((streams = streams && has_sequences)) {
    units = rows, count = ceil_div(rows, kMostTokensInPass);
    return;
  }
  for (const Value& input : run.inputs) {
    count = greater(
        count, lesser(input.elements() / kLeastElementsInPass, input.rows() / kLeastRowsInPass));
  }
  count = lesser(count, units);
}

}  // namespace torchq::cpu
