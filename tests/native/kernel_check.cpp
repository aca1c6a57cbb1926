// Runs the CPU kernels of each instruction set that this processor has against the plain formulas.
#include <algorithm>
#include <array>
#include <cmath>

#include "check.h"
#include "core/half.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/registry.h"

using namespace torchq;
using namespace torchq::cpu;

void check(const Example& example, std::mt19937& random) {
  const int64_t count = example.elements();
  const QType& qtype = kQTypes[random() % 2 * 2];
  std::vector<uint16_t> halves(count);
  std::vector<float> x(count), scale(example.blocks), magnitude(example.blocks);
  for (int64_t i = 0; i < count; ++i) {
    halves[i] = to_float16<uint32_t>(std::normal_distribution<float>()(random));
    x[i] = from_float16<float>(uint32_t{halves[i]});
    magnitude[example.block_of[i]] = std::max(magnitude[example.block_of[i]], std::abs(x[i]));
  }
  const Array input = random() % 2 ? Array{x.data()} : Array{halves.data(), Dtype::F16};
  std::vector<int8_t> codes(count), unpacked(count);
  std::vector<uint8_t> packed(count);
  std::vector<float> decoded(count), fake(count), grad(count);
  const Tiling tiling(example.layout, Tiling::Split::Never);
  Parameters parameters{qtype, false, Parameter::per_block({scale.data()})};
  const Array code_array{codes.data(), Dtype::I8};

  kernels().choose({{{Op::Quantize, parameters, input, {}, {}}, tiling}, true, {}}, 0,
                   tiling.tasks());
  for (int64_t b = 0; b < example.blocks; ++b) {
    CHECK(scale[b] == (magnitude[b] == 0 ? 1 : magnitude[b] / qtype.qmax()));
    scale[b] *= 0.7f;
  }

  parameters.zero_point = Parameter::number(3);
  const auto map = [&](Op op, Array from, Array to, Packing packing) {
    kernels().map({{op, parameters, from, to, packing}, tiling}, 0, tiling.tasks());
  };
  map(Op::Quantize, input, code_array, {});
  map(Op::Dequantize, code_array, {decoded.data()}, {});
  map(Op::FakeQuantize, {x.data()}, {fake.data()}, {});
  kernels().backward(
      {{Op::FakeQuantize, parameters, {x.data()}, {x.data()}, {grad.data()}, {}, {}}, tiling}, 0,
      tiling.tasks());
  for (int64_t i = 0; i < count; ++i) {
    const float step = scale[example.block_of[i]], unclamped = std::nearbyint(x[i] / step) + 3;
    const float code = std::clamp<float>(unclamped, qtype.qmin(), qtype.qmax());
    CHECK(codes[i] == code && decoded[i] == (code - 3) * step && fake[i] == decoded[i]);
    CHECK(grad[i] == (code == unclamped ? x[i] : 0));
  }
  if (qtype.bits == 8) return;
  map(Op::Quantize, input, {packed.data(), Dtype::U8}, {count, count});
  kernels().pack(
      {true, qtype, {count, count}, packed.data(), reinterpret_cast<uint8_t*>(unpacked.data())}, 0,
      count);
  CHECK(unpacked == codes);
}

// Each 4-bit code must name a nearest level, as the table gives them.
void check_levels(const Example& example, std::mt19937& random) {
  const int64_t count = example.elements();
  const QType qtype = random() % 2 ? floating("", kE2M1, kE2M1Table) : tabulated("", kNf4Table);
  const float* levels = kLevelTables.at[qtype.table].level;
  std::vector<float> x(count), decoded(count), scale(example.blocks);
  for (float& value : x) value = std::normal_distribution<float>()(random);
  for (float& value : scale) value = 1.0f / (1 << random() % 3);
  std::vector<uint8_t> codes(count);
  const Tiling tiling(example.layout);
  const Parameters parameters{qtype, false, Parameter::per_block({scale.data()})};
  const Array code_array{codes.data(), Dtype::U8};
  kernels().map({{Op::Quantize, parameters, {x.data()}, code_array, {}}, tiling}, 0,
                tiling.tasks());
  kernels().map({{Op::Dequantize, parameters, code_array, {decoded.data()}, {}}, tiling}, 0,
                tiling.tasks());
  for (int64_t i = 0; i < count; ++i) {
    const float step = scale[example.block_of[i]];
    CHECK(codes[i] < 16 && decoded[i] == levels[codes[i]] * step);
    for (int code = 0; code < 16; ++code) {
      CHECK(std::abs(decoded[i] - x[i]) <= std::abs(levels[code] * step - x[i]) + 1e-7f);
    }
  }
}

// Every dtype and special value, against the portable kernels, which the Python tests check.
void check_against_portable(const Example& example, std::mt19937& random) {
  const int64_t count = example.elements();
  const QType& qtype = kQTypes[random() % 11];
  const Dtype dtype = std::array{Dtype::F32, Dtype::F16, Dtype::BF16}[random() % 3];
  const size_t bytes = count * element_size(dtype);
  std::vector<uint32_t> x(count);
  for (uint32_t& bits : x) bits = random();
  std::vector<float> scale(example.blocks);
  for (float& value : scale) value = std::exp(std::normal_distribution<float>(0, 3)(random));
  const Tiling tiling(example.layout);
  Parameters parameters{qtype, false, Parameter::per_block({scale.data()})};
  if (qtype.is_integer()) parameters.zero_point = Parameter::number(3);
  const auto run = [&](const Kernels& set, Op op, Array input, Dtype result) {
    std::vector<uint32_t> output(count);
    set.map({{op, parameters, input, {output.data(), result}, {}}, tiling}, 0, tiling.tasks());
    return output;
  };
  auto codes = run(kPortableKernels, Op::Quantize, {x.data(), dtype}, qtype.storage());
  CHECK(run(kernels(), Op::Quantize, {x.data(), dtype}, qtype.storage()) == codes);
  const Array stored{codes.data(), qtype.storage()};
  const auto expected = run(kPortableKernels, Op::Dequantize, stored, dtype);
  const auto actual = run(kernels(), Op::Dequantize, stored, dtype);
  const auto element = [&](const std::vector<uint32_t>& values, size_t at) {
    uint32_t bits = 0;
    memcpy(&bits, reinterpret_cast<const char*>(values.data()) + at, dtype == Dtype::F32 ? 4 : 2);
    const float value = dtype == Dtype::F16 ? from_float16<float>(bits)
                                            : bit_cast<float>(bits << (dtype == Dtype::BF16) * 16);
    return value == value ? bits : ~0u;
  };
  for (size_t at = 0; at < bytes; at += element_size(dtype)) {
    CHECK(element(actual, at) == element(expected, at));
  }
}

int main() {
  std::mt19937 random;
  for (const std::string& isa : supported_isas()) {
    use_isa(isa);
    for (int i = 0; i < 150; ++i) check(Example(random), random);
    for (int i = 0; i < 30; ++i) check_levels(Example(random), random);
    for (int i = 0; i < 150 && isa != "portable"; ++i)
      check_against_portable(Example(random), random);
    puts(isa.c_str());
  }
}
