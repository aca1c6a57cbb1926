"""Newer architectures beside a Llama of their size: bytes read a second, and the time to fuse.

The weights are random, in the shapes of Qwen3.5-0.8B, Gemma 4 E2B, LFM2-350M and Granite 3.1's
mixture of 1B. Gemma's vocabulary is cut to an eighth, since its table of per-layer embeddings would
take 9 GB before quantizing.
Each Llama has its model's width, depth and vocabulary, and an MLP that makes the two read as much.

Decoding is greedy, through `generate`, and the two take turns. Fusing may put work off until the
first call, so that call's extra time is given too. The first model of a run also pays for imports.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import accelerate
import torch
import transformers
from transformers import PreTrainedConfig

import torchq
from benchmarks.ops.cpu import machine
from benchmarks.token_rates import rates, token_times
from torchq.transformers import fuse_decoder

CONFIGS = {
    "qwen3.5": transformers.Qwen3_5TextConfig(
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "gemma4": transformers.Gemma4TextConfig(
        vocab_size=32768,
        vocab_size_per_layer_input=32768,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=35,
        num_key_value_heads=1,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "lfm2": transformers.Lfm2Config(
        hidden_size=1024,
        intermediate_size=6656,
        num_hidden_layers=16,
        num_attention_heads=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
    ),
    "granite-moe": transformers.GraniteMoeConfig(
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
    "deep-llama": transformers.LlamaConfig(
        hidden_size=256, intermediate_size=768, num_hidden_layers=80, num_attention_heads=4
    ),
}


def without_weights(config: PreTrainedConfig) -> Any:
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    return model.eval()


def random_model(config: PreTrainedConfig, recipe: str) -> Any:
    """A quantized model. Its float matrices were views of one tensor, which is quick to fill."""
    model = without_weights(config)
    weights = dict(model.named_parameters())
    # The period is odd, so that the rows of a matrix differ.
    noise = 0.02 * torch.randn(1_000_003, generator=torch.manual_seed(0))
    noise = noise.repeat(max(each.numel() for each in weights.values()) // len(noise) + 2)
    for i, (name, weight) in enumerate(weights.items()):
        values = noise[64 * i :][: weight.numel()].view(weight.shape)
        weights[name] = values if weight.ndim > 1 else 1 + values
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    return torchq.quantize_model(model, recipe, progress=False)


def bytes_read(model: Any) -> int:
    """The bytes of weights that a token reads. Of the tables, only a tied head is read whole."""

    def tensors(*modules: torch.nn.Module) -> set[torch.Tensor]:
        return {each for module in modules for each in (*module.parameters(), *module.buffers())}

    tables = (module for module in model.modules() if isinstance(module, torchq.nn.Embedding))
    read = (tensors(model) - tensors(*tables)) | tensors(model.get_output_embeddings())
    experts = tensors(*(each for name, each in model.named_modules() if name.endswith(".experts")))
    share = model.config.num_experts_per_tok / model.config.num_local_experts if experts else 1
    return round(sum(tensor.nbytes * (share if tensor in experts else 1) for tensor in read))


def llama_like(config: PreTrainedConfig, size: int, recipe: str) -> PreTrainedConfig:
    """The config of a Llama with this one's width, depth and head, whose tokens read `size`."""

    def llama(intermediate_size: int) -> PreTrainedConfig:
        return transformers.LlamaConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            intermediate_size=intermediate_size,
            num_hidden_layers=config.num_hidden_layers,
            num_attention_heads=config.hidden_size // 64,
            num_key_value_heads=config.hidden_size // 256,
            tie_word_embeddings=True,
        )

    step = 128
    one, two = (
        bytes_read(torchq.quantize_model(without_weights(llama(width)), recipe, progress=False))
        for width in (step, 2 * step)
    )
    return llama(step * (1 + round((size - one) / (two - one))))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name: str, options: argparse.Namespace) -> None:
    config = CONFIGS[name]
    models = {name: random_model(config, options.recipe)}
    if config.model_type != "llama":
        twin = llama_like(config, bytes_read(models[name]), options.recipe)
        models["its Llama"] = random_model(twin, options.recipe)
    sizes = {who: bytes_read(model) for who, model in models.items()}
    delays = {}
    for who, model in models.items():
        generate = partial(token_times, model, list(range(100, 116)), 4)
        fusing, first, later = map(seconds, (partial(fuse_decoder, model), generate, generate))
        delays[who] = f"{fusing:>10.1f}{first - later:>14.1f}"
    runs = {who: partial(token_times, model) for who, model in models.items()}
    _, decoding = rates(runs, options.prompt, options.rounds)
    speeds = {who: sizes[who] * decoding[who] for who in models}
    for who, speed in speeds.items():
        share = f"{speed / speeds['its Llama']:.0%}" if "its Llama" in speeds else ""
        figures = f"{sizes[who] / 1e6:>8.0f}{decoding[who]:>10.1f}{speed / 1e9:>7.1f}{share:>10}"
        print(f"{who:<12}{figures}{delays[who]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--recipe", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=16, help="its length in tokens")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(options.threads)
    print(machine())
    print(f"{'':<12} MB read  tokens/s   GB/s  of Llama  fusing s  first call s")
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
