// Every op's schema. Saved TorchScript and exported programs name these, so they never change.
//
// A public op settles the output's dtype and calls a private *leaf*, which has the device kernels,
// the gradients and the batching rule.
#include <torch/library.h>

#include <string>

TORCH_LIBRARY(torchq, m) {
  const std::string blocks = "int? axis=None, int[1]? block_size=None";
  const std::string scheme = "str qtype=\"int8\", " + blocks;
  const auto define = [&](const std::string& schema) {
    m.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };

  // Overloads are tried in this order. `int_zero_point` precedes `scalar`, which would otherwise
  // accept a tensor scale as a number and lose its gradient.
  const auto define_overloads = [&](const std::string& name, const std::string& input,
                                    const std::string& rest) {
    const std::string tensors = "(Tensor " + input + ", Tensor scale, ";
    define(name + tensors + "Tensor? zero_point=None, " + rest + ") -> Tensor");
    define(name + ".int_zero_point" + tensors + "int zero_point, " + rest + ") -> Tensor");
    define(name + ".scalar(Tensor " + input + ", float scale, int zero_point=0, " + rest +
           ") -> Tensor");
    define(name + ".out" + tensors + "Tensor? zero_point=None, " + rest +
           ", *, Tensor(a!) out) -> Tensor(a!)");
  };
  define_overloads("quantize", "x", scheme + ", ScalarType? dtype=None");
  define_overloads("dequantize", "q", "str? qtype=None, " + blocks + ", ScalarType? dtype=None");
  define_overloads("fake_quantize", "x", scheme);
  define("choose_qparams(Tensor x, " + scheme + ", bool symmetric=True) -> (Tensor, Tensor)");
  define("quantize_dynamic(Tensor x, " + scheme +
         ", bool symmetric=True) -> (Tensor, Tensor, Tensor)");

  const std::string offset = ", Tensor scale, Tensor offset, ";
  define("quantize_offset(Tensor x" + offset + scheme + ", ScalarType? dtype=None) -> Tensor");
  define("dequantize_offset(Tensor q" + offset + blocks + ", ScalarType? dtype=None) -> Tensor");
  define("fake_quantize_offset(Tensor x" + offset + scheme + ") -> Tensor");

  const std::string format = "str qtype, Tensor? tensor_scale=None";
  define("quantize_blocks(Tensor x, " + format +
         ", ScalarType? dtype=None) -> (Tensor, Tensor, Tensor)");
  define(
      "dequantize_blocks(Tensor q, Tensor scale, Tensor? tensor_scale, str qtype, ScalarType? "
      "dtype=None) -> Tensor");
  define("fake_quantize_blocks(Tensor x, " + format + ") -> Tensor");

  // TorchScript reads the tag on ATen's ops alone, but never merges or folds a conservative op.
  const auto define_random = [&](const std::string& schema) {
    m.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE),
          {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  };
  const std::string given = "(Tensor x, Tensor scale, Tensor? zero_point=None, " + scheme;
  define_random("quantize_stochastic" + given + ", ScalarType? dtype=None) -> Tensor");
  define_random("fake_quantize_stochastic" + given + ") -> Tensor");
  define_random("_draw_seed(Tensor x) -> Tensor");

  const std::string source = "Tensor q, Tensor scale, Tensor? zero_point, Tensor new_scale, ";
  define("requantize(" + source + "Tensor? new_zero_point=None, " + scheme + ") -> Tensor");

  const std::string range = ", Tensor min_range, Tensor max_range, ";
  define("quantize_range(Tensor x" + range +
         "str qtype=\"uint8\", ScalarType? dtype=None) -> (Tensor, Tensor, Tensor)");
  define("dequantize_range(Tensor q" + range + "str? qtype=None) -> Tensor");

  const std::string matrix = "Tensor codes, Tensor scale, Tensor? zero_point=None, " + scheme;
  const std::string others = "Tensor? offset=None, Tensor? tensor_scale=None, ";
  define("linear(Tensor x, " + matrix + ", Tensor? bias=None, " + others +
         "str? input_qtype=None, int input_block_size=-1, Tensor? input_scale=None, "
         "int input_min_rows=0) -> Tensor");
  define("embedding(Tensor indices, " + matrix + ", " + others +
         "int? columns=None, ScalarType? dtype=None) -> Tensor");

  define("convolution(Tensor x, " + matrix +
         ", Tensor? bias=None, Tensor? offset=None, *, int[] kernel_size, int[1] stride=1, "
         "int[1] padding=0, int[1] dilation=1, int groups=1, Tensor? input_scale=None, "
         "Tensor? input_zero_point=None) -> Tensor");

  // These two leave nothing for a public op to settle, so each is its own leaf.
  define("embedding_bag(Tensor indices, Tensor? offsets, " + matrix + ", " + others +
         "*, int columns, ScalarType dtype, str mode=\"mean\", Tensor? per_sample_weights=None, "
         "bool include_last_offset=False, int? padding_idx=None) -> Tensor");
  define("_convolution_nd(Tensor x, " + matrix + ", Tensor? bias=None, " + others +
         "*, int[] kernel_size, int[] stride, int[] padding, int[] dilation, int groups, "
         "int[]? output_padding, bool rounds_input, Tensor? input_scale, "
         "Tensor? input_zero_point) -> Tensor");

  // call_from_schema says what `zero_point` holds here. `check` is false for parameters that were
  // chosen from the data, which may be NaN.
  const std::string settled = "str qtype, int? axis, int[]? block_size";
  const std::string operands =
      "Tensor input, Tensor scale, Tensor? zero_point, " + settled + ", bool offsets, Tensor? seed";
  for (const char* name : {"_quantize", "_dequantize", "_fake_quantize"}) {
    define(name + ("(" + operands) + ", ScalarType dtype, bool check) -> Tensor");
  }
  define("_quantize_dynamic(Tensor x, " + settled +
         ", bool symmetric, bool packed) -> (Tensor, Tensor, Tensor)");
  define(
      "_quantize_blocks(Tensor x, Tensor? tensor_scale, str qtype, bool encodes, bool packed, "
      "bool typed=False) -> (Tensor, Tensor)");
  define("_quantize_packed(" + operands + ", bool check) -> Tensor");
  define("_dequantize_packed(" + operands + ", SymInt[] size, ScalarType dtype) -> Tensor");
  define("_requantize(" + source + "Tensor? new_zero_point, " + settled + ") -> Tensor");
  const std::string over_range =
      "Tensor input" + range + "Tensor? scale, Tensor? offset, bool is_signed";
  define("_quantize_range(" + over_range + ", ScalarType dtype) -> (Tensor, Tensor, Tensor)");
  define("_dequantize_range(" + over_range + ") -> Tensor");
  define("_pack(Tensor codes, str qtype) -> Tensor");
  define("_unpack(Tensor packed, str qtype, SymInt[] size) -> Tensor");

  const std::string product =
      "Tensor codes, Tensor scale, Tensor? zero_point, " + settled + ", bool offsets, Tensor x";
  define("_linear(" + product +
         ", Tensor? bias, str? input_qtype, int input_block_size, Tensor? input_scale, "
         "int input_min_rows) -> Tensor");
  define("_matmul(" + product + ", SymInt columns) -> Tensor");
  define(
      "_convolution(Tensor x, Tensor codes, Tensor scale, Tensor? zero_point, Tensor? offset, " +
      settled +
      ", Tensor? bias, int[] kernel_size, int[] stride, int[] padding, int[] dilation, int groups, "
      "Tensor? input_scale, Tensor? input_zero_point) -> Tensor");
  const std::string stored =
      "Tensor codes, Tensor scale, Tensor? zero_point, Tensor? offset, Tensor? tensor_scale, " +
      settled;
  const std::string rounding = "str? input_qtype, int input_block_size, int input_min_rows";
  define("_expert_linear(Tensor x, Tensor choices, " + stored + ", int experts, " + rounding +
         ", int? columns=None) -> Tensor");
  define(
      "_recur(Tensor from_input, Tensor? batch_sizes, Tensor hidden, Tensor? cell, str mode, "
      "bool reverse, " +
      stored + ", Tensor? bias, " + rounding +
      ", Tensor? projection_codes=None, Tensor? projection_scale=None, "
      "Tensor? projection_zero_point=None, Tensor? projection_offset=None, "
      "Tensor? projection_tensor_scale=None, str projection_qtype=\"int8\", "
      "int? projection_axis=None, int[]? projection_block_size=None) -> (Tensor, Tensor, Tensor)");
  m.def(("_look_up(" + operands + ", Tensor indices, int columns, ScalarType dtype) -> Tensor")
            .c_str());

  m.def(
      "_search(Tensor matrix, Tensor importance, str qtype, int block, bool offsets) -> (Tensor, "
      "Tensor)");
  m.def(
      "_search_trellis(Tensor targets, Tensor(a!) states, str qtype, int kept) -> (Tensor, "
      "Tensor)");
  m.def(
      "_round_columns(Tensor columns, Tensor targets, Tensor shares, Tensor scale, Tensor? offset, "
      "str qtype) -> Tensor");
  m.def("_transpose_on_cpu(Tensor x) -> Tensor");
  m.def("_rotate(Tensor x, Tensor? scales=None) -> Tensor");
  m.def("_rotate_on_cpu(Tensor x, Tensor? scales) -> Tensor");
  define("_uneven_levels(Tensor like) -> Tensor");
  define("_rotation_signs(Tensor like, int count) -> Tensor");
  define("_trellis_levels(Tensor codes, str qtype, int columns) -> Tensor");
  m.def("_resident_copy(Tensor tensor) -> Tensor");

  // `op` is "quantize", "dequantize" or "fake_quantize".
  m.def(("_map_into(" + operands + ", str op, Tensor(a!) out) -> ()").c_str());
  for (const char* name : {"_backward", "_fused_backward"}) {
    define(name + ("(" + operands) +
           ", str op, Tensor grad, bool[3] wanted) -> (Tensor, Tensor, Tensor)");
  }
}
