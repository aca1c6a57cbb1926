// Runs the kernels of convolutions and fused layers, for each instruction set that this processor
// has, against plain loops.
#include <algorithm>
#include <cmath>

#include "check.h"
#include "kernels/cpu/matmul.h"
#include "kernels/registry.h"

using namespace torchq;
using namespace torchq::cpu;

std::mt19937 random_bits;

int below(int count) { return random_bits() % count; }

// Aligned, with the slack that kernels may use.
template <class T>
struct Buffer {
  explicit Buffer(int64_t count) : blocks((count * sizeof(T) + kSlack) / 64 + 1) {}

  // Whole numbers from `low`, of which there are `choices`.
  Buffer(int64_t count, int low, int choices) : Buffer(count) {
    std::generate_n(data(), count, [&] { return static_cast<T>(low + below(choices)); });
  }

  T* data() { return reinterpret_cast<T*>(blocks.data()); }
  T& operator[](int64_t index) { return data()[index]; }

  struct alignas(64) Block {
    uint8_t bytes[64];
  };
  std::vector<Block> blocks;
};

bool is_near(double actual, double expected, double size) {
  return std::abs(actual - expected) <= 1e-5 * (std::abs(expected) + size);
}

// Exact for whole numbers up to 256.
BFloat16 narrowed(float x) { return bit_cast<BFloat16>(uint16_t(bit_cast<uint32_t>(x) >> 16)); }
float widened(BFloat16 x) { return bit_cast<float>(uint32_t{bit_cast<uint16_t>(x)} << 16); }

// From -size to size, with no slack, so that a sanitizer sees any reach beyond them.
std::vector<float> random_floats(int64_t count, float size = 1) {
  std::vector<float> values(count);
  for (float& each : values) each = size * (below(2001) - 1000) / 1000;
  return values;
}

Sweep random_sweep() {
  Sweep sweep{1 + below(5), 1 + below(2), below(3), 1 + below(2)};
  sweep.inputs = sweep.reach() + below(9);
  sweep.outputs = (sweep.inputs + 2 * sweep.padding - sweep.reach()) / sweep.stride + 1;
  return sweep;
}

// An image that has been rounded from planes of floats, all of which lie on its grid.
struct Image {
  Image() : planes(pixels * channels, -zero_point, 256), codes(pixels * channels) {
    CHECK(!layer_kernels().round_planes(planes.data(), pixels, channels, pixels, {1, zero_point},
                                        codes.data()));
  }

  float at(int64_t window, int64_t tap, int64_t channel, float padding = 0) {
    const int64_t y = down.start(window / across.outputs) + tap / across.size * down.dilation;
    const int64_t x = across.start(window % across.outputs) + tap % across.size * across.dilation;
    const bool is_inside = 0 <= y && y < down.inputs && 0 <= x && x < across.inputs;
    return is_inside ? planes[channel * pixels + y * across.inputs + x] : padding;
  }

  Windows windows() { return {{codes.data(), Dtype::U8}, down, across, channels, zero_point}; }

  const Sweep down = random_sweep(), across = random_sweep();
  const int64_t channels = 1 + below(40), pixels = down.inputs * across.inputs;
  const int32_t zero_point = below(256);
  Buffer<float> planes;
  Buffer<uint8_t> codes;
};

// Packs a panel of filters, and gives multiply(job) all of the job but its input.
template <class Multiply>
void with_panel(Buffer<int8_t>& filters, int outputs, int64_t channels, int64_t taps,
                PackedFor kind, Multiply multiply) {
  const int64_t columns = channels * taps;
  Buffer<uint8_t> panel(64 * round_up(columns, 4)), scratch(pack_scratch_bytes(channels, taps));
  Buffer<int32_t> sums(64);
  product_kernels().pack({filters.data(), outputs, channels, taps, kind, panel.data(), sums.data()},
                         scratch.data());
  Buffer<int8_t> unpacked(outputs * columns);
  product_kernels().unpack(
      {unpacked.data(), outputs, channels, taps, kind, panel.data(), sums.data()});
  CHECK(std::equal(filters.data(), filters.data() + outputs * columns, unpacked.data()));
  PanelJob job{nullptr, panel.data(), 0, outputs, columns, kind};
  job.sums = sums.data();
  multiply(job);
}

