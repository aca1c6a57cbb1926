"""Prints each type's size, range and error on normal data, and draws the small types' grids."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchq

INTEGERS = [f"int{bits}" for bits in (2, 3, 4, 5, 6, 7, 8, 16, 32)]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1", "nf4"]
BLOCK_FORMATS = ["mxfp8", "mxfp4", "nvfp4"]
DRAWN = ["int8", "float8_e4m3fn", "float8_e5m2", "int4", "float4_e2m1", "nf4", "int3", "int2"]


def error_of(x: Tensor, qtype: str, block_size: int | None) -> str:
    error = torchq.fake_quantize(x, qtype=qtype, block_size=block_size) - x
    return f"{100 * (error.norm() / x.norm()).item():#.3g}%"


def print_table() -> None:
    x = torch.randn(1024, 1024, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ends = torch.tensor([-torch.inf, torch.inf], dtype=torch.float64)
    for qtype in INTEGERS + FLOATS:
        low, high = torchq.fake_quantize(ends, 1.0, qtype=qtype).tolist()
        bits = 8 * torchq.quantize(x, qtype=qtype).codes.nbytes / x.numel()
        errors = " | ".join(error_of(x, qtype, size) for size in (None, 32))
        print(f"| `{qtype}` | {bits:g} | {low:.0f} to {high:.0f} | {errors} |")
    for qtype in BLOCK_FORMATS:
        bits = 8 * torchq.quantize(x, qtype=qtype).nbytes / x.numel()
        print(f"| `{qtype}` | {bits:.3g} | | | {error_of(x, qtype, None)} |")


def draw(path: Path) -> None:
    sweep = torch.logspace(-6, 5, 20_000)
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panel = figure.subplots()
    for row, qtype in enumerate(reversed(DRAWN)):
        levels = torchq.fake_quantize(torch.cat([-sweep, sweep]), 1.0, qtype=qtype).unique()
        levels /= levels.max()
        panel.vlines(levels[levels >= -1], row - 0.3, row + 0.3, color="#2a6fb0", linewidth=0.8)
    panel.set_yticks(range(len(DRAWN)), DRAWN[::-1])
    panel.set_xlabel("level, as a share of the largest")
    panel.tick_params(left=False)
    panel.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="where to draw the grids")
    options = parser.parse_args()
    print_table()
    if options.chart:
        draw(options.chart)


if __name__ == "__main__":
    main()
