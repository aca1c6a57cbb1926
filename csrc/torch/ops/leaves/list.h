// The leaves that every device implements. The CPU, CUDA and Meta all register them from this list.
#pragma once

// Expands to LEAF(the op's name, its function's name) for each of them.
#define TORCHQ_FOR_EACH_LEAF(LEAF)              \
  LEAF("_quantize", quantize)                   \
  LEAF("_dequantize", dequantize)               \
  LEAF("_fake_quantize", fake_quantize)         \
  LEAF("_map_into", map_into)                   \
  LEAF("_fused_backward", fused_backward)       \
  LEAF("choose_qparams", choose_qparams)        \
  LEAF("_quantize_dynamic", quantize_dynamic)   \
  LEAF("_quantize_blocks", quantize_blocks)     \
  LEAF("_quantize_packed", quantize_packed)     \
  LEAF("_dequantize_packed", dequantize_packed) \
  LEAF("_requantize", requantize)               \
  LEAF("_quantize_range", quantize_range)       \
  LEAF("_dequantize_range", dequantize_range)   \
  LEAF("_pack", pack)                           \
  LEAF("_unpack", unpack)                       \
  LEAF("_linear", linear)                       \
  LEAF("_matmul", matmul)

// The same for those that need values, which Meta lacks.
#define TORCHQ_FOR_EACH_SEARCH(LEAF)    \
  LEAF("_search", search_clips)         \
  LEAF("_round_columns", round_columns) \
  LEAF("_search_trellis", search_trellis)