void check_convolution(Image& image) {
  const int count = image.windows().count(), outputs = 1 + below(product_kernels().panel_outputs);
  const int64_t taps = image.windows().taps(), channels = image.channels, columns = taps * channels;
  Buffer<int8_t> filters(outputs * columns, -128, 256);
  Buffer<uint8_t> patches(count * columns), adapted(2 * count * columns),
      reordered(count * columns);
  Buffer<float> results(count * outputs);
  layer_kernels().gather(image.windows(), 0, channels, 0, count, patches.data());
  layer_kernels().to_stored_order(patches.data(), count, taps, channels, reordered.data());
  with_panel(filters, outputs, channels, taps, PackedFor::Codes, [&](PanelJob job) {
    job.input = product_kernels().adapt(patches.data(), count * columns, job.kind, adapted.data());
    job.rows = count, job.zero_point = image.zero_point;
    Epilogue epilogue;
    epilogue.output = {results.data()}, epilogue.column_stride = count;
    if (count == 1) epilogue.row_stride = outputs;
    product_kernels().multiply_panel(job, epilogue);
  });
  for (int window = 0; window < count; ++window) {
    std::vector<double> sums(outputs);
    for (int64_t column = 0; column < columns; ++column) {
      const float value = image.at(window, column % taps, column / taps);
      CHECK(reordered[window * columns + column] == value + image.zero_point);
      for (int o = 0; o < outputs; ++o) sums[o] += value * filters[o * columns + column];
    }
    for (int o = 0; o < outputs; ++o)
      CHECK(results[o * count + window] == static_cast<float>(sums[o]));
  }
}

void check_depthwise_and_pool(Image& image) {
  const int64_t count = image.windows().count(), taps = image.windows().taps(),
                channels = image.channels;
  Buffer<float> filters(taps * channels, -1, 3);
  Buffer<uint8_t> results(count * channels), pooled(count * channels);
  Buffer<BFloat16> residual(count * channels), wide(count * channels);
  for (int64_t i = 0; i < count * channels; ++i) residual[i] = narrowed(below(256) - 7);
  Epilogue epilogue;
  epilogue.output = {results.data(), Dtype::U8}, epilogue.output_affine = {4, 100};
  epilogue.residual = {residual.data(), Dtype::BF16}, epilogue.residual_scale = 0.5;
  if (below(2)) epilogue.wide = wide.data();
  epilogue.row_stride = channels, epilogue.low = epilogue.wide ? -600 : -300;
  layer_kernels().depthwise(image.windows(), filters.data(), epilogue, 0, count);
  layer_kernels().max_pool(image.windows(), {pooled.data(), Dtype::U8}, 0, count);
  for (int64_t i = 0; i < count * channels; ++i) {
    float sum = widened(residual[i]) * 0.5f, greatest = -image.zero_point;
    for (int64_t tap = 0; tap < taps; ++tap) {
      sum += image.at(i / channels, tap, i % channels) * filters[tap * channels + i % channels];
      greatest = std::max(greatest, image.at(i / channels, tap, i % channels, greatest));
    }
    const float steps = std::max(sum, epilogue.low) / 4;
    CHECK(results[i] == std::clamp(std::nearbyint(steps + 100), 0.0f, 255.0f));
    CHECK(!epilogue.wide || std::abs(widened(wide[i]) - steps) <= std::abs(steps) / 256);
    CHECK(pooled[i] == greatest + image.zero_point);
  }
}

