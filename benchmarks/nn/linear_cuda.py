"""Quantized layers on a GPU beside bfloat16's and their floor, in CUDA graphs, out of cache."""

import argparse
import copy
import itertools
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import torchq
from benchmarks.timing import race

SHAPES = "14336x4096", "4096x14336", "576x1536", "768x768"
RECIPES = "w4a16", "int4", "nf4", "nvfp4", "int8", "fp8"
BEYOND_CACHE = 200 << 20


def graph_of(layer: torch.nn.Module, x: Tensor) -> tuple[Callable[[], None], int]:
    """A graph that calls copies of the layer in turn, and their number."""
    layers = [copy.deepcopy(layer) for _ in range(-(-BEYOND_CACHE // layer.weight.nbytes))]
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in layers:
            each(x)
    return lambda keep=layers: graph.replay(), len(layers)


@lru_cache(maxsize=1)
def layers_of(shape: str, recipes: tuple[str, ...]) -> tuple[Any, dict[str, Any]]:
    """Returns a bfloat16 layer, and its quantized forms by recipe."""
    outputs, inputs = map(int, shape.split("x"))
    source = torch.nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)
    return source, {name: torchq.nn.Linear.from_float(source, name) for name in recipes}


def limits(timed: Callable[..., dict[str, float]]) -> tuple[float, dict[str, float]]:
    """A copy's bandwidth, and ATen's rates of products on large square matrices."""
    size = 8192
    square = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    calls = {"copy": partial(square.clone().copy_, square), "bfloat16": lambda: square @ square.T}
    if torch.cuda.get_device_capability() >= (8, 9):
        codes, one = square.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        calls["fp8"] = partial(torch._scaled_mm, codes, codes.T, one, one, out_dtype=square.dtype)
    times = timed(calls)
    bandwidth = 2 * square.nbytes / times.pop("copy")
    return bandwidth, {kind: size**3 / seconds for kind, seconds in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="least time spent on a case")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="outputs x inputs")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    options = parser.parse_args()
    timed = partial(race, seconds=options.seconds, wait=torch.cuda.synchronize)
    bandwidth, peaks = limits(timed)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth / 1e9:.0f} GB/s")
    print(f"{'':<18}{'rows':>5}{'torchq µs':>11}{'floor µs':>10}{'bfloat16 µs':>13}{'ratio':>9}")

    for shape, rows in itertools.product(options.shapes, options.rows):
        source, ours = layers_of(shape, tuple(options.recipes))
        x = source.weight.new_empty(rows, source.in_features).normal_()
        graphs = {name: graph_of(layer, x) for name, layer in (ours | {"peer": source}).items()}
        times = timed({name: replay for name, (replay, _) in graphs.items()})
        took = {name: times[name] / calls for name, (_, calls) in graphs.items()}
        for name, layer in ours.items():
            products = rows * source.weight.numel() / peaks.get(name, peaks["bfloat16"])
            floor = max(layer.weight.nbytes / bandwidth, products)
            print(
                f"{shape:<12}{name:<6}{rows:>5}{took[name] * 1e6:>11.1f}{floor * 1e6:>10.1f}"
                f"{took['peer'] * 1e6:>13.1f}{took['peer'] / took[name]:>8.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
