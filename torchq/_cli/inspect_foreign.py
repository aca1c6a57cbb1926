"""Lists the matrices of another tool's model, for the command line's `inspect`."""

import math
from pathlib import Path

import torch

from torchq import _text
from torchq._integrations.transformers.foreign_files import found, gguf_files, gguf_module
from torchq._report.report import scheme_text
from torchq._storage.formats.source import reading_layer


def listing(path: Path) -> str:
    if paths := gguf_files(
        str(path) if path.suffix != ".safetensors" else str(path.parent), None, {}
    ):
        return _gguf_listing(paths)
    folder = path if path.is_dir() else path.parent
    if not (folder / "config.json").exists():
        raise ValueError(f"torchq: {path} has no .safetensors or .gguf file")
    if (source := found(str(folder), None, {})[1]) is None:
        raise ValueError(
            f"torchq: {path} is not a torchq checkpoint, nor quantized by another tool"
        )
    rows = []
    for name, encoded in source.matrices.items():
        with reading_layer(layer := name.removesuffix(".weight")):
            codes = encoded.read()
            scheme = scheme_text(
                codes.as_qtensor(torch.float32)._stored.scheme, None, is_static=False
            )
        scheme += ", with reordered inputs" * (codes.order is not None)
        size = sum(part.nbytes for part in encoded.parts)
        rows.append((layer, source.method, scheme, tuple(codes.codes.shape), size))
    return _as_table(rows, [tensor.nbytes for tensor in source.tensors.values()])


def _gguf_listing(paths: list[Path]) -> str:
    """Needs only the header, so it serves any architecture and any type."""
    rows, others = [], []
    for path in paths:
        for name, (kind, shape, blocks) in gguf_module("header").opened(path)[1].items():
            if len(blocks) == math.prod(shape):
                others.append(blocks.nbytes)
            else:
                rows.append((name.removesuffix(".weight"), "gguf", kind, shape, blocks.nbytes))
    return _as_table(rows, others)


def _as_table(rows: list[tuple[str, str, str, tuple[int, ...], int]], others: list[int]) -> str:
    cells = [["layer", "format", "scheme", "shape", "bytes"]]
    for *names, shape, size in rows:
        cells.append([*names, "x".join(map(str, shape)), _text.size_text(size)])
    rest, total = sum(others), sum(row[-1] for row in rows) + sum(others)
    return (
        f"{_text.as_text(cells, 3)}\n{len(rows)} quantized layers, {len(others)} other tensors of "
        f"{_text.size_text(rest)}, {_text.size_text(total)} in all"
    )
