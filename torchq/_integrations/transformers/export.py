"""Writes a quantized model in another tool's format."""

import shutil
import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoProcessor, PreTrainedModel

from torchq._integrations.transformers import media, to_compressed_tensors
from torchq._integrations.transformers.foreign_files import gguf_module, optional_file
from torchq._integrations.transformers.load import tokenizer_of
from torchq._integrations.transformers.origins import origin_of
from torchq._integrations.transformers.quantization_state import refuse_other_methods
from torchq._models import adapters, offloading
from torchq._models.slots import refuse_rotated
from torchq._storage.atomic import PathLike, replacing_in
from torchq._storage.formats.notes import Notes
from torchq.nn._layers import PreparedLayer

# A tokenizer names its own vocabulary's files. These are the others, and a processor's.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


def export(
    model: Any,
    path: PathLike,
    format: Literal["gguf", "compressed-tensors"],
    *,
    tokenizer: Any = None,
    max_shard_size: int | None = None,
) -> None:
    """Writes a GGUF file for llama.cpp, or a compressed-tensors folder for vLLM and transformers.

    The codes go unchanged. If the format can't hold them, the error names a recipe that fits. A
    warning tells of anything else that changes, such as a table that is decoded.

    Args:
        model: A quantized transformers model with no adapters.
        path: The GGUF file, or the folder.
        format: "gguf" or "compressed-tensors".
        tokenizer: By default, the one that is beside the files that the model was loaded from.
            A model that sees needs its whole processor.
        max_shard_size: For GGUF, the most bytes of tensors in one file. More are split into parts.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from torchq.transformers import export
        >>> config = LlamaConfig(vocab_size=99, hidden_size=128, num_hidden_layers=1)
        >>> floating = ["*.embed_tokens", "lm_head"]
        >>> model = torchq.quantize_model(LlamaForCausalLM(config), "w4a16", skip=floating)
        >>> export(model, "served", "compressed-tensors")
    """
    if max_shard_size is not None and (
        format != "gguf" or type(max_shard_size) is not int or max_shard_size < 1
    ):
        raise ValueError(
            f"torchq: max_shard_size is a count of bytes, for GGUF, but got {max_shard_size!r}"
        )
    write(model, Path(path), format, tokenizer, notes := Notes(), max_shard_size=max_shard_size)
    for line in notes.new_lines():
        warnings.warn(f"torchq: in this export, {line}", stacklevel=2)


@torch.no_grad()
def write(
    model: Any, path: Path, format: str, tokenizer: Any, notes: Notes, **for_gguf: Any
) -> list[Path]:
    """Does the work of `export`, and leaves its remarks in `notes`. It returns any GGUF files."""
    if format not in ("gguf", "compressed-tensors"):
        raise ValueError(f"torchq: format must be 'gguf' or 'compressed-tensors', not {format!r}")
    if isinstance(model, torch.nn.Module) and any(adapters.wrappers(model)):
        raise ValueError(
            "torchq: can't export a model with adapters; call torchq.dequantize_model, merge them, "
            "and quantize again"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"torchq: export takes a transformers model, not a {type(model).__name__}")
    if any(isinstance(layer, PreparedLayer) for layer in model.modules()):
        raise ValueError("torchq: can't export a model that is in training; call convert first")
    refuse_other_methods(model)
    refuse_rotated(model, format, "int4" if format == "gguf" else "w4a16")
    origin, is_given = model.name_or_path or "", tokenizer is not None
    if not is_given and format == "gguf" and Path(origin).is_file():
        tokenizer = Path(origin)
    if tokenizer is None and origin:
        try:
            tokenizer = tokenizer_of(origin)
            if format == "gguf" and media.modalities(model):
                tokenizer = AutoProcessor.from_pretrained(origin)
        except (OSError, ValueError, TypeError):
            missing = "tokenizer" if tokenizer is None else "processor"
            notes.add(f"there is no {missing}, since none loads from {{}}", origin)
    with offloading.reading_whole(model, "cpu"), torch.device("cpu"):
        if format == "gguf":
            arguments = model, path, tokenizer, notes, origin_of(model, origin, notes)
            return list(gguf_module("writing").write(*arguments, **for_gguf))
        if (path / "model.safetensors.index.json").exists():
            raise FileExistsError(f"torchq: {path} holds another model's shards; name a new folder")
        with replacing_in(path) as drafts:
            to_compressed_tensors.write(model, drafts, notes)
            if tokenizer is not None:
                tokenizer.save_pretrained(drafts)
            if tokenizer is not None and not is_given and not Path(origin).is_file():
                _copy_tokenizer_files(origin, tokenizer, drafts, notes)
    return []


def _copy_tokenizer_files(origin: str, tokenizer: Any, drafts: Path, notes: Notes) -> None:
    """Saving rewrites a tokenizer by its class's defaults, and other tools read the files."""
    for name in {*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()}:
        if path := optional_file(origin, name, {}):
            # Only the Hub's cache has reason to link to a file elsewhere, which may be private.
            folder = path.parent.resolve()
            home = folder.parents[2] if folder.match("models--*/snapshots/*") else folder
            if path.resolve().is_relative_to(home):
                shutil.copyfile(path, drafts / name)
            else:
                notes.add("{} was not copied, since it links out of the model's folder", name)
