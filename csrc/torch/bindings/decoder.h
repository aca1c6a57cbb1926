// Gives torchq/_integrations/transformers/decoder the engine's decoder. Every size that the engine
// trusts is checked here.
#pragma once

#include "engine/decoder.h"
#include "torch/bindings/program.h"
#include "torch/ops/geometry.h"

namespace torchq::python {

// A tensor of pages has the shape [sequences, heads, pages, bytes]. It comes with the number of its
// first page.
using PageTensor = std::pair<Tensor, int64_t>;

inline cpu::BlockCache cache_of(const PageTensor& given, cpu::PageLayout layout, int64_t sequences,
                                int64_t heads, int64_t first_token, int64_t end_token) {
  const auto& [pages, first_page] = given;
  TORCH_CHECK(pages.is_cpu() && pages.scalar_type() == at::kByte && pages.is_contiguous() &&
                  pages.dim() == 4 && pages.size(1) == heads && pages.size(3) == layout.bytes(),
              "torchq: the cache was made for another model, or with another `cache` argument");
  TORCH_CHECK(pages.size(0) == sequences, "torchq: the cache holds ", pages.size(0),
              " sequences, but the input has ", sequences);
  TORCH_CHECK(first_page >= 0 && first_page * cpu::kPageTokens <= first_token &&
                  end_token <= (first_page + pages.size(2)) * cpu::kPageTokens,
              "torchq: the cache has no pages for tokens ", first_token, " to ", end_token);
  return {{layout, pages.mutable_data_ptr<uint8_t>(), first_page}, pages.size(2)};
}

inline bool is_dense_float32(const Tensor& tensor, int64_t dimensions) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.is_contiguous() &&
         tensor.dim() == dimensions;
}

// `keys` and `values` are [sequences, heads, tokens, width], and start at token `past`.
inline void copy_cache(const PageTensor& pages, int code_bytes, const Tensor& keys,
                       const Tensor& values, int64_t past, bool reads) {
  HANDLE_TH_ERRORS
  TORCH_CHECK(is_dense_float32(keys, 4) && is_dense_float32(values, 4) &&
                  keys.sizes() == values.sizes() && (code_bytes == 1 || code_bytes == 2),
              "torchq: a cache can't hold keys of shape ", keys.sizes(), " with values of shape ",
              values.sizes());
  const cpu::BlockCache cache = cache_of(pages, {keys.size(3), code_bytes}, keys.size(0),
                                         keys.size(1), past, past + keys.size(2));
  const py::gil_scoped_release unlocked;
  cpu::copy_cache(
      cache, keys.size(0) * keys.size(1), keys.size(2),
      {keys.mutable_data_ptr<float>(), values.mutable_data_ptr<float>(), keys.size(3), past},
      reads);
  END_HANDLE_TH_ERRORS_PYBIND
}

// Takes the records of torchq/_integrations/transformers/decoder/blocks.py. It points into the
// model's own tensors, so it sees any value that is written to them.
class Decoder {
 public:
  Decoder(const py::list& blocks, py::handle last_norm, int64_t channels, int code_bytes)
      : channels_(channels), code_bytes_(code_bytes) {
    TORCH_CHECK(code_bytes == 1 || code_bytes == 2, "torchq: a cache has codes of 1 or 2 bytes");
    for (const py::handle block : blocks) blocks_.push_back(block_from(block));
    last_norm_ = norm_from(last_norm, channels);
  }

  // Whether each tensor still has the memory and the dtype that it had.
  bool is_current() const {
    // The weights have pushed all of this out of the cache since the last token.
    for (const Watched& w : watched_) {
      const auto* tensor = reinterpret_cast<const char*>(w.tensor.unsafeGetTensorImpl());
      for (size_t i = 0; i < sizeof(c10::TensorImpl); i += 64) __builtin_prefetch(tensor + i);
      __builtin_prefetch(w.owner.unsafeGetStorageImpl());
    }
    return std::ranges::all_of(watched_, [](const Watched& w) {
      return w.tensor.is_cpu() && w.tensor.storage().data() == w.storage &&
             w.tensor.storage_offset() == w.offset && w.tensor.scalar_type() == w.dtype &&
             w.tensor.numel() == w.count && w.tensor.is_contiguous();
    });
  }

