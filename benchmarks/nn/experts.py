"""A mixture of experts beside a dense MLP that is as wide as one token's experts together.

Both do the same arithmetic, and for one token they read the same bytes. So the ratio of their times
is the share of a dense layer's bytes a second that the experts reach. No weights stay in cache.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

import torchq
from benchmarks.ops.cpu import machine
from benchmarks.timing import race
from torchq.transformers import fuse_decoder

# The blocks' dense MLPs hold at least this many weights.
BEYOND_CACHE = 200_000_000


class Shape(NamedTuple):
    """There are fewer experts than in the real model, which changes nothing for one token."""

    channels: int
    width: int
    experts: int
    chosen: int


SHAPES = {
    "Granite 1B": Shape(1024, 512, 32, 8),
    "Qwen3 30B": Shape(2048, 768, 32, 8),
    "GPT-OSS 20B": Shape(2880, 2880, 8, 4),
    "Mixtral 8x7B": Shape(4096, 14336, 3, 2),
}


def decoder(shape: Shape, recipe: str, *, is_dense: bool) -> Any:
    """Builds one block and copies it, since quantizing takes far longer than timing."""
    active = shape.chosen * shape.width
    blocks = -(-BEYOND_CACHE // (3 * active * shape.channels))
    model_class = transformers.MistralModel if is_dense else transformers.MixtralModel
    config = model_class.config_class(
        vocab_size=64,
        hidden_size=shape.channels,
        intermediate_size=active if is_dense else shape.width,
        num_hidden_layers=1,
        # Attention is small, so that it doesn't hide the difference.
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=64,
        sliding_window=None,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.chosen,
    )
    model = torchq.quantize_model(model_class(config).eval(), recipe, progress=False)
    for index in range(1, blocks):
        block = copy.deepcopy(model.layers[0], {id(model.config): model.config})
        block.self_attn.layer_idx = index
        for layer in block.modules():
            for name, matrix in layer.named_children():
                if isinstance(matrix, torchq.nn.Matrix):
                    # A new matrix is on huge pages, as a loaded one would be.
                    setattr(layer, name, torchq.nn.Matrix(matrix()))
        model.layers.append(block)
    model.config.num_hidden_layers = blocks
    return model


def calls(model: Any, shape: Shape, tokens: int) -> dict[str, Callable[[], object]]:
    """Each call has new inputs, and so other experts."""
    inputs = itertools.cycle(torch.randn(16, 1, tokens, shape.channels))
    weights, choices = torch.rand(16, tokens, shape.experts).topk(shape.chosen)
    routes = itertools.cycle(zip(choices, weights, strict=True))
    cache = transformers.DynamicCache(config=model.config)

    def layers() -> None:
        for block in model.layers:
            if hasattr(block.mlp, "experts"):
                block.mlp.experts(next(inputs)[0], *next(routes))
            else:
                block.mlp(next(inputs)[0])

    def fused() -> None:
        model(inputs_embeds=next(inputs), past_key_values=cache)
        cache.crop(-tokens)

    model(inputs_embeds=torch.randn(1, 16, shape.channels), past_key_values=cache)
    return {"layers": layers, "fused": fused}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="least time spent on a case")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--recipes", nargs="+", default=["int8", "int4"])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(machine())
    for name, recipe in itertools.product(options.shapes, options.recipes):
        shape = SHAPES[name]
        models = [fuse_decoder(decoder(shape, recipe, is_dense=each)) for each in (False, True)]
        for tokens in options.tokens:
            mixture, dense = (calls(model, shape, tokens) for model in models)
            cells = []
            for form in mixture:
                times = race({"mixture": mixture[form], "dense": dense[form]}, options.seconds)
                share = times["dense"] / times["mixture"]
                cells.append(f"{form} {times['mixture'] * 1e3:.3g} ms, {share:.0%} of dense")
            print(f"{name:<13}{recipe:<5}{tokens:>4} tokens  ", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
