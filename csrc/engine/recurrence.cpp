#include "engine/recurrence.h"

#include <algorithm>
#include <numeric>

#include "engine/product.h"

namespace torchq::cpu {
namespace {

// A long sequence is planned and run in pieces, so that its stages stay in cache.
constexpr int64_t kStepsInPiece = 64;

// Adds a product with the hidden state and an update of the cell for each step.
class Steps {
 public:
  explicit Steps(const Recurrence& layer)
      : layer_(layer),
        gates_(layer.recurrent.weights.rows),
        width_(layer.recurrent.weights.columns),
        size_(layer.projection ? layer.projection->weights.columns : width_),
        batch_(layer.batch_sizes[0]),
        from_hidden_(schedule_.allocate<float>(batch_ * gates_)),
        unprojected_(layer.projection ? schedule_.allocate<float>(batch_ * size_) : layer.hidden) {
    if (layer.gains) add_weight_packing();
  }

  void run() {
    const std::span<const int64_t> sizes = layer_.batch_sizes;
    const int64_t steps = sizes.size();
    int64_t row = layer_.is_reversed ? std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) : 0;
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t rows = sizes[layer_.is_reversed ? steps - 1 - step : step];
      add_step(layer_.is_reversed ? row -= rows : std::exchange(row, row + rows), rows);
      if (step % kStepsInPiece == kStepsInPiece - 1) schedule_.run();
    }
    schedule_.run();
  }

 private:
  void add_weight_packing() {
    packed_ = {&product_kernels(), PackedFor::Blocks, 1, gates_, width_, 1};
    packed_->panels = schedule_.allocate<uint8_t>(packed_->panel_bytes());
    packed_->sums = schedule_.allocate<int32_t>(packed_->sum_count());
    add_packing(schedule_, layer_.recurrent.weights.codes, *packed_);
    rounded_ = Value::of_blocks(schedule_, {batch_, 1, 1, width_}, layer_.recurrent.input_block);
    round_hidden(0, batch_);
  }

  void add_step(int64_t first_row, int64_t rows) {
    if (packed_) {
      Value x = rounded_;
      x.samples = rows;
      add_product(schedule_, x, {}, *packed_,
                  {layer_.gains, static_cast<const float*>(layer_.recurrent.bias.data)},
                  {{rows, 1, 1, gates_}, Form::Floats, from_hidden_});
    } else {
      add_projections(schedule_, rows, rows_of(layer_.hidden, width_), {&layer_.recurrent, 1},
                      {&from_hidden_, 1});
    }
    // A gate takes about as long as quantizing four elements.
    schedule_.add(rows, 4 * rows * gates_, 0, [this, first_row](int64_t row, int64_t end, Worker&) {
      update(first_row, row, end);
      if (!layer_.projection) publish(first_row, row, end);
    });
    if (!layer_.projection) return;
    add_projections(schedule_, rows, rows_of(unprojected_, size_), {&*layer_.projection, 1},
                    {&layer_.hidden, 1});
    schedule_.add(rows, rows * width_, 0, [this, first_row](int64_t row, int64_t end, Worker&) {
      publish(first_row, row, end);
    });
  }

  void update(int64_t first_row, int64_t row, int64_t end) const {
    for (; row < end; ++row) {
      kernels_.update_cell(
          {layer_.kind, layer_.from_input + (first_row + row) * gates_, from_hidden_ + row * gates_,
           layer_.cell ? layer_.cell + row * size_ : nullptr, unprojected_ + row * size_, size_});
    }
  }

  // Hands some rows of the new hidden state to the output, and to the next step's packed product.
  void publish(int64_t first_row, int64_t row, int64_t end) const {
    std::copy(layer_.hidden + row * width_, layer_.hidden + end * width_,
              layer_.output + (first_row + row) * width_);
    if (packed_) round_hidden(row, end);
  }

  void round_hidden(int64_t row, int64_t end) const {
    kernels_.round_blocks({layer_.hidden, width_, rounded_.block,
                           static_cast<int8_t*>(rounded_.data), rounded_.scales, rounded_.row_sums},
                          row, end);
  }

  Schedule schedule_;
  const LayerKernels& kernels_ = layer_kernels();
  const Recurrence& layer_;
  const int64_t gates_, width_, size_, batch_;  // the width is the hidden state's
  float *const from_hidden_, *const unprojected_;
  std::optional<PackedMatrix> packed_;
  Value rounded_;
};

}  // namespace

bool gains_from_packing(const Recurrence& layer) {
  const std::span<const int64_t> sizes = layer.batch_sizes;
  const WeightMatrix& weights = layer.recurrent.weights;
  if (layer.recurrent.input_block == 0 || layer.recurrent.min_rows > 1 || !can_pack(weights))
    return false;
  if (sizes[sizes.size() / 2] > 3) return sizes.size() >= 4;
  // A few rows gain less in each step, and nothing if they wait for weights beyond the cache.
  return sizes.size() >= 16 && weights.rows * weights.columns <= 4 << 20;
}

void run_recurrence(const Recurrence& layer) { Steps(layer).run(); }

}  // namespace torchq::cpu
