// Linear layers on tensor cores, for 16-bit input. The weights are never decoded to memory.
//
// The weights are the product's `a` and the input is its `b`. A sum may take its terms in any
// order, so each thread decodes whole pieces of the stored rows, and reads the input's columns that
// go with them. A warp has 32 outputs. With g = lane / 4 and t = lane % 4, one *stage* of it is:
//
//   outputs g, g + 8, g + 16 and g + 24   | t = 0 | t = 1 | t = 2 | t = 3 |
//
// A thread block's warps lie *across* the outputs, and for few rows also *along* the columns. Its
// next few stages of codes and input are always on their way to shared memory. If the outputs are
// too few to fill the card, several thread blocks *split* the columns. All the partial sums are
// added in a fixed order.
#pragma once

#include "kernels/cuda/tensor_cores/plan.h"
#include "kernels/cuda/tensor_cores/scalings.cuh"

namespace torchq::cuda {

// The sizes of a thread block that takes up to kRows rows.
//
// A stage's input lies in shared memory in the order that it is read. A *line* has, for each lane,
// the eight columns of one row that it needs for one step through its pieces. Lines are padded so
// that the copies, which follow the rows instead, spread over the banks too.
template <class Codec, int kRows>
struct Tile {
  using Chunk = Words<4>;

  // With more rows, reading the input costs as much as the weights, so more outputs share it.
  static constexpr int kAlong = kRows < 64 ? 2 : 1, kAcross = kThreads / kWarp / kAlong;
  static constexpr int kOwn = 4, kOutputs = 8 * kOwn * kAcross, kBatches = kRows / 8;
  static constexpr int kSteps = Codec::kCodes / 8, kColumns = kAlong * 4 * Codec::kCodes;
  static constexpr int kRowChunks = kColumns / 8, kRowsAtOnce = kThreads / kRowChunks;

  static constexpr int kLine = kWarp + 8 / kSteps;

  struct Stage {
    typename Codec::Piece codes[kOwn][kThreads];
    Chunk input[kAlong][kBatches][kSteps][kLine];
  };

  // This takes the stages' place at the end. Its padding spreads a warp's writes over the banks.
  using Sums = float[kAlong][kRows][kOutputs + 4];

  // Every GPU with these tensor cores offers a thread block at least 99 KiB.
  static_assert(Codec::kTableBytes + 2 * sizeof(Stage) <= 99 << 10);
  static_assert(Codec::kTableBytes + sizeof(Sums) <= 99 << 10);

  static constexpr TileSizes kSizes{kOutputs,      kRows,        kColumns,
                                    sizeof(Stage), sizeof(Sums), Codec::kTableBytes};
};

// Hides how a value was computed. The assembler would otherwise save its register by computing it
// again in each stage.
template <class Value>
TORCHQ_DEVICE Value kept(Value value) {
  using Bits = std::conditional_t<sizeof(Value) == 8, unsigned long long, unsigned>;
  return bit_cast<Value>(__shfl_xor_sync(~0u, bit_cast<Bits>(value), 0));
}

// The work of one thread.
template <class T, class Codec, class Scaling, int kRows>
class Worker : Tile<Codec, kRows> {
  using Sizes = Tile<Codec, kRows>;
  using Piece = typename Codec::Piece;
  using Sizes::kAcross, Sizes::kAlong, Sizes::kBatches, Sizes::kColumns, Sizes::kOutputs;
  using Sizes::kOwn, Sizes::kRowChunks, Sizes::kRowsAtOnce, Sizes::kSteps;
  using typename Sizes::Chunk, typename Sizes::Stage, typename Sizes::Sums;

