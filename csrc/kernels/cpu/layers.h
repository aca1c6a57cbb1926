// What each instruction set provides for the layers around the products. Images are dense, with
// their channels last. Like the other kernels, these allocate nothing, start no thread and throw
// nothing. Any buffer of codes or scratch has kSlack spare bytes, which they may read and write.
#pragma once

#include "kernels/cpu/attention.h"
#include "kernels/cpu/epilogue.h"
#include "kernels/cpu/row_ops.h"
#include "kernels/cpu/scans.h"

namespace torchq::cpu {

constexpr int kSlack = 128;

// How a window moves along an image's height or width.
struct Sweep {
  int64_t size = 1, stride = 1, padding = 0, dilation = 1;
  int64_t inputs = 1, outputs = 1;

  TORCHQ_INLINE int64_t start(int64_t output) const { return output * stride - padding; }
  TORCHQ_INLINE int64_t reach() const { return (size - 1) * dilation + 1; }
  TORCHQ_INLINE bool is_identity() const { return size == 1 && stride == 1 && padding == 0; }
};

// One image, as float32 or uint8 codes, and the windows over it. A *tap* is a place in a window.
struct Windows {
  Array image;
  Sweep down, across;
  int64_t channels;
  int32_t zero_point = 0;
  const int64_t* lines = nullptr;  // for `gather` alone; engine/value.h's Window describes it

  TORCHQ_INLINE int64_t taps() const { return down.size * across.size; }
  TORCHQ_INLINE int64_t count() const { return down.outputs * across.outputs; }
};

// Quantizes rows to int8, with a scale for each block. `scales` is [rows][blocks]. Only x86's
// products need each row's sum, so elsewhere it is left arbitrary.
struct BlockJob {
  const float* input;
  int64_t columns, block;
  int8_t* codes;
  float *scales, *row_sums;
};

enum class CellKind : uint8_t { Tanh, Relu, Gru, Lstm };

// One row of one step. The gates come in two shares. The new state takes the place of the old.
struct CellJob {
  CellKind kind;
  const float *from_input, *from_hidden;
  float *cell, *hidden;  // only an LSTM has the first, and only a GRU reads the second
  int64_t size;
};

// A row of logits is summed up in blocks of this many, so that most of it is never searched.
constexpr int kScoresInBlock = 128;

struct ScoreKernels {
  void (*round)(float* scores, int64_t count, Dtype);
  // score = (score - shift) / divisor
  void (*rescale)(float* scores, int64_t count, float shift, float divisor);
  // The greatest of each block, in which NaN counts as infinity.
  void (*find_peaks)(const float* scores, int64_t count, float* peaks);
  // The sum of exp(score - greatest) in each block.
  void (*find_masses)(const float* scores, int64_t count, float greatest, float* masses);
};

struct LayerKernels {
  Extremes (*extremes)(const float* values, int64_t count);
  // Both return whether they met a NaN. The second takes a plane for each channel.
  bool (*round)(const float* values, int64_t count, Affine, uint8_t* codes);
  bool (*round_planes)(const float* values, int64_t plane_stride, int64_t channels, int64_t pixels,
                       Affine, uint8_t* codes);
  void (*round_blocks)(const BlockJob&, int64_t first_row, int64_t end_row);

  // Copies some channels of `count` windows, each as [taps][channels], with zero points as padding.
  void (*gather)(const Windows&, int64_t first_channel, int64_t channels, int64_t first_window,
                 int count, uint8_t* patches);
  // Turns such patches into [channels][taps], which is the order of a stored filter.
  void (*to_stored_order)(const uint8_t* patches, int count, int64_t taps, int64_t channels,
                          uint8_t* reordered);
  // Subtracts 128, which turns uint8 codes into int8.
  void (*recentre)(const uint8_t* codes, int64_t count, uint8_t* recentred);

  // `filters` is [taps][channels], with a vector's worth of readable floats after it.
  void (*depthwise)(const Windows&, const float* filters, const Epilogue&, int64_t first_window,
                    int64_t end_window);
  void (*max_pool)(const Windows&, Array output, int64_t first_window, int64_t end_window);
  void (*update_cell)(const CellJob&);

  void (*run_row_op)(const RowJob&);
  void (*float_linear)(const FloatLinearJob&);
  void (*short_convolution)(const ShortConvolutionJob&);
  void (*delta_rule)(const DeltaRuleJob&);
  void (*state_space)(const StateSpaceJob&);
  AttentionKernels attention;
  ScoreKernels scores;
};

extern const LayerKernels kPortableLayers;
#ifdef __x86_64__
extern const LayerKernels kAvx2Layers, kAvx512Layers;
#endif
#ifdef __aarch64__
extern const LayerKernels kNeonLayers;
#endif

}  // namespace torchq::cpu
