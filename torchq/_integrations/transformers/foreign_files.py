"""Finds a model's files, on the Hub or in a folder, and gives them to their format's reader."""

import json
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.config import METHOD
from torchq._storage.files import open_safetensors
from torchq._storage.formats import awq, bitsandbytes, compressed_reading, fp8, gptq
from torchq._storage.formats.source import Settings, Source

_READERS: dict[str, Callable[[Source, Settings], None]] = {
    "gptq": gptq.read,
    "awq": awq.read,
    "compressed-tensors": compressed_reading.read,
    "bitsandbytes": bitsandbytes.read,
    "fp8": fp8.read,
}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def gguf_module(name: str) -> Any:
    try:
        import_module("gguf")
    except ImportError as error:
        raise ImportError("torchq: GGUF files need `python -m pip install gguf`") from error
    return import_module(f"torchq._storage.formats.gguf.{name}")


def gguf_files(name: str, gguf_file: str | None, hub: Mapping[str, Any]) -> list[Path]:
    """Returns the GGUF file that is meant, or its parts, or nothing if the model is not one."""
    path = Path(name)
    if gguf_file is None and (path.is_file() or path.suffix == ".gguf"):
        path.stat()
        name, gguf_file = str(path.parent), path.name
    elif gguf_file is None and path.is_dir() and not (path / "config.json").exists():
        found = {re.sub(r"-\d{5}-of-", "-00001-of-", file.name) for file in path.glob("*.gguf")}
        if len(found) > 1:
            raise ValueError(f"torchq: {path} has {len(found)} GGUF files; name one of them")
        gguf_file = next(iter(found), None)
    if gguf_file is None:
        return []
    names = [gguf_file]
    if split := _SPLIT.fullmatch(gguf_file):
        names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
    return [_file(name, each, hub) for each in names]


def found(name: str, gguf_file: str | None, hub: Mapping[str, Any]) -> tuple[Any, Source | None]:
    """Returns the model's config, and its tensors if another tool has quantized it."""
    if paths := gguf_files(name, gguf_file, hub):
        return gguf_module("reading").read(paths)  # type: ignore[no-any-return]
    config = transformers.AutoConfig.from_pretrained(name, **hub)
    settings = _settings(name, config, hub)
    if not settings or (method := settings["quant_method"]) == METHOD:
        return config, None
    if method not in _READERS:
        raise ValueError(
            f"torchq: {name} was quantized by {method!r}, and torchq reads {', '.join(_READERS)} "
            "and GGUF"
        )
    internals.forget_quantization(config)
    source = Source(method, name)
    for path in _weight_files(name, hub):
        with open_safetensors(path) as file:
            source.tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    try:
        _READERS[method](source, settings)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"torchq: the quantization_config of {name} is damaged: {error}"
        ) from error
    if not source.matrices:
        raise ValueError(f"torchq: {name} says that it is {method}, but has no such layer")
    return config, source


def _settings(name: str, config: Any, hub: Mapping[str, Any]) -> dict[str, Any]:
    """Older checkpoints don't name their method, and AutoGPTQ's keep a file of their own."""
    holders = config, config.get_text_config()
    settings = next(filter(None, (getattr(c, "quantization_config", None) for c in holders)), None)
    if settings is None:
        own = _optional_file(name, "quantize_config.json", hub)
        return {"quant_method": "gptq", **_json(own)} if own else {}
    return {"quant_method": "bitsandbytes" if "load_in_4bit" in settings else None, **settings}


def _weight_files(name: str, hub: Mapping[str, Any]) -> list[Path]:
    if index := _optional_file(name, "model.safetensors.index.json", hub):
        shards = _json(index).get("weight_map", {}).values()
        return [_file(name, shard, hub) for shard in sorted(set(shards))]
    local = list(Path(name, hub.get("subfolder") or "").glob("*.safetensors"))
    return local if len(local) == 1 else [_file(name, "model.safetensors", hub)]


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"torchq: {path} is damaged: {error}") from None


def _file(name: str, file: str, hub: Mapping[str, Any]) -> Path:
    if (path := _optional_file(name, file, hub)) is None:
        raise FileNotFoundError(f"torchq: {name} has no {file}")
    return path


def _optional_file(name: str, file: str, hub: Mapping[str, Any]) -> Path | None:
    path = cached_file(name, file, **hub, **internals.NONE_IF_MISSING)
    return None if path is None else Path(path)