 public:
  TORCHQ_DEVICE Worker(const Product& product, const Plan& plan, const Codec& codec,
                       const Scaling& scaling)
      : product_(product), plan_(plan), scaling_(scaling), codec_(codec) {
    // Neighbouring thread blocks share their weights, so that the second finds them in cache.
    const unsigned rest = blockIdx.x / plan.passes;
    split_ = rest % plan.splits;
    first_output_ = rest / plan.splits * kOutputs;
    first_row_ = blockIdx.x % plan.passes * kRows;
    end_ = lesser(product.columns, (split_ + 1) * plan.split_columns);
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      const int64_t output = lesser<int64_t>(first_output_ + own_output(o), product.outputs - 1);
      codes_[o] = kept(reinterpret_cast<const Piece*>(product.codes + output * product.row_bytes));
      first_block_[o] = product.groups.first_of_row(output);
    }
    const int chunk = threadIdx.x % kRowChunks, reader = chunk / kSteps, row = copied_row(0);
    const int line = (reader / 4 * kBatches + row / 8) * kSteps + chunk % kSteps;
    input_place_ = kept(line * Sizes::kLine + row % 8 * 4 + reader % 4);
    // Rows beyond the last are not read, but their addresses must still be valid.
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      const int64_t row = lesser(first_row_ + copied_row(i), product.rows - 1);
      inputs_[i] =
          kept(static_cast<const Chunk*>(product.input.data) + row * (product.columns / 8));
    }
  }

  TORCHQ_DEVICE void run() {
    Stage* const stages = reinterpret_cast<Stage*>(dynamic_shared_memory() + Codec::kTableBytes);
    int column = split_ * plan_.split_columns;
    const int lead = plan_.depth - 1;
    TORCHQ_KEEP_LOOP
    for (int s = 0; s < lead; ++s) fetch(stages[s], column + s * kColumns);
    load_parameters(column);
    codec_.set_up(dynamic_shared_memory());

    int present = 0, vacant = lead;
    TORCHQ_KEEP_LOOP
    for (; column < end_; column += kColumns) {
      wait_for_batches<2>();
      if (lead < 3) {
        wait_for_batches<1>();
        if (lead < 2) wait_for_batches<0>();
      }
      // After this, everyone's copies have arrived, and nobody still reads the vacant stage.
      __syncthreads();
      fetch(stages[vacant], column + lead * kColumns);
      Factors factors[kOwn];
#pragma unroll
      for (int o = 0; o < kOwn; ++o) factors[o] = scaling_.template factors<T, Codec>(raw_[o]);
      if constexpr (Scaling::kScalesWeights) load_parameters(column + kColumns);
      multiply(stages[present], factors);
      vacant = present;
      present = present == lead ? 0 : present + 1;
    }
    wait_for_batches<0>();
    __syncthreads();
    finish(*reinterpret_cast<Sums*>(stages));
  }

 private:
  static TORCHQ_DEVICE int lane() { return threadIdx.x % kWarp; }
  static TORCHQ_DEVICE int along() { return threadIdx.x / kWarp % kAlong; }
  static TORCHQ_DEVICE int copied_row(int i) { return threadIdx.x / kRowChunks + i * kRowsAtOnce; }

  static TORCHQ_DEVICE int own_output(int o) {
    return (threadIdx.x / kWarp / kAlong * kOwn + o) * 8 + lane() / 4;
  }

  // The first column of this thread's pieces, in the stage that starts at `column`.
  static TORCHQ_DEVICE unsigned own_column(unsigned column) {
    return column + (4 * along() + lane() % 4) * Codec::kCodes;
  }

  // Beyond the end, the input is zeros. So the weights there don't matter, and nothing is masked.
  TORCHQ_DEVICE void fetch(Stage& stage, unsigned column) const {
    const bool has_pieces = own_column(column) < end_;
    const unsigned piece = has_pieces ? own_column(column) / Codec::kCodes : 0;
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      start_copy<sizeof(Piece)>(&stage.codes[o][threadIdx.x], codes_[o] + piece, has_pieces);
    }
    const unsigned chunk = threadIdx.x % kRowChunks;
    const bool has_input = column + 8 * chunk < end_;
    const unsigned from = has_input ? column / 8 + chunk : 0;
    Chunk* const to = reinterpret_cast<Chunk*>(stage.input) + input_place_;