  // Runs as many blocks as there are caches, and replaces `hidden` with the result.
  void run(const Tensor& hidden, int64_t past, const std::vector<PageTensor>& pages,
           const std::vector<std::pair<Tensor, Tensor>>& angles, const OptionalTensor& mask) const {
    HANDLE_TH_ERRORS
    TORCH_CHECK(is_dense_float32(hidden, 3) && hidden.size(2) == channels_ && hidden.numel() != 0,
                "torchq: the decoder takes ", channels_, " channels, but the input has shape ",
                hidden.sizes());
    const int64_t sequences = hidden.size(0), tokens = hidden.size(1);
    TORCH_CHECK(!mask || (mask->is_cpu() && mask->scalar_type() == at::kBool && mask->dim() == 2 &&
                          mask->is_contiguous() && mask->size(0) == sequences),
                "torchq: the attention mask doesn't have a row for each of ", sequences,
                " sequences");
    std::vector<cpu::Rotation> rotations;
    for (const auto& [cos, sin] : angles) {
      TORCH_CHECK(is_dense_float32(cos, 3) && is_dense_float32(sin, 3) &&
                      cos.sizes() == sin.sizes() && cos.size(1) == tokens &&
                      (cos.size(0) == 1 || cos.size(0) == sequences) && cos.size(2) % 2 == 0,
                  "torchq: rotary angles of shape ", cos.sizes(), " don't fit an input of shape ",
                  hidden.sizes());
      rotations.push_back({cos.const_data_ptr<float>(), sin.const_data_ptr<float>(), cos.size(2),
                           cos.size(0) == 1 ? 0 : tokens * cos.size(2)});
    }
    TORCH_CHECK(pages.size() <= blocks_.size() && past >= 0,
                "torchq: the decoder has fewer blocks than caches");
    std::vector<cpu::BlockCache> caches;
    for (size_t i = 0; i < pages.size(); ++i) {
      const cpu::DecoderBlock& block = blocks_[i];
      TORCH_CHECK(rotations.at(block.rotation).width <= block.width,
                  "torchq: there are more rotary angles than a head has channels");
      caches.push_back(cache_of(pages[i], {block.width, code_bytes_}, sequences, block.cached_heads,
                                greater<int64_t>(past + 1 - block.window, 0), past + tokens));
    }
    const py::gil_scoped_release unlocked;
    cpu::run_decoder(
        {blocks_.data(), pages.size()}, last_norm_,
        {hidden.mutable_data_ptr<float>(), sequences, tokens, channels_, past, caches, rotations,
         mask ? mask->const_data_ptr<bool>() : nullptr, mask ? mask->size(1) : 0});
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  // `owner` keeps the memory alive even if the tensor is given other memory.
  struct Watched {
    Tensor tensor;
    c10::Storage owner;
    const void* storage;
    int64_t offset, count;
    at::ScalarType dtype;
  };

  const Tensor& watch(Tensor tensor) {
    const Watched watched{
        tensor,         tensor.storage(),    tensor.storage().data(), tensor.storage_offset(),
        tensor.numel(), tensor.scalar_type()};
    return watched_.emplace_back(watched).tensor;
  }

  Array floats_from(py::handle given, int64_t count) {
    if (given.is_none()) return {};
    const Tensor& tensor = watch(given.cast<Tensor>());
    const at::ScalarType dtype = tensor.scalar_type();
    TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.numel() == count &&
                    (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf),
                "torchq: expected ", count, " floats on the CPU, but got a ", tensor.toString(),
                " of shape ", tensor.sizes());
    return array_of(tensor);
  }

  cpu::RmsNorm norm_from(py::handle given, int64_t count) {
    if (given.is_none()) return {};
    return {floats_from(given.attr("weight"), count), given.attr("epsilon").cast<float>(),
            given.attr("shift").cast<float>()};
  }

  cpu::Projection projection_from(py::handle given, int64_t columns) {
    const py::object held = given.attr("weights");
    const Weights& weights = held.cast<const Weights&>();
    const int64_t block = given.attr("input_block").cast<int64_t>();
    const int64_t min_rows = given.attr("min_rows").cast<int64_t>();
    TORCH_CHECK(block >= 0 && block <= columns && weights.stored &&
                    cpu::has_kernels({weights.stored->weights, {}, block, min_rows}) &&
                    weights.stored->weights.columns == columns,
                "torchq: a layer's weights don't fit its input of ", columns, " channels");
    matrices_.push_back(*weights.stored);
    for (const py::handle part : given.attr("parts")) watch(part.cast<Tensor>());
    const WeightMatrix& matrix = weights.stored->weights;
    const Array scale = floats_from(given.attr("input_scale"), 1);
    TORCH_CHECK(!scale.data || (scale.dtype == Dtype::F32 && block == columns),
                "torchq: a calibrated scale must be float32, and cover a whole row");
    return {matrix,
            floats_from(given.attr("bias"), matrix.rows),
            block,
            min_rows,
            static_cast<const float*>(scale.data),
            order_from(given.attr("input_order"), columns)};
  }

  const int64_t* order_from(py::handle given, int64_t columns) {
    if (given.is_none()) return nullptr;
    const Tensor order = given.cast<Tensor>();
    TORCH_CHECK(order.is_cpu() && order.is_contiguous() && order.scalar_type() == at::kLong &&
                    order.numel() == columns,
                "torchq: an input_order must have one int64 for each of ", columns, " columns");
    watch(order);
    return order.const_data_ptr<int64_t>();
  }

