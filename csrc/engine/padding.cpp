#include "engine/padding.h"

#include <numeric>

#include "engine/passes.h"

namespace torchq::cpu {

std::optional<Padding> Padding::find(std::span<const Step> all, std::span<const int> gates,
                                     const Run& run) {
  std::optional<Shape> sequences;
  std::vector<int> masks;
  const int64_t rows = shape_of(all[0].extent, run.numbers).rows();
  for (const Step& step : all) {
    const Shape shape = shape_of(step.extent, run.numbers);
    if (shape.rows() != rows) return {};
    if (const auto* attention = std::get_if<steps::Attention>(&step.kind)) {
      if (attention->cache || !attention->mask || shape != sequences.value_or(shape) ||
          run.numbers[attention->end_key] != shape.pixels()) {
        return {};
      }
      sequences = shape;
      if (std::ranges::count(masks, *attention->mask) == 0) masks.push_back(*attention->mask);
    } else if (!takes_rows_alone(step, shape)) {
      return {};
    }
    for (const ChainInput& input : step.source.inputs) {
      if (input.divisor_and_modulus && input.value >= std::ssize(run.inputs)) return {};
    }
  }
  const auto fits = [&](int gate) { return run.inputs.at(gate).rows() == rows; };
  if (!sequences || !std::ranges::all_of(gates, fits)) return {};

  Padding padding{sequences->pixels(), std::vector<int64_t>(sequences->samples, 1)};
  for (int64_t sequence = 0; sequence < sequences->samples; ++sequence) {
    int64_t& length = padding.lengths[sequence];
    for (const int mask : masks) length = greater(length, run.masks[mask].end_of_keys(sequence));
    length = lesser(length, padding.tokens);
    for (const int gate : gates) {
      const Value& values = run.inputs[gate];
      const float* const first = values.floats(sequence * padding.tokens);
      int64_t count = padding.tokens * values.channels;
      while (count > length * values.channels && first[count - 1] == 0) --count;
      length = ceil_div(count, values.channels);
    }
  }
  const int64_t kept = std::reduce(padding.lengths.begin(), padding.lengths.end());
  return kept < rows ? std::optional(std::move(padding)) : std::nullopt;
}

std::vector<int64_t> Padding::rows_of(int64_t sequence, int64_t end) const {
  std::vector<int64_t> places;
  for (; sequence < end; ++sequence) {
    for (int64_t token = 0; token < lengths[sequence]; ++token)
      places.push_back(sequence * tokens + token);
  }
  return places;
}

void add_scattering(Schedule& schedule, std::span<const int64_t> places, int64_t last,
                    const Value& some, float* all) {
  schedule.add(places.size(), some.elements(), 0, [=](int64_t row, int64_t end, Worker&) {
    for (; row < end; ++row) {
      const int64_t next = row + 1 < std::ssize(places) ? places[row + 1] : last;
      float* const after =
          std::copy_n(some.floats(row), some.channels, all + places[row] * some.channels);
      std::fill(after, all + next * some.channels, 0.0f);
    }
  });
}

}  // namespace torchq::cpu
