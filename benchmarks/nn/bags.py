"""EmbeddingBag beside torch.ao's, module against module, on tables larger than the cache."""

import argparse
import itertools
import warnings
from collections.abc import Callable

import torch
import torch.ao.nn.quantized
from torch import Tensor

import torchq
from benchmarks.ops.cpu import machine
from benchmarks.timing import race

# Each case's weights, and the dtype of torch.ao's table. That has a scale and an offset for a row.
CASES = {
    "int8/32": (torchq.Recipe().embeddings, torch.quint8),
    "uint8/row": (torchq.Weights("uint8", offsets=True), torch.quint8),
    "uint4/32": (
        torchq.Weights("uint4", block_size=32, offsets=True, scale_dtype=torch.float16),
        torch.quint4x2,
    ),
    "uint4/row": (torchq.Weights("uint4", offsets=True, scale_dtype=torch.float16), torch.quint4x2),
}
# A table has this many weights, so its 4-bit codes take 128 MB.
TABLE_ELEMENTS = 1 << 28
# A contender goes through this many indices before it meets one again.
FRESH_INDICES = 1 << 22


def peer_of(table: Tensor, dtype: torch.dtype) -> torch.nn.Module:
    low, high = table.aminmax(dim=1)
    scale = (high - low) / (255 if dtype == torch.quint8 else 15)
    peer = torch.ao.nn.quantized.EmbeddingBag(1, table.shape[1], dtype=dtype)
    peer.set_weight(torch.quantize_per_channel(table, scale, -low / scale, 0, dtype))
    return peer


def with_fresh_indices(
    layer: torch.nn.Module, rows: int, batch: int, length: int
) -> Callable[[], object]:
    count = min(FRESH_INDICES // (batch * length), 1 << 16)
    indices = itertools.cycle(torch.randint(rows, (count, batch * length)).unbind())
    offsets = torch.arange(batch) * length
    return lambda: layer(next(indices), offsets)


def measure(name: str, table: Tensor, options: argparse.Namespace) -> None:
    weights, dtype = CASES[name]
    source = torch.nn.EmbeddingBag.from_pretrained(table, mode="sum")
    ours = torchq.nn.EmbeddingBag.from_float(source, torchq.Recipe(embeddings=weights))
    layers = {"torchq": ours, "peer": peer_of(table, dtype)}
    for batch, length in itertools.product(options.batches, options.lengths):
        calls = {who: with_fresh_indices(m, len(table), batch, length) for who, m in layers.items()}
        times = race(calls, options.seconds)
        print(
            f"{name:<11}{table.shape[1]:>6}{batch:>7}{length:>8}{times['torchq'] * 1e6:>11.1f}"
            f"{times['peer'] * 1e6:>11.1f}{times['peer'] / times['torchq']:>8.2f}x",
            flush=True,
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="least time spent on a case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 20, 100])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*deprecated")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    print(machine())
    print(f"{'':<11}{'width':>6}{'batch':>7}{'length':>8}{'torchq µs':>11}{'peer µs':>11}    ratio")
    for width in options.widths:
        table = torch.rand(TABLE_ELEMENTS // width, width).sub_(0.5)
        for name in options.cases:
            measure(name, table, options)


if __name__ == "__main__":
    main()
