"""Quantized layers on the CPU beside their peers and their floor, with the weights out of cache."""

import argparse
import itertools
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import torchq
from benchmarks.floors import Floors
from benchmarks.nn import linear_peers as peers
from benchmarks.ops.cpu import machine
from benchmarks.timing import race

SHAPES = {"4096x4096": (4096, 4096), "576x1536": (576, 1536), "768x768": (768, 768)}
# Each contender takes turns among copies of its weights that hold at least this many bytes.
BEYOND_CACHE = 128 << 20

INT8, INT4 = torchq.Recipe.of("int8"), torchq.Recipe.of("int4")
INT8_PEERS = {"torch": peers.torch_int8, "ONNX Runtime": peers.onnx_runtime_int8}
INT4_PEERS = {"torch": peers.torch_int4, "ONNX Runtime": peers.onnx_runtime_int4}
FLOAT_PEERS = {"float32": peers.floating}


def own_int8(weight: Tensor) -> peers.Layer:
    source = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    source.weight = torch.nn.Parameter(weight)
    return partial(partial, torchq.nn.Linear.from_float(source, INT8))


def in_blocks(qtype: str, block_size: int, *, offsets: bool = False) -> torchq.Recipe:
    """Returns the int4 recipe with other weights, whose scales need no search."""
    return replace(
        INT4, weights=torchq.Weights(qtype, block_size, offsets=offsets, scale_dtype=torch.float16)
    )


# For the schemes that no other library has a kernel for.
OWN_PEERS = {"our int8": own_int8, **FLOAT_PEERS}
# Each case's recipe, kind of product, and peers.
CASES = {
    "int8": (INT8, "int8", INT8_PEERS),
    "int8, fused": (INT8, "int8", INT8_PEERS),
    "int8, one scale a row": (
        replace(INT8, cpu_activations=torchq.Activations("int8", -1)),
        "int8",
        INT8_PEERS,
    ),
    "int4": (INT4, "int4", INT4_PEERS),
    "int8, floating input": (replace(INT8, cpu_activations=None), "float", FLOAT_PEERS),
    "int4, floating input": (replace(INT4, cpu_activations=None), "float", FLOAT_PEERS),
    "fp8": (torchq.Recipe.of("fp8"), "float", FLOAT_PEERS),
    "nf4": (torchq.Recipe(torchq.Weights("nf4", 64)), "float", FLOAT_PEERS),
    **{
        name: (recipe, "int4", OWN_PEERS)
        for bits in (3, 5, 6)
        for name, recipe in {
            f"int{bits}, whole rows": in_blocks(f"int{bits}", -1),
            f"uint{bits}, blocks of 32": in_blocks(f"uint{bits}", 32, offsets=True),
            f"int{bits}, blocks of 16": in_blocks(f"int{bits}", 16),
        }.items()
    },
    **{f"rot{bits}": (torchq.Recipe.of(f"rot{bits}"), "int4", OWN_PEERS) for bits in range(2, 7)},
    "int4, blocks of 16": (in_blocks("int4", 16), "int4", OWN_PEERS),
    "int8, blocks of 16": (in_blocks("int8", 16), "int8", OWN_PEERS),
    "int6, floating input": (torchq.Recipe(torchq.Weights("int6", 32)), "float", FLOAT_PEERS),
    "int7, by tiles": (torchq.Recipe(torchq.Weights("int7", 32)), "float", FLOAT_PEERS),
}


def in_turn(layers: list[peers.Layer], x: Tensor) -> Callable[[], object]:
    calls = itertools.cycle([layer(x) for layer in layers])
    return lambda: next(calls)()


def measure(name: str, shape: str, floors: Floors, options: argparse.Namespace) -> None:
    recipe, kind, makers = CASES[name]
    source = torch.nn.Linear(*SHAPES[shape][::-1], bias=False)
    weight = source.weight.normal_(std=0.02).detach()
    size = torchq.nn.Linear.from_float(source, recipe).weight.nbytes
    copies = [torchq.nn.Linear.from_float(source, recipe) for _ in range(-(-BEYOND_CACHE // size))]
    if name.endswith("fused"):
        copies = [torchq.fuse(layer, torch.zeros(2, weight.shape[1])) for layer in copies]
    layers = {"torchq": [partial(partial, layer) for layer in copies]}
    for peer, make in makers.items():
        count = -(-BEYOND_CACHE // weight.nbytes) if make is peers.floating else len(copies)
        layers[peer] = [make(weight) for _ in range(count)]
    for rows in options.rows:
        x = torch.randn(rows, weight.shape[1]).to(getattr(torch, options.dtype))
        times = race({who: in_turn(each, x) for who, each in layers.items()}, options.seconds)
        took = times.pop("torchq")
        print(
            f"{shape:<11}{name:<23}{rows:>5}{took * 1e6:>11.1f}"
            f"{floors.seconds(size, rows * weight.numel(), kind) * 1e6:>10.1f}"
            f"{min(times.values()) / took:>8.2f}x  ",
            ", ".join(f"{peer} {seconds * 1e6:.1f}" for peer, seconds in times.items()),
            flush=True,
        )


def measure_embedding(seconds: float) -> None:
    source = torch.nn.Embedding(49152, 576)
    ours = torchq.nn.Embedding.from_float(source)
    packed = torch.ops.quantized.embedding_bag_byte_prepack(source.weight)
    for rows in (1, 256, 4096):
        indices, bags = torch.randint(49152, (rows,)), torch.arange(rows)
        theirs = partial(
            torch.ops.quantized.embedding_bag_byte_rowwise_offsets, packed, indices, bags
        )
        calls = {"torchq": partial(ours, indices), "float32": partial(source, indices)}
        times = race(calls | {"torch's int8 kernel": theirs}, seconds)
        print(f"embedding, {rows} rows:", ", ".join(f"{n} {t * 1e6:.1f}" for n, t in times.items()))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="least time spent on a case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*deprecated")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    floors = Floors()
    print(machine(), floors, sep="\n")
    print(
        f"{options.dtype:<34}{'rows':>5}{'torchq µs':>11}{'floor µs':>10}{'ratio':>9}   peers, µs"
    )
    for shape, name in itertools.product(options.shapes, options.cases):
        measure(name, shape, floors, options)
    if options.cases == list(CASES):
        measure_embedding(options.seconds)


if __name__ == "__main__":
    main()
