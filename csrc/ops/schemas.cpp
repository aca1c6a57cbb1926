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

  // `check` is false for parameters that were chosen from the data, which may be NaN.
  const std::string settled = "str qtype, int? axis, int[]? block_size";
  const std::string operands = "Tensor input, Tensor scale, Tensor? zero_point, " + settled;
  for (const char* name : {"_quantize", "_dequantize", "_fake_quantize"}) {
    define(name + ("(" + operands) + ", ScalarType dtype, bool check) -> Tensor");
  }
  define("_quantize_dynamic(Tensor x, " + settled +
         ", bool symmetric, bool packed) -> (Tensor, Tensor, Tensor)");
  define("_quantize_packed(" + operands + ") -> Tensor");
  define("_dequantize_packed(" + operands + ", SymInt[] size, ScalarType dtype) -> Tensor");
  define("_unpack(Tensor packed, str qtype, SymInt[] size) -> Tensor");

  // `op` is "quantize", "dequantize" or "fake_quantize".
  m.def(("_map_into(" + operands + ", str op, Tensor(a!) out) -> ()").c_str());
  for (const char* name : {"_backward", "_fused_backward"}) {
    define(name + ("(" + operands) +
           ", str op, Tensor grad, bool[3] wanted) -> (Tensor, Tensor, Tensor)");
  }
}
