// Runs a scripted model that uses torchq's ops, with no Python:
//
//   run_model model.pt 0.5 -1 2    the numbers are one input row; prints one output a line
#include <ATen/ops/tensor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iomanip>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: run_model MODEL NUMBER...");
  std::vector<float> row;
  for (int i = 2; i < argc; ++i) row.push_back(std::stof(argv[i]));

  const c10::InferenceMode inference;
  torch::jit::Module model = torch::jit::load(argv[1]);
  const at::Tensor output = model.forward({at::tensor(row).unsqueeze(0)}).toTensor().flatten();
  for (int64_t i = 0; i < output.numel(); ++i) {
    std::cout << std::setprecision(9) << output[i].item<float>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