#pragma unroll
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      start_copy<sizeof(Chunk)>(to + i * kRowsAtOnce / 8 * kSteps * Sizes::kLine, inputs_[i] + from,
                                has_input && first_row_ + copied_row(i) < product_.rows);
    }
    close_batch();
  }

  TORCHQ_DEVICE void load_parameters(unsigned column) {
    const unsigned block =
        lesser<unsigned>(own_column(column), end_ - Codec::kCodes) >> plan_.block_shift;
#pragma unroll
    for (int o = 0; o < kOwn; ++o) raw_[o] = scaling_.load(first_block_[o] + block);
  }

  TORCHQ_DEVICE void multiply(const Stage& stage, const Factors (&factors)[kOwn]) {
    Piece pieces[kOwn];
    uint32_t common[kOwn];
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      pieces[o] = stage.codes[o][threadIdx.x];
      common[o] = codec_.begin(pieces[o], factors[o].zero_point);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // For each 16 outputs, these are the operands of two products.
      uint32_t weights[kOwn / 2][2][4];
#pragma unroll
      for (int i = 0; i < 4 * kOwn; ++i) {
        const int o = i / 4, p = i % 4;
        uint32_t pair = codec_.levels(pieces[o], 4 * step + p, common[o]);
        if constexpr (Scaling::kScalesWeights) {
          pair = fma_pairs<T>(pair, factors[o].scales[2 * step / kSteps], factors[o].offset);
        }
        weights[o / 2][p / 2][p % 2 * 2 + o % 2] = pair;
      }
#pragma unroll
      for (int b = 0; b < kBatches; ++b) {
        const Chunk input = stage.input[along()][b][step][lane()];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          mma<T>(sums_[i % 2][b], weights[i % 2][i / 2], input.at[i / 2 * 2],
                 input.at[i / 2 * 2 + 1]);
        }
      }
    }
  }

  // The sums pass through shared memory, so that neighbouring threads write neighbouring outputs.
  TORCHQ_DEVICE void finish(Sums& sums) const {
#pragma unroll
    for (int o = 0; o < kOwn; ++o) {
      const float scale =
          scaling_.of_sums(first_block_[o]) * (Scaling::kScalesWeights ? 1 : 1 / Codec::kUnit);
#pragma unroll
      for (int i = 0; i < 2 * kBatches; ++i) {
        const int row = i / 2 * 8 + lane() % 4 * 2 + i % 2;
        sums[along()][row][own_output(o)] = sums_[o / 2][i / 2][o % 2 * 2 + i % 2] * scale;
      }
    }
    __syncthreads();
    const int place = threadIdx.x % kOutputs, rows = lesser(kRows, product_.rows - first_row_);
    const int64_t output = first_output_ + place;
    if (output >= product_.outputs) return;
    const float bias = plan_.splits == 1 ? product_.bias_of(output) : 0;
    TORCHQ_KEEP_LOOP
    for (int row = threadIdx.x / kOutputs; row < rows; row += kThreads / kOutputs) {
      float sum = sums[0][row][place];
      if constexpr (kAlong == 2) sum += sums[1][row][place];
      const int64_t index = (first_row_ + row) * product_.outputs + output;
      if (plan_.splits == 1) {
        static_cast<T*>(product_.output.data)[index] = element_of<T>(sum + bias);
      } else {
        plan_.partial_sums[split_ * product_.outputs * product_.rows + index] = sum;
      }
    }
  }

  const Product& product_;
  const Plan& plan_;
  const Scaling& scaling_;
  Codec codec_;
  int split_, first_output_, first_row_, end_, input_place_;
  const Piece* codes_[kOwn];
  const Chunk* inputs_[kRows / kRowsAtOnce];
  uint32_t first_block_[kOwn];
  typename Scaling::Raw raw_[kOwn];
  float sums_[kOwn / 2][kBatches][4] = {};
};

template <class T, class Codec, class Scaling, int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 16 ? 2 : 1)
    tensor_core_kernel(TORCHQ_IN_PLACE Product product, TORCHQ_IN_PLACE Plan plan,
                       TORCHQ_IN_PLACE Codec codec, TORCHQ_IN_PLACE Scaling scaling) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  Worker<T, Codec, Scaling, kRows>(product, plan, codec, scaling).run();
#endif
}

template <class T, class Codec, class Scaling, int kRows>
void launch_tiles(Queue& queue, const LinearArgs& args) {
  const Plan plan = plan_for(queue, args, Tile<Codec, kRows>::kSizes);
  launch_with_memory(queue, tensor_core_kernel<T, Codec, Scaling, kRows>, plan.thread_blocks,
                     kThreads, plan.shared_bytes, Product(args), plan,
                     Codec(args.weights.parameters.qtype), Scaling(args.weights));
  if (plan.splits > 1) add_partial_sums(queue, args, plan);
}

// Runs the kernel with the first of the scalings that suits the weights.
template <template <class> class Codec, class Scaling, class... Others>
void launch_first_that_suits(Queue& queue, const LinearArgs& args) {
  if constexpr (sizeof...(Others) > 0) {
    if (!Scaling::suits(args.weights))
      return launch_first_that_suits<Codec, Others...>(queue, args);
  }
  const auto launch_for = [&](auto input) {
    using T = decltype(input);
    if (args.rows <= 16) return launch_tiles<T, Codec<T>, Scaling, 16>(queue, args);
    if (args.rows <= 32) return launch_tiles<T, Codec<T>, Scaling, 32>(queue, args);
    launch_tiles<T, Codec<T>, Scaling, 64>(queue, args);
  };
  args.input.dtype == Dtype::BF16 ? launch_for(BFloat16{}) : launch_for(Float16{});
}

}  // namespace torchq::cuda
