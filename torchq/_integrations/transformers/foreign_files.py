"""Finds a model's files, on the Hub or in a folder, and gives them to their format's reader."""

import re
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files

from torchq._integrations.config import METHOD
from torchq._integrations.transformers import internals
from torchq._storage.atomic import PathLike
from torchq._storage.files import open_safetensors
from torchq._storage.formats import awq, bitsandbytes, compressed_reading, fp8, gptq, limits, mxfp4
from torchq._storage.formats.source import Settings, Source, is_wide_float

_READERS: dict[str, Callable[[Source, Settings], None]] = {
    "gptq": gptq.read,
    "awq": awq.read,
    "compressed-tensors": compressed_reading.read,
    "bitsandbytes": bitsandbytes.read,
    "fp8": fp8.read,
    "modelopt": fp8.read_modelopt,
    "mxfp4": mxfp4.read,
}
# What the tools call their codes and scales, beside a weight that is not a wide float.
_QUANTIZED_PART = re.compile(
    r"(\.qweight|\.qzeros|\.W_q|\.codes|\.SCB|\.absmax|\.weight_packed|proj_blocks|weight_scale\w*"
    r"|_scale_inv|\.scale_weight)$"
)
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
        names = [file.name for file in path.glob("*.gguf") if not file.name.startswith("mmproj")]
        found = {re.sub(r"-\d{5}-of-", "-00001-of-", each) for each in names}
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
    settings = _settings(name, hub)
    config = transformers.AutoConfig.from_pretrained(name, **hub, trust_remote_code=False)
    if not settings or (method := settings["quant_method"]) == METHOD:
        return config, None
    if not isinstance(method, str) or method not in _READERS:
        raise ValueError(
            f"torchq: {name} was quantized by {method!r:.200}, and torchq reads "
            f"{', '.join(_READERS)} and GGUF"
        )
    internals.forget_quantization(config)
    # AutoGPTQ names the file for its settings.
    local = list(Path(name, hub.get("subfolder") or "").glob("*.safetensors"))
    paths = weight_files(name, hub) or (local if len(local) == 1 else [])
    source = Source(method, name, tensors_in(paths or [_file(name, "model.safetensors", hub)]))
    try:
        _READERS[method](source, settings)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"torchq: the quantization_config of {name} is damaged: {error}"
        ) from error
    if not source.matrices:
        raise ValueError(f"torchq: {name} says that it is {method}, but has no such layer")
    return config, source


def is_quantized(name: str) -> bool:
    """Returns whether a model's settings or its tensors show that any tool has quantized it."""
    return bool(
        gguf_files(name, None, {})
        or _settings(name, {})
        or _quantized_part(tensors_in(weight_files(name, {})))
    )


def refuse_codes(paths: Iterable[PathLike]) -> None:
    """Raises if files that are to be read as a float model's hold codes or their scales."""
    paths = [path for path in map(Path, paths) if path.suffix == ".safetensors"]
    if part := _quantized_part(tensors_in(paths)):
        raise ValueError(
            f"torchq: {paths[0].parent} is already quantized, as {part!r} shows, so it can't be "
            "read as a float model; torchq.transformers.load needs its quantization_config"
        )


def _quantized_part(tensors: Mapping[str, Tensor]) -> str | None:
    for name, tensor in tensors.items():
        is_weight = name.endswith(".weight") or tensor.is_floating_point()
        if _QUANTIZED_PART.search(name) or (is_weight and not is_wide_float(tensor)):
            return name
    return None


def _settings(name: str, hub: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers the settings from each place where tools keep them. The first counts most."""

    def read(file: str) -> dict[str, Any]:
        return limits.read_config(path) if (path := optional_file(name, file, hub)) else {}

    config, modelopt = read("config.json"), read("hf_quant_config.json")
    read("generation_config.json")
    holders = [config, *(each for each in config.values() if isinstance(each, dict))]
    # Older checkpoints don't name their method.
    places = [
        *((None, each.get("quantization_config")) for each in holders),
        *(("compressed-tensors", each.get("compression_config")) for each in holders),
        ("gptq", read("quantize_config.json")),
        ("modelopt", modelopt.get("quantization", modelopt)),
    ]
    settings: dict[str, Any] = {}
    for method, stated in (place for place in places if place[1]):
        if not isinstance(stated, dict):
            raise ValueError(f"torchq: the quantization_config of {name} is {stated!r:.200}")
        method = stated.get("quant_method") or (
            "bitsandbytes" if "load_in_4bit" in stated else method
        )
        if settings.get("quant_method") in (None, method):
            settings = stated | settings | {"quant_method": method}
    return settings


def weight_files(name: str, hub: Mapping[str, Any]) -> list[Path]:
    """Returns the model's safetensors files, if it has them under transformers' names."""
    if not (index := optional_file(name, "model.safetensors.index.json", hub)):
        return list(filter(None, [optional_file(name, "model.safetensors", hub)]))
    places = limits.read_json(index, limits.INDEX_BYTES).get("weight_map")
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    limits.check_count(len(shards), limits.SHARDS, f"the number of shards in {index}")
    if not shards or any(Path(each).is_absolute() or ".." in Path(each).parts for each in shards):
        raise ValueError(f"torchq: {index} is damaged: it must name files in its own folder")
    return [Path(path) for path in cached_files(name, shards, **hub) or ()]


def tensors_in(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Returns views of the files, of which nothing is read yet."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        with open_safetensors(path) as file:
            names = file.keys()
            limits.check_count(len(tensors) + len(names), limits.TENSORS, "the number of tensors")
            for name in names:
                if name in tensors or not name.isprintable():
                    fault = "is in another shard too" if name in tensors else "is not printable"
                    raise ValueError(f"torchq: {path} is damaged: {name!r:.200} {fault}")
                tensors[name] = file.get_tensor(name)
    return tensors


def _file(name: str, file: str, hub: Mapping[str, Any]) -> Path:
    if (path := optional_file(name, file, hub)) is None:
        raise FileNotFoundError(f"torchq: {name} has no {file}")
    return path


def optional_file(name: str, file: str, hub: Mapping[str, Any]) -> Path | None:
    path = cached_file(name, file, **hub, **internals.NONE_IF_MISSING)
    return None if path is None else Path(path)