// A norm, the rounding of its result in blocks, and their product with a GELU after it.
void check_linear_layer() {
  const int rows = 1 + below(20), outputs = 1 + below(product_kernels().panel_outputs);
  const int64_t columns = 2 + below(300), block = lesser<int64_t>(32 << below(2), columns),
                blocks = ceil_div(columns, block);
  Buffer<float> input(rows * columns, -50, 200), normal(rows * columns), scales(rows * blocks),
      row_sums(rows), results(rows * outputs);
  Buffer<int8_t> codes(rows * columns), weights(outputs * columns, -128, 256);
  Buffer<uint8_t> adapted(2 * rows * columns);
  float one = 1, zero = 0;
  layer_kernels().run_row_op({RowOp::LayerNorm,
                              rows,
                              1,
                              int(columns),
                              1,
                              1e-5,
                              {},
                              {normal.data(), columns, 0, false},
                              {input.data(), columns, 0, false},
                              {&one, 0, 0, true},
                              {&zero, 0, 0, true}});
  layer_kernels().round_blocks(
      {normal.data(), columns, block, codes.data(), scales.data(), row_sums.data()}, 0, rows);
  with_panel(weights, outputs, columns, 1, PackedFor::Blocks, [&](PanelJob job) {
    job.input = product_kernels().adapt(reinterpret_cast<uint8_t*>(codes.data()), rows * columns,
                                        job.kind, adapted.data());
    job.rows = rows, job.block = block, job.scales = scales.data(), job.row_sums = row_sums.data();
    Epilogue epilogue;
    epilogue.output = {results.data()}, epilogue.row_stride = outputs;
    epilogue.factor = 0x1p-9, epilogue.activation = Activation::Gelu;
    product_kernels().multiply_panel(job, epilogue);
  });
  for (int r = 0; r < rows; ++r) {
    double mean = 0, square = 0;
    for (int64_t c = 0; c < columns; ++c)
      mean += input[r * columns + c] / double(columns),
          square += std::pow(input[r * columns + c], 2) / columns;
    std::vector<double> sums(outputs);
    for (int64_t c = 0, i = r * columns; c < columns; ++c, ++i) {
      const float scale = scales[r * blocks + c / block];
      CHECK(is_near(normal[i], (input[i] - mean) / std::sqrt(square - mean * mean + 1e-5), 1));
      CHECK(codes[i] == std::nearbyint(normal[i] / scale));
      for (int o = 0; o < outputs; ++o)
        sums[o] += 0x1p-9 * scale * codes[i] * weights[o * columns + c];
    }
    for (int o = 0; o < outputs; ++o)
      CHECK(is_near(results[r * outputs + o], sums[o] * std::erfc(-sums[o] / std::sqrt(2)) / 2, 1));
  }
}

// Some rows of groups, with gaps between the groups that no op may write to.
struct Groups {
  Groups(int rows, int groups, int count, bool repeats = false)
      : values(random_floats(rows * groups * (count + 1) - 1, 4)),
        operand{values.data(), groups * (count + 1), count + 1, repeats} {}

  float& at(int group, int i) {
    return values[group * operand.group_stride + i * !operand.repeats];
  }

  std::vector<float> values;
  const RowOperand operand;
};

double elementwise(RowOp op, double a, double b, double c) {
  // clang-format off
  switch (op) {
    case RowOp::Abs: return std::abs(a);
    case RowOp::Exp: return std::exp(a);
    case RowOp::Log: return std::log(a);
    case RowOp::Sqrt: return std::sqrt(a);
    case RowOp::Rsqrt: return 1 / std::sqrt(a);
    case RowOp::Tanh: return std::tanh(a);
    case RowOp::Sigmoid: return 1 / (1 + std::exp(-a));
    case RowOp::Softplus: return std::log1p(std::exp(a));
    case RowOp::Erf: return std::erf(a);
    case RowOp::Gelu: return a * std::erfc(-a / std::sqrt(2)) / 2;
    case RowOp::GeluTanh: return a * (1 + std::tanh(0.7978845608 * (a + 0.044715 * a * a * a))) / 2;
    case RowOp::Silu: return a / (1 + std::exp(-a));
    case RowOp::Hardswish: return a * std::clamp(a + 3, 0.0, 6.0) / 6;
    case RowOp::Add: return a + b;
    case RowOp::Sub: return a - b;
    case RowOp::Mul: return a * b;
    case RowOp::Div: return a / b;
    case RowOp::Min: return std::min(a, b);
    case RowOp::Max: return std::max(a, b);
    case RowOp::Less: return a < b;
    case RowOp::LessEqual: return a <= b;
    case RowOp::Equal: return a == b;
    case RowOp::MulAdd: return a * b + c;
    case RowOp::Where: return a != 0 ? b : c;
    default: CHECK(op == RowOp::Copy); return a;
  }
  // clang-format on
}

