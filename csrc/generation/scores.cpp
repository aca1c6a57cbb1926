#include "generation/scores.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/require.h"
#include "kernels/cpu/layers.h"
#include "kernels/registry.h"

namespace torchq::cpu {
namespace {

float ranked(float score) { return score == score ? score : __builtin_inff(); }

bool ranks_higher(const Candidate& a, const Candidate& b) {
  return a.score != b.score ? a.score > b.score : a.token < b.token;
}

// Returns the item at which the running sum of the weights passes `target`, and leaves in that what
// was still missing before it. Rounding can't lead to an item with no weight.
template <class Weight>
int64_t passing(int64_t count, Weight weight, double& target) {
  int64_t found = 0;
  double missing = target;
  for (int64_t i = 0; i < count && missing >= 0; ++i) {
    const double each = weight(i);
    if (each > 0) found = i, target = missing, missing -= each;
  }
  return found;
}

}  // namespace

void Scores::set(int64_t token, float score) {
  if (0 <= token && token < size()) values_[token] = score;
}

void Scores::rule_out_all() { std::ranges::fill(values_, kRuledOut); }

void Scores::divide(float divisor) {
  layer_kernels().scores.rescale(values_.data(), size(), 0, divisor);
}

void Scores::to_log_probabilities() {
  const Distribution all = distribution();
  for (const float shift : {all.greatest, static_cast<float>(std::log(all.total))})
    layer_kernels().scores.rescale(values_.data(), size(), shift, 1);
}

std::vector<float> Scores::peaks() const {
  std::vector<float> found(ceil_div(size(), kScoresInBlock));
  layer_kernels().scores.find_peaks(values_.data(), size(), found.data());
  return found;
}

Scores::Distribution Scores::distribution() const {
  std::vector<float> blocks = peaks();
  const float greatest = std::ranges::max(blocks);
  layer_kernels().scores.find_masses(values_.data(), size(), greatest, blocks.data());
  const double total = std::accumulate(blocks.begin(), blocks.end(), 0.0);
  return {greatest, std::move(blocks), total};
}

std::span<float> Scores::block(int64_t index) const {
  const int64_t first = index * kScoresInBlock;
  return values_.subspan(first, lesser<int64_t>(size() - first, kScoresInBlock));
}

std::vector<Candidate> Scores::at_least(float least, std::span<const float> peaks) const {
  std::vector<Candidate> found;
  for (size_t index = 0; index < peaks.size(); ++index) {
    if (peaks[index] < least) continue;
    for (const float& score : block(index)) {
      if (!(score < least))
        found.push_back({ranked(score), static_cast<int32_t>(&score - &values_[0])});
    }
  }
  return found;
}

std::vector<Candidate> Scores::best(int64_t count) const {
  count = lesser(count, size());
  // That many blocks have a score as high as the last of the highest peaks.
  const std::vector<float> all = peaks();
  float least = kRuledOut;
  if (count <= std::ssize(all)) {
    std::vector<float> sorted = all;
    std::ranges::nth_element(sorted, sorted.begin() + count - 1, std::greater{});
    least = sorted[count - 1];
  }
  std::vector<Candidate> found = at_least(greater(least, -__FLT_MAX__), all);
  if (std::ssize(found) < count) found = at_least(kRuledOut, all);
  std::ranges::nth_element(found, found.begin() + count - 1, ranks_higher);
  std::erase_if(found,
                [last = found[count - 1].score](Candidate each) { return each.score < last; });
  std::ranges::sort(found, ranks_higher);
  return found;
}

void Scores::keep(std::span<const Candidate> kept) {
  rule_out_all();
  for (const Candidate& each : kept) values_[each.token] = each.score;
}

void Scores::keep_best(int64_t least) {
  const std::vector<float> all = peaks();
  const auto is_open = [](float peak) { return peak > kRuledOut; };
  if (least < size() && std::ranges::any_of(all, is_open)) keep(best(least));
}

void Scores::keep_mass(double probability, int64_t least) {
  const Distribution all = distribution();
  if (!std::isfinite(all.greatest)) return;
  const std::vector<float> blocks = peaks();
  const auto mass_of = [&](const Candidate& each) { return std::exp(each.score - all.greatest); };
  const auto mass_in = [&](auto begin, auto end) {
    return std::transform_reduce(begin, end, 0.0, std::plus{}, mass_of);
  };
  // Most of the mass is usually near the best score, so the search widens from there.
  double missing = probability * all.total;
  std::vector<Candidate> found;
  for (const float depth : {3.0f, 5.0f, 7.0f, 10.0f, 14.0f, __builtin_inff()}) {
    found = at_least(greater(all.greatest - depth, -__FLT_MAX__), blocks);
    if (mass_in(found.begin(), found.end()) >= missing) break;
  }
  // Halving finds the last token that is needed sooner than sorting would.
  auto begin = found.begin();
  for (auto end = found.end(); end - begin > 1;) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, ranks_higher);
    const double mass = mass_in(begin, middle);
    mass >= missing ? void(end = middle) : void((missing -= mass, begin = middle));
  }
  found.erase(begin + 1, found.end());
  if (std::ssize(found) < least) found = best(least), found.resize(lesser(least, size()));
  keep(found);
}

void Scores::keep_share_of_best(double share, int64_t least) {
  const std::vector<float> all = peaks();
  const float greatest = std::ranges::max(all);
  if (!std::isfinite(greatest) || share == 0) return;
  std::vector<Candidate> found = at_least(greatest + std::log(share), all);
  if (std::ssize(found) < least) found = best(least), found.resize(lesser(least, size()));
  keep(found);
}

int64_t Scores::first_of_best() const {
  const std::vector<float> all = peaks();
  const auto peak = std::ranges::max_element(all);
  const std::span<float> found = block(peak - all.begin());
  return std::ranges::find(found, *peak, ranked) - values_.begin();
}

int64_t Scores::draw(double uniform) const {
  const Distribution all = distribution();
  require(std::isfinite(all.greatest),
          "no token can be drawn, since the scores have NaN or infinity, or rule out every token");
  double target = uniform * all.total;
  const int64_t index =
      passing(all.masses.size(), [&](int64_t i) { return all.masses[i]; }, target);
  const std::span<float> found = block(index);
  const auto mass_of = [&](int64_t i) { return std::exp(found[i] - all.greatest); };
  return index * kScoresInBlock + passing(found.size(), mass_of, target);
}

double Scores::probability_of(int64_t token) const {
  const Distribution all = distribution();
  return std::exp(values_[token] - all.greatest) / all.total;
}

}  // namespace torchq::cpu
