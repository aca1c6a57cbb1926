"""Opens a model and its processor for a command."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from torchq._calibration.synthetic_batches import UnknownInputError
from torchq._cli.sizes import byte_count
from torchq._cli.terminal import cause_of, notice
from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.foreign_files import gguf_files, is_quantized
from torchq._integrations.transformers.fusing.batching.session import Session
from torchq._integrations.transformers.load import load, tokenizer_of
from torchq._qtypes import find_qtype
from torchq._recipes import PRESETS, Recipe


def check_place(name: str, device: str | None = None) -> None:
    """Refuses a path that doesn't exist, or a device that doesn't work."""
    if name.startswith((".", "/")) and not Path(name).exists():
        raise ValueError(f"there is no {name}")
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"can't work on the device {device!r}: {cause}") from None


def open_model(options: argparse.Namespace) -> Any:
    """Quantizes a float model as it is read."""
    name, recipe = options.model, options.recipe or "int8"
    check_place(name)
    if not is_quantized(name):
        return quantized_by_default(
            partial(load, name), partial(TorchQConfig, recipe), PRESETS[recipe]
        )
    if options.recipe:
        raise ValueError(f"{name} is already quantized, so it takes no --recipe")
    return load(name)


def session_for(options: argparse.Namespace) -> Session:
    size = None if options.cache_size is None else byte_count(options.cache_size, "--cache-size")
    if size is not None and not size > 0:
        raise ValueError(f"--cache-size must be positive, but got {options.cache_size!r}")
    return Session(size)


def quantized_by_default(
    read: Callable[..., Any], config: Callable[..., Any], recipe: Recipe
) -> Any:
    """Calibrates below 8 bits, if inputs can be made for the model."""
    if find_qtype(recipe.weights.qtype).bits < 8:
        try:
            return read(quantization_config=config(calibration="auto"))
        except UnknownInputError as error:
            notice(f"It won't be calibrated, since {error.cause}.")
    return read(quantization_config=config())


def processor_of(name: str, *, needed_by: str | None = None) -> Any:
    """Loads the tokenizer or other preprocessor. If nothing needs it, a failure gives None."""
    try:
        if paths := gguf_files(name, None, {}):
            return tokenizer_of(str(paths[0]))
        return transformers.AutoProcessor.from_pretrained(name)
    # tokenizers raises a bare Exception for a damaged file.
    except Exception as error:
        cause = cause_of(error).partition("\n")[0]
        if needed_by:
            raise ValueError(f"{needed_by} needs the tokenizer of {name}: {cause}") from error
        notice(f"No tokenizer or preprocessor loads from {name}: {cause}")
        return None