void check_elementwise_op(RowOp op) {
  const int rows = 1 + below(3), groups = 1 + below(3), count = 1 + below(70);
  Groups a(rows, groups, count, below(4) == 0), b(rows, groups, count, below(2)),
      c(rows, groups, count, below(2)), result(rows, groups, count);
  a.values[0] = 0, b.values.back() = a.values.back();
  std::vector<float> expected = result.values;
  layer_kernels().run_row_op(
      {op, rows, groups, count, 1, 0, {}, result.operand, a.operand, b.operand, c.operand});
  for (int group = 0; group < rows * groups; ++group) {
    for (int i = 0; i < count; ++i) {
      expected[group * (count + 1) + i] =
          elementwise(op, a.at(group, i), b.at(group, i), c.at(group, i));
    }
  }
  for (size_t i = 0; i < expected.size(); ++i) {
    const float actual = result.values[i];
    CHECK(std::isfinite(expected[i]) ? is_near(actual, expected[i], 1)
          : std::isnan(expected[i])  ? std::isnan(actual)
                                     : actual == expected[i]);
  }
}

void check_reductions() {
  const int rows = 1 + below(3), groups = 1 + below(3), count = 1 + below(150);
  const int wanted = 1 + below(lesser(count, 8));
  Groups a(rows, groups, count), sums(rows, groups, 1), squares(rows, groups, 1),
      greatest(rows, groups, 1), places(rows, groups, wanted), best(rows, groups, wanted),
      scattered(rows, groups, count), found(rows, groups, 5);
  std::vector<float> table = random_floats(count * 5);
  const auto run = [&](RowOp op, int size, int limit, Groups& result, Groups& first) {
    layer_kernels().run_row_op({op,
                                rows,
                                groups,
                                size,
                                limit,
                                0.5,
                                {table.data()},
                                result.operand,
                                first.operand,
                                places.operand,
                                {}});
  };
  run(RowOp::Sum, count, 1, sums, a), run(RowOp::SumSquares, count, 1, squares, a);
  run(RowOp::Greatest, count, 1, greatest, a), run(RowOp::TopK, count, wanted, places, a);
  run(RowOp::Gather, wanted, count, best, a), run(RowOp::Scatter, wanted, count, scattered, best);
  run(RowOp::LookUp, 5, count, found, places);
  for (int group = 0; group < rows * groups; ++group) {
    double sum = 0, square = 0;
    std::vector<int> order;
    for (int i = 0; i < count; ++i)
      sum += a.at(group, i), square += std::pow(a.at(group, i), 2), order.push_back(i);
    std::stable_sort(order.begin(), order.end(),
                     [&](int i, int j) { return a.at(group, i) > a.at(group, j); });
    CHECK(is_near(sums.at(group, 0), sum / 2, 10) && is_near(squares.at(group, 0), square / 2, 1));
    CHECK(greatest.at(group, 0) == a.at(group, order[0]));
    for (int i = 0; i < wanted; ++i) {
      CHECK(places.at(group, i) == order[i] && best.at(group, i) == a.at(group, order[i]));
      CHECK(scattered.at(group, order[i]) == best.at(group, i));
    }
    for (int i = 0; i < 5; ++i) CHECK(found.at(group, i) == table[order[0] * 5 + i]);
  }
}

void check_float_linear() {
  const int64_t rows = 1 + below(9), outputs = 1 + below(11), columns = 1 + below(70);
  std::vector<float> input = random_floats(rows * columns), bias = random_floats(outputs),
                     weights(outputs * columns), results(rows * outputs);
  std::vector<BFloat16> narrow;
  for (float& each : weights) narrow.push_back(narrowed(each = below(19) - 9));
  const Array given = below(2) ? Array{weights.data()} : Array{narrow.data(), Dtype::BF16};
  const bool has_bias = below(2);
  layer_kernels().float_linear({input.data(),
                                given,
                                {has_bias ? bias.data() : nullptr},
                                results.data(),
                                rows,
                                outputs,
                                columns,
                                outputs});
  for (int64_t i = 0; i < rows * outputs; ++i) {
    double sum = has_bias ? bias[i % outputs] : 0;
    for (int64_t c = 0; c < columns; ++c)
      sum += input[i / outputs * columns + c] * weights[i % outputs * columns + c];
    CHECK(is_near(results[i], sum, 10));
  }
}

// A line of random floats for each token.
struct Tokens {
  Tokens(int64_t tokens, int64_t width, float size = 1)
      : values(random_floats(tokens * width, size)), stream{values.data(), width} {}

  float* operator[](int64_t token) const { return stream[token]; }

  std::vector<float> values;
  const TokenRows stream;
};

