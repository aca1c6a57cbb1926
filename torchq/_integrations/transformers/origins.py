"""Finds what the files beside a model's weights say of it."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load

from torchq._integrations.transformers.foreign_files import gguf_module, optional_file
from torchq._storage.formats import limits
from torchq._storage.formats.notes import Notes

# sentence-transformers' older files have a flag for each way to pool.
_FLAGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}


def origin_of(model: Any, place: str, notes: Notes) -> Any:
    """`place` is the folder, file or name on the Hub that the model came from, if any."""
    origin = gguf_module("description").Origin(pooling=getattr(model.config, "pooling", None))
    if not place or Path(place).is_file():
        return origin
    try:
        card = optional_file(place, "README.md", {})
        metadata = card and metadata_load(card)
    # YAML has errors of its own.
    except Exception:
        notes.add("there is no licence, since the model card of {} can't be read", place)
        return origin
    name = Path(place).resolve().name if Path(place).exists() else place
    pooling = origin.pooling if model.can_generate() else _pooling(place) or origin.pooling
    return origin._replace(name=name, card=metadata or {}, pooling=pooling)


def _pooling(place: str) -> str | None:
    if not (path := optional_file(place, "modules.json", {})):
        return None
    modules = {
        each["type"].rpartition(".")[2]: each["path"] for each in json.loads(path.read_bytes())
    }
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"torchq: GGUF can't hold the {min(others)} module of {place}")
    if "Pooling" not in modules or not (
        path := optional_file(place, f"{modules['Pooling']}/config.json", {})
    ):
        return None
    config = limits.read_json(path)
    flags = [
        key.removeprefix("pooling_mode_")
        for key in config
        if key.startswith("pooling_mode_") and config[key]
    ]
    modes = config.get("pooling_mode") or [
        next((m for m, f in _FLAGS.items() if f == flag), flag) for flag in flags
    ]
    if (mode := modes if isinstance(modes, str) else "+".join(modes)) not in _FLAGS:
        raise ValueError(f"torchq: {place} pools by {mode!r:.80}, which llama.cpp lacks")
    return mode


def save_pooling(config: Any, folder: Path) -> None:
    """Writes what sentence-transformers needs, for an embedder that came from a GGUF file."""
    if (mode := getattr(config, "pooling", None)) not in _FLAGS:
        return
    parts = enumerate([("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")])
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in parts
    ]
    flags = {f"pooling_mode_{flag}": own == mode for own, flag in _FLAGS.items()}
    (folder / "modules.json").write_text(json.dumps(modules, indent=2))
    (folder / "1_Pooling").mkdir()
    settings = {"word_embedding_dimension": config.hidden_size} | flags
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(settings, indent=2))