  std::optional<cpu::Router> router_from(py::handle given) {
    if (given.is_none()) return {};
    const int64_t experts = given.attr("experts").cast<int64_t>();
    const cpu::Router router{floats_from(given.attr("weight"), experts * channels_),
                             floats_from(given.attr("bias"), experts), experts,
                             given.attr("chosen").cast<int64_t>(),
                             given.attr("normalizes").cast<bool>()};
    TORCH_CHECK(router.weight.data && 0 < router.chosen && router.chosen <= experts,
                "torchq: a router can't choose ", router.chosen, " of ", experts, " experts");
    return router;
  }

  // Whether each of a stack's layers has this many outputs, and blocks of its own.
  static bool stacks(const cpu::Projection& stack, int64_t layers, int64_t outputs) {
    const WeightMatrix& matrix = stack.weights;
    return matrix.rows == layers * outputs &&
           (matrix.block_rows == matrix.rows || outputs % matrix.block_rows == 0);
  }

  cpu::DecoderBlock block_from(py::handle given) {
    const auto integer = [&](const char* name) { return given.attr(name).cast<int64_t>(); };
    const auto norm = [&](const char* name, int64_t count) {
      return norm_from(given.attr(name), count);
    };
    const auto inputs = [&](py::handle listed) {
      std::vector<cpu::Projection> layers;
      for (const py::handle layer : listed) layers.push_back(projection_from(layer, channels_));
      return layers;
    };
    const int64_t heads = integer("heads"), cached_heads = integer("cached_heads");
    const int64_t width = integer("width");
    const py::object mlp = given.attr("mlp"), gate = mlp.attr("gate");
    std::vector<cpu::Projection> mlp_inputs = inputs(mlp.attr("inputs"));
    const std::optional<cpu::Router> router = router_from(mlp.attr("router"));
    const int64_t experts = router ? router->experts : 1;
    const int64_t gates = cpu::outputs_of(mlp_inputs) / experts / 2;
    cpu::DecoderBlock block{
        norm("before_attention", channels_),
        norm("query_norm", width),
        norm("key_norm", width),
        norm("after_attention", channels_),
        norm("before_mlp", channels_),
        norm("after_mlp", channels_),
        inputs(given.attr("attention_inputs")),
        std::move(mlp_inputs),
        projection_from(given.attr("attention_output"), heads * width),
        projection_from(mlp.attr("output"), gates),
        heads,
        cached_heads,
        width,
        integer("window"),
        given.attr("scale").cast<float>(),
        {static_cast<cpu::Activation>(gate.attr("activation").cast<int>()),
         gate.attr("limit").cast<float>(), gate.attr("sharpness").cast<float>()},
        integer("rotation"),
        floats_from(given.attr("sinks"), heads),
        given.attr("update_scale").cast<float>(),
        router};
    TORCH_CHECK(cached_heads > 0 && width > 0 && heads % cached_heads == 0 && block.window > 0 &&
                    cpu::outputs_of(block.attention_inputs) == (heads + 2 * cached_heads) * width &&
                    (router ? block.mlp_inputs.size() == 1 && !block.after_mlp.weight.data &&
                                  stacks(block.mlp_inputs[0], experts, 2 * gates)
                            : cpu::outputs_of(block.mlp_inputs) == 2 * gates) &&
                    block.attention_output.weights.rows == channels_ &&
                    stacks(block.mlp_output, experts, channels_) &&
                    block.before_attention.weight.data && block.before_mlp.weight.data,
                "torchq: the sizes of a block's layers don't fit one another");
    return block;
  }

  const int64_t channels_;
  const int code_bytes_;
  std::vector<Watched> watched_;
  std::vector<cpu::StoredMatrix> matrices_;
  std::vector<cpu::DecoderBlock> blocks_;
  cpu::RmsNorm last_norm_;
};

inline void bind_decoder(py::module_& m) {
  m.attr("PAGE_TOKENS") = cpu::kPageTokens;
  m.def("page_bytes",
        [](int64_t width, int code_bytes) { return cpu::PageLayout{width, code_bytes}.bytes(); });
  m.def("copy_cache", copy_cache);
  py::class_<Decoder>(m, "Decoder")
      .def(py::init(
          [](const py::list& blocks, py::handle last_norm, int64_t channels, int code_bytes) {
            HANDLE_TH_ERRORS
            return std::make_unique<Decoder>(blocks, last_norm, channels, code_bytes);
            END_HANDLE_TH_ERRORS_PYBIND
          }))
      .def("is_current", &Decoder::is_current)
      .def("run", &Decoder::run);
}

}  // namespace torchq::python
