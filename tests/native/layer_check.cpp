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
  Buffer<uint8_t> results(count * channels), pooled(count * channels),
      residual(count * channels, 0, 256);
  Epilogue epilogue;
  epilogue.output = {results.data(), Dtype::U8}, epilogue.output_affine = {4, 100};
  epilogue.residual = {residual.data(), Dtype::U8}, epilogue.residual_affine = {0.5, 7};
  epilogue.row_stride = channels, epilogue.low = -300;
  layer_kernels().depthwise(image.windows(), filters.data(), epilogue, 0, count);
  layer_kernels().max_pool(image.windows(), {pooled.data(), Dtype::U8}, 0, count);
  for (int64_t i = 0; i < count * channels; ++i) {
    float sum = (residual[i] - 7) * 0.5f, greatest = -image.zero_point;
    for (int64_t tap = 0; tap < taps; ++tap) {
      sum += image.at(i / channels, tap, i % channels) * filters[tap * channels + i % channels];
      greatest = std::max(greatest, image.at(i / channels, tap, i % channels, greatest));
    }
    CHECK(results[i] == std::clamp(std::nearbyint(sum / 4 + 100), 25.0f, 255.0f));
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
  layer_kernels().layer_norm({input.data(), nullptr, nullptr, normal.data(), columns, 1e-5}, 0,
                             rows);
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

void check_attention() {
  const int64_t queries = 1 + below(kQueriesInTask), keys = 1 + below(50), width = 1 + below(40);
  Buffer<float> query(queries * width, -3, 7), key(keys * width, -3, 7),
      value(keys * width, -9, 19);
  Buffer<float> results(queries * width), scratch(attention_scratch_floats(keys, width));
  const AttentionJob job{query.data(), key.data(), value.data(),  results.data(), keys, width,
                         width,        0.125,      below(2) == 0, nullptr,        0};
  layer_kernels().prepare_attention(job, scratch.data());
  layer_kernels().attend(job, 0, queries, scratch.data());
  for (int64_t q = 0; q < queries; ++q) {
    std::vector<double> sums(width + 1);
    for (int64_t k = 0; k < (job.is_causal ? lesser(q + 1, keys) : keys); ++k) {
      double score = 0;
      for (int64_t i = 0; i < width; ++i)
        score += job.scale * query[q * width + i] * key[k * width + i];
      for (int64_t i = 0; i <= width; ++i)
        sums[i] += std::exp(score) * (i < width ? value[k * width + i] : 1);
    }
    for (int64_t i = 0; i < width; ++i)
      CHECK(is_near(results[q * width + i], sums[i] / sums[width], 5));
  }
}

// Attention to a cache in two parts, beside plain attention to what the cache reads back.
void check_cached_attention() {
  const int64_t group = 1 + below(5), tokens = 1 + below(2) * below(kQueriesInTask / group),
                past = below(150), total = past + tokens, window = 1 + below(300);
  const int64_t width = below(2) ? 8 << below(5) : 1 + below(90), floats = part_floats(width);
  const PageLayout layout{width, 1 + below(2)};
  const int64_t count = ceil_div(total, kPageTokens), cut = below(count + 1);
  Buffer<uint8_t> data(count * layout.bytes(), 0, 256), mask(count * kPageTokens, 0, 4);
  Buffer<float> queries(tokens * group * width, -3, 7), keys(total * width, -3, 7),
      values(total * width, -9, 19), held_keys(total * width), held_values(total * width),
      parts(tokens * group * 2 * floats), results(tokens * group * width),
      scratch(cache_scratch_floats(layout));
  const Pages pages{layout, data.data(), 0};
  const LayerKernels& kernels = layer_kernels();
  kernels.write_cache(pages, {keys.data(), values.data(), width, 0}, {}, 0, total, scratch.data());
  kernels.read_cache(pages, {held_keys.data(), held_values.data(), width, 0}, total,
                     scratch.data());
  const double step = layout.code_bytes == 1 ? 0.1 : 0.0004;
  for (int64_t i = 0; i < total * width; ++i)
    CHECK(std::abs(held_keys[i] - keys[i]) < step && std::abs(held_values[i] - values[i]) < step);

  const Queries given{queries.data(), group * width, group, past, {}, 0.125, window, mask.data()};
  for (int part = 0; part < 2; ++part) {
    kernels.attend_to_cache(pages, given,
                            {0, tokens * group, part ? cut : 0, part ? count : cut,
                             parts.data() + part * floats, group * 2 * floats, 2 * floats},
                            scratch.data());
  }
  kernels.join_parts(parts.data(), tokens * group, 2, width, {}, results.data());
  for (int64_t q = 0; q < tokens * group; ++q) {
    std::vector<double> sums(width + 1);
    const int64_t end = past + q / group + 1;
    for (int64_t k = greater<int64_t>(end - window, 0); k < end; ++k) {
      double score = 0;
      for (int64_t i = 0; i < width; ++i)
        score += given.scale * queries[q * width + i] * held_keys[k * width + i];
      for (int64_t i = 0; i <= width && mask[k]; ++i)
        sums[i] += std::exp(score) * (i < width ? held_values[k * width + i] : 1);
    }
    for (int64_t i = 0; i < width; ++i)
      CHECK(is_near(results[q * width + i], sums[width] == 0 ? 0 : sums[i] / sums[width], 9));
  }
}

// A norm and a rotation on the way into a cache, and a gate.
void check_decoder_rows() {
  const int64_t half = 1 + below(40), width = 2 * half + below(9);
  const PageLayout layout{width, 2};
  Buffer<float> key(width, 1, 9), weight(width, -2, 5), cos(2 * half, -1, 3), sin(2 * half, -1, 3),
      held(width), unused(width), gated(width), scratch(cache_scratch_floats(layout));
  Buffer<uint8_t> data(layout.bytes());
  const Pages pages{layout, data.data(), 0};
  layer_kernels().write_cache(pages, {key.data(), key.data(), width, 5},
                              {{{weight.data()}, 0.5, 1}, cos.data(), sin.data(), 2 * half}, 0, 1,
                              scratch.data());
  layer_kernels().read_cache(pages, {held.data(), unused.data(), width, 5}, 1, scratch.data());
  layer_kernels().gate(Activation::Silu, weight.data(), key.data(), width, gated.data());
  double square = 0.5;
  for (int64_t i = 0; i < width; ++i) square += key[i] * key[i] / double(width);
  const auto normed = [&](int64_t i) { return key[i] / std::sqrt(square) * (weight[i] + 1); };
  for (int64_t i = 0; i < width; ++i) {
    const double turned = i < half       ? normed(i) * cos[i] - normed(i + half) * sin[i]
                          : i < 2 * half ? normed(i) * cos[i] + normed(i - half) * sin[i]
                                         : normed(i);
    CHECK(is_near(held[i], turned, 30));
    CHECK(is_near(gated[i], weight[i] / (1 + std::exp(-weight[i])) * key[i], 1));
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
      check_attention();
      check_cached_attention();
      check_decoder_rows();
    }
    puts(isa.c_str());
  }
}
