// What each instruction set provides for products with a quantized matrix. Like the other kernels,
// these allocate nothing, start no thread and throw nothing.
#pragma once

#include "core/linear.h"
#include "kernels/cpu/layers.h"

namespace torchq::cpu {

// Codes that the kernels sum before they apply a scale: a *run*. Blocks are whole runs. Short
// runs cost more, so they serve the weights whose blocks need them. An input's blocks never do.
constexpr int kRun = 32, kShortRun = 16;

struct LinearJob : LinearArgs {
  uint8_t* arranged;                   // the input as `multiply` reads it
  const Epilogue* epilogue = nullptr;  // takes the place of `bias` and `output`
};

// Both buffers are aligned to 64 bytes, and each thread has a scratch buffer of its own.
struct LinearPlan {
  void (*arrange)(const LinearJob&, int64_t first_row, int64_t end_row);
  void (*multiply)(const LinearJob&, int64_t first_task, int64_t end_task, uint8_t* scratch);
  int64_t tasks, arranged_bytes, scratch_bytes;
};

// Sums of more columns could overflow.
constexpr int64_t kMaxPackedColumns = 1 << 16;

// The input of a rotated matrix must have been rotated already.
TORCHQ_INLINE bool has_linear_kernel(const LinearArgs& args) {
  const WeightMatrix& weights = args.weights;
  const QType& qtype = weights.parameters.qtype;
  if (qtype.is_rotated()) {
    return args.has_integer_input() && args.input_block == weights.columns &&
           weights.columns <= kMaxPackedColumns;
  }
  const int run = qtype.is_integer() || qtype.bits == 4 ? kShortRun : kRun;
  return (qtype.bits <= 6 || qtype.bits == 8) && weights.has_groups_of_multiple(run) &&
         (!args.has_integer_input() ||
          (qtype.has_integer_levels &&
           (args.input_block == weights.columns || args.input_block % kRun == 0)));
}

// Packing puts int8 weights in *panels* of outputs, in the order that the products read them. It is
// particular to the instruction set, and to which of these the input will be.
enum class PackedFor : uint8_t {
  Codes,   // uint8, with one scale and zero point
  Blocks,  // int8, with a scale for each block of a row
};

// Packs one panel. Rows are stored as [channels][taps], and packed as [taps][channels].
struct PackJob {
  int8_t* codes;
  int outputs;
  int64_t channels, taps;
  PackedFor input;
  uint8_t* panel;
  int32_t* sums;  // of each output's codes, padded to whole vectors
};

TORCHQ_INLINE int64_t pack_scratch_bytes(int64_t channels, int64_t taps) {
  return 17 * (channels + 256) * taps;
}

// Multiplies some rows by one panel. The input is followed by kSlack bytes.
struct PanelJob {
  const uint8_t *input, *panel;
  int rows, outputs;
  int64_t columns;
  PackedFor kind;
  // Where each row starts in the input, or null if the rows are adjacent.
  const int32_t* row_starts = nullptr;
  // For codes. A row is some runs of columns, which are multiples of 4 if there are several.
  const int32_t* sums = nullptr;
  int32_t zero_point = 0;
  int64_t runs = 1, run_columns = columns, run_stride = 0;
  // For blocks, as BlockJob wrote them.
  const float *scales = nullptr, *row_sums = nullptr;
  int64_t block = 0;
  // The panel to prefetch, if any.
  const uint8_t* next_panel = nullptr;
};

struct ProductKernels {
  LinearPlan (*plan_linear)(const LinearArgs&);
  int vector_outputs, panel_outputs, panel_rows;
  // Converts a panel's input to what `multiply_panel` reads, which takes at most twice the bytes.
  // Returns the input itself if that will do.
  const uint8_t* (*adapt)(const uint8_t* input, int64_t count, PackedFor, uint8_t* scratch);
  void (*pack)(const PackJob&, uint8_t* scratch);
  void (*unpack)(const PackJob&);
  void (*multiply_panel)(const PanelJob&, const Epilogue&);
  // For the types of core/rotated.h. The first scales the columns too.
  void (*rotate)(const float* from, int64_t columns, const Parameter& scales, float* to);
  void (*decode_rotated)(const WeightMatrix&, int64_t row, float* to);
  // Writes some columns of a floating matrix as rows of float32.
  void (*transpose)(Array from, int64_t rows, int64_t stride, int64_t columns, float* to);
};

extern const ProductKernels kPortableProducts;
#ifdef __x86_64__
extern const ProductKernels kAvx2Products, kAvxVnniProducts, kAvx512Products;
#endif
#ifdef __aarch64__
extern const ProductKernels kDotprodProducts, kI8mmProducts;
#endif

}  // namespace torchq::cpu
