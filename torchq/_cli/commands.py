"""The command line's `quantize` and `convert`."""

import argparse
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from torchq._cli.evaluation import compare
from torchq._cli.file_batches import file_batches
from torchq._cli.model_card import write_card
from torchq._cli.opening import check_place, processor_of, quantized_by_default
from torchq._cli.output import checked_destination, journal_of, print_notes, save_folder, save_gguf
from torchq._cli.side_files import SideFiles, side_files
from torchq._cli.sizes import byte_count
from torchq._cli.terminal import cause_of, notice
from torchq._cli.token_windows import Windows
from torchq._integrations.transformers import to_compressed_tensors
from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.foreign_files import (
    found,
    gguf_module,
    is_quantized,
    optional_file,
    tensors_in,
    weight_files,
)
from torchq._integrations.transformers.load import class_of, load
from torchq._integrations.transformers.origins import origin_of
from torchq._memory import room_for_weights
from torchq._recipes import PRESETS, Recipe
from torchq._report.report import report
from torchq._storage import atomic
from torchq._storage.formats.notes import Notes


def quantize(options: argparse.Namespace) -> None:
    name, is_gguf = options.model, options.format == "gguf"
    check_place(name, options.device)
    _read_sizes(options)
    with checked_destination(options.out, options.format):
        if is_local := Path(name).exists():
            _refuse_quantized(options)
        empty = _empty_model(name, options.dtype)
        is_word = options.calibration in (None, "auto", "none")
        has_file = not is_word or Path(options.calibration or "").is_file()
        processor = processor_of(name, needed_by="a calibration file" if has_file else None)
        notes = Notes()
        recipe, request = _requests(options, empty, processor, notes)
        origin = origin_of(empty, name, notes) if is_gguf else None
        print_notes(notes)
        others = None if is_gguf else side_files(name)
        windows = file_batches(empty, processor, options) if has_file else Windows([], [])
        # For a model on the Hub this comes last, since it downloads the weights.
        if not is_local:
            _refuse_quantized(options)
        read = partial(load, name, dtype=options.dtype, device_map=options.device)
        read = partial(read, architectures=empty.config.architectures)
        model = _quantized(read, recipe, request, windows.calibration, options)
        files = [options.out]
        if others is None:
            mix = None if options.recipe in PRESETS or options.max_size else options.recipe
            files = save_gguf(
                model, options.out, processor, notes, mix=mix, max_shard_size=options.split_size
            )
        else:
            save_folder(model, options.out, options.format, others, processor)
    beside = options.out.parent if is_gguf else options.out
    with TemporaryDirectory(prefix=atomic.DRAFT_PREFIX, dir=beside) as folder:
        if report(model).bytes_before > (room := room_for_weights()) and not options.device:
            read = partial(read, device_map="auto", max_memory={"cpu": room}, offload_folder=folder)
        verdict = compare(model, read, processor, windows.spare, options, str(files[0]))
    if is_gguf:
        write_card(options.out, files, origin, _method(options, model), verdict)


def _method(options: argparse.Namespace, model: Any) -> str:
    """Says how the model was quantized, without naming the user's file."""
    record = model.config.quantization_config.to_dict()["quantized_with"]
    source = (
        "text that it wrote itself" if record.get("calibration") == "auto" else "a sample of text"
    )
    choice = "with types chosen to fit a size" if options.max_size else f"as {options.recipe}"
    return f"{choice}, " + (
        f"calibrated on {source}" if "calibration" in record else "without calibration"
    )


def convert(options: argparse.Namespace) -> None:
    _read_sizes(options)
    with checked_destination(options.out, options.format):
        model = load(options.model)
        if not getattr(model, "is_quantized", False):
            raise ValueError(
                f"{options.model} is not quantized; run `{_command('quantize', options)}`"
            )
        if options.format == "gguf":
            # The export finds the tokenizer itself.
            save_gguf(model, options.out, None, Notes(), max_shard_size=options.split_size)
            return
        name = model.name_or_path
        others = SideFiles({}, are_all=False) if Path(name).is_file() else side_files(name)
        processor = None if others.are_all else processor_of(name)
        save_folder(model, options.out, options.format, others, processor)


