"""Draws speed ratios as bars, one panel for each size."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure


class Result(NamedTuple):
    size: str
    case: str
    peer: str
    ratio: float


def draw(results: list[Result], machine: str, path: Path) -> None:
    sizes = list(dict.fromkeys(result.size for result in results))
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, size in zip(panels, sizes, strict=True):
        rows = [result for result in reversed(results) if result.size == size]
        ratios = [row.ratio for row in rows]
        labels = [f"{row.case} vs {row.peer}" for row in rows]
        bars = panel.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#2a6fb0")
        panel.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xscale("log")
        panel.set_xlim(0.5, 2.2 * max(result.ratio for result in results))
        panel.set_xticks([1, 3, 10, 30], ["1x", "3x", "10x", "30x"])
        panel.set_title(f"float32, {size}")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("How many times faster torchq is")
    figure.supxlabel(machine, fontsize=9)
    figure.savefig(path, dpi=110)
