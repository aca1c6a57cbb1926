"""The command `inspect`, which lists a checkpoint's layers. torchq's own need no transformers."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

from torchq import _text
from torchq._report.report import scheme_text
from torchq._storage.files import open_safetensors, opened
from torchq._storage.manifest import KEY


def inspect(options: argparse.Namespace) -> None:
    path: Path = options.checkpoint
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if path.exists() and not _is_ours(path, files):
        import_module("torchq.transformers")
        return print(import_module("torchq._cli.inspect_foreign").listing(path))
    with opened(*files) as checkpoint:
        tensors: dict[str, Any] = {name: checkpoint.get(name) for name in checkpoint.stored_names}
        cells = [["layer", "kind", "scheme", "shape", "bytes"]]
        for name, entry in checkpoint.manifest.entries.items():
            is_static, is_tied = "input_scale" in entry.parts, entry.matrix != name
            scheme = scheme_text(entry.scheme, entry.inputs.cpu, is_static=is_static)
            scheme += f"; tied to {entry.matrix}" * is_tied
            keys = () if is_tied else checkpoint.manifest.matrix_keys(entry).values()
            held = _text.size_text(sum(tensors.pop(key).nbytes for key in keys if key in tensors))
            shape = "x".join(map(str, entry.shape))
            cells.append([name or "(model)", entry.kind, scheme, shape, held])
        print(_text.as_text(cells, 3))
        rest = _text.size_text(sum(tensor.nbytes for tensor in tensors.values()))
        total = _text.size_text(sum(file.stat().st_size for file in files))
        others = f"{len(tensors)} other tensors of {rest}"
        print(f"{len(cells) - 1} quantized layers, {others}, {total} in all")


def _is_ours(path: Path, files: list[Path]) -> bool:
    """A lone safetensors file is read as ours, for the sake of the error if it is not."""
    if not files or path.suffix == ".gguf":
        return False
    if not (files[0].parent / "config.json").exists():
        return True
    with open_safetensors(files[0]) as file:
        return KEY in (file.metadata() or {})