def _read_sizes(options: argparse.Namespace) -> None:
    for name in ("max_size", "split_size"):
        if (text := getattr(options, name, None)) is not None:
            option = f"--{name.replace('_', '-')}"
            setattr(options, name, size := byte_count(text, option))
            if size < 1:
                raise ValueError(f"{option} must be positive, but got {text!r}")


def _command(verb: str, options: argparse.Namespace) -> str:
    format = ["--format", options.format] * (options.format == "compressed-tensors")
    return shlex.join(["torchq", verb, options.model, *format, "--out", str(options.out)])


def _refuse_quantized(options: argparse.Namespace) -> None:
    if not is_quantized(options.model):
        return
    advice = "give `torchq quantize` the float model that it came from"
    try:
        config, source = found(options.model, None, {})
        if source is not None or getattr(config, "quantization_config", None):
            advice += f", or change only its format by `{_command('convert', options)}`"
    except ValueError as error:
        advice += f". Nor can it be converted: {cause_of(error)}"
    raise ValueError(f"{options.model} is already quantized; {advice}")


def _empty_model(name: str, dtype: str) -> Any:
    """Builds the model without weights, which shows a damaged config before any work."""
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        model_class = class_of(config, name)
        with torch.device("meta"):
            empty = getattr(model_class, "from_config", model_class)(config)
            if _is_headless_embedder(name, empty):
                empty = type(empty.base_model)(config)
                empty.config.architectures = [type(empty).__name__]
        with suppress(OSError):
            empty.generation_config = transformers.GenerationConfig.from_pretrained(name)
        return empty.to(getattr(torch, dtype, None) or config.dtype or torch.float32)
    except (OSError, ValueError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"the config of {name} is damaged: {cause_of(error)}") from error


def _is_headless_embedder(name: str, empty: Any) -> bool:
    """Some models of sentence-transformers name a class whose head their files lack."""
    if empty.base_model is empty or not optional_file(name, "modules.json", {}):
        return False
    stored = {key.partition(".")[0] for key in tensors_in(weight_files(name, {}))}
    parts = {key.partition(".")[0] for key, _ in empty.named_parameters()}
    return bool(stored) and len(parts) > 1 and stored.isdisjoint(parts)


def _requests(
    options: argparse.Namespace, empty: Any, processor: Any, notes: Notes
) -> tuple[Recipe, Callable[..., TorchQConfig]]:
    """Returns a recipe whose codes the format holds, and a maker of configs for it.

    It checks the model for that now.
    """
    name = options.recipe = options.recipe or ("int4" if options.format == "gguf" else "int8")
    skip, extra = list(options.skip), {}
    if options.format == "gguf":
        recipe, floating, extra["container"] = gguf_module("preparing").request_for(
            empty, processor, name, notes
        )
        skip += floating
    elif options.format == "torchq":
        recipe = PRESETS[name]
    else:
        recipe = to_compressed_tensors.exact_recipe(name, empty)
        if options.max_size:
            raise ValueError("--max-size mixes widths in ways that vLLM can't load")
        skip += to_compressed_tensors.layers_without_codes(empty)
    if options.float_inputs and options.format == "gguf":
        notice("GGUF can't hold --float-inputs: llama.cpp rounds the inputs, and so does the test.")
    elif options.float_inputs:
        recipe = replace(recipe, cpu_activations=None, cuda_activations=None)
    if options.format == "compressed-tensors":
        to_compressed_tensors.check_request(empty, recipe, skip)

    def request(calibration: Any = None) -> TorchQConfig:
        made = TorchQConfig(recipe, calibration=calibration, skip=skip, max_bytes=options.max_size)
        made._request.arguments.update(extra, journal=journal_of(options.out))
        return made

    return recipe, request


def _quantized(
    read: Callable[..., Any],
    recipe: Recipe,
    config: Callable[..., Any],
    batches: Any,
    options: argparse.Namespace,
) -> Any:
    if batches or options.calibration == "auto":
        return read(quantization_config=config(calibration=batches or "auto"))
    if options.calibration and options.max_size:
        raise ValueError("--max-size measures each layer, so it needs calibration")
    if options.calibration or options.max_size is not None:
        return read(quantization_config=config())
    return quantized_by_default(read, config, recipe)