void check_short_convolution() {
  const int64_t tokens = 1 + below(9), channels = 1 + below(150), taps = 2 + below(4);
  const int64_t kept = taps - below(2);
  const bool has_state = below(4);
  Tokens input(tokens, channels), output(tokens, channels), filters(taps, channels);
  std::vector<float> state = random_floats(channels * kept, has_state), before = state;
  layer_kernels().short_convolution({input.stream,
                                     output.stream,
                                     filters.stream,
                                     {has_state ? state.data() : nullptr},
                                     tokens,
                                     channels,
                                     taps,
                                     kept});
  for (int64_t c = 0; c < channels; ++c) {
    const auto at = [&](int64_t t) { return t < 0 ? before[(c + 1) * kept + t] : input[t][c]; };
    for (int64_t t = 0; t < tokens; ++t) {
      double sum = 0;
      for (int64_t tap = 0; tap < taps; ++tap) sum += at(t + tap + 1 - taps) * filters[tap][c];
      CHECK(is_near(output[t][c], sum, 1));
    }
    for (int64_t k = 0; k < kept && has_state; ++k)
      CHECK(state[c * kept + k] == at(tokens - kept + k));
  }
}

void check_delta_rule() {
  const int64_t tokens = 1 + below(5), width = 1 + below(20), columns = 1 + below(90);
  const bool has_one_decay = below(2);
  Tokens query(tokens, width), key(tokens, width, 0.3), value(tokens, columns),
      decay(tokens, has_one_decay ? 1 : width), rate(tokens, 1), output(tokens, columns),
      state(width, columns);
  const std::vector<float> before = state.values;
  layer_kernels().delta_rule({query.stream, key.stream, value.stream, decay.stream, rate.stream,
                              output.stream, state[0], tokens, width, columns, columns,
                              has_one_decay});
  for (int64_t c = 0; c < columns; ++c) {
    std::vector<double> held(width);
    for (int64_t k = 0; k < width; ++k) held[k] = before[k * columns + c];
    for (int64_t t = 0; t < tokens; ++t) {
      double error = value[t][c], sum = 0;
      for (int64_t k = 0; k < width; ++k)
        error -= key[t][k] * (held[k] *= decay[t][has_one_decay ? 0 : k]);
      for (int64_t k = 0; k < width; ++k)
        sum += query[t][k] * (held[k] += key[t][k] * *rate[t] * error);
      CHECK(is_near(output[t][c], sum, 1));
    }
    for (int64_t k = 0; k < width; ++k) CHECK(is_near(state[k][c], held[k], 1));
  }
}

void check_state_space() {
  const int64_t tokens = 1 + below(5), lines = 1 + below(40), size = 1 + below(40);
  const bool has_one_rate = below(2);
  Tokens input(tokens, lines), step(tokens, 1), writing(tokens, size), reading(tokens, size),
      output(tokens, lines), state(lines, size);
  const std::vector<float> rates = random_floats(has_one_rate ? 1 : size), before = state.values;
  layer_kernels().state_space({input.stream, step.stream, writing.stream, reading.stream,
                               output.stream, rates.data(), state[0], tokens, lines, size,
                               has_one_rate});
  for (int64_t line = 0; line < lines; ++line) {
    std::vector<double> held(before.begin() + line * size, before.begin() + (line + 1) * size);
    for (int64_t t = 0; t < tokens; ++t) {
      double sum = 0;
      for (int64_t i = 0; i < size; ++i) {
        held[i] *= std::exp(*step[t] * rates[has_one_rate ? 0 : i]);
        sum += reading[t][i] * (held[i] += *step[t] * input[t][line] * writing[t][i]);
      }
      CHECK(is_near(output[t][line], sum, 10));
    }
    for (int64_t i = 0; i < size; ++i) CHECK(is_near(state[line][i], held[i], 1));
  }
}

int main() {
  for (const std::string& isa : supported_isas()) {
    use_isa(isa);
    for (int i = 0; i < 30; ++i) {
      Image image;
      check_convolution(image);
      check_depthwise_and_pool(image);
      check_linear_layer();
      for (int op = 0; op <= int(RowOp::Where); ++op) check_elementwise_op(RowOp(op));
      check_reductions();
      check_float_linear();
      check_short_convolution();
      check_delta_rule();
      check_state_space();
    }
    puts(isa.c_str());
  }
}
