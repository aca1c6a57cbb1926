"""The command line's `quantize` and `convert`."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from torchq import _text
from torchq._calibration.synthetic_batches import UnknownInputError, blaming_own_batches
from torchq._cli.calibration_files import sample_of
from torchq._cli.token_windows import cut_windows
from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.export import exported, writer_of
from torchq._integrations.transformers.load import class_of, load, tokenizer_of
from torchq._integrations.transformers.synthetic_batches import make_batches
from torchq._memory import room_for_weights
from torchq._qtypes import find_qtype
from torchq._recipes import PRESETS
from torchq._report.report import Report, report
from torchq._storage import atomic


def quantize(options: argparse.Namespace) -> None:
    _check_paths(options)
    if options.model.startswith((".", "/")) and not Path(options.model).is_dir():
        raise ValueError(f"{options.model} is not a folder")
    try:
        torch.zeros(1, device=options.device).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"can't work on the device {options.device!r}: {cause}") from None
    is_word = options.calibration in ("auto", "none") and not Path(options.calibration).is_file()
    is_file = options.calibration is not None and not is_word
    config = transformers.AutoConfig.from_pretrained(options.model)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{options.model} is already quantized; `convert` changes its format")
    processor, model_class = _processor(options.model), class_of(config, options.model)
    read = partial(
        model_class.from_pretrained, options.model, dtype=options.dtype, device_map=options.device
    )
    request = _requests(options, model_class, config, getattr(processor, "tokenizer", processor))
    calibration, spare = _windows(processor, config, options) if is_file else (None, [])
    model = _quantized(read, request, calibration, options)
    _save(model, processor, options)
    beside = options.out if options.out.is_dir() else options.out.parent
    with TemporaryDirectory(prefix=atomic.DRAFT_PREFIX, dir=beside) as folder:
        if report(model).bytes_before > (room := room_for_weights()) and not options.device:
            read = partial(read, device_map="auto", max_memory={"cpu": room}, offload_folder=folder)
        print(_tested(model, read, spare, options.test_windows).brief())


def convert(options: argparse.Namespace) -> None:
    _check_paths(options)
    model = load(options.model)
    if not getattr(model, "is_quantized", False):
        raise ValueError(f"{options.model} is not quantized; use `quantize`")
    has_its_own = options.format == "gguf" and Path(model.name_or_path).is_file()
    _save(model, None if has_its_own else _processor(model.name_or_path), options)


def _check_paths(options: argparse.Namespace) -> None:
    out: Path = options.out
    if options.format == "gguf" and out.suffix != ".gguf":
        options.out = out = out / "model.gguf"
    # A run that was killed can't remove its draft.
    is_empty = out.is_dir() and all(p.name.startswith(atomic.DRAFT_PREFIX) for p in out.iterdir())
    if out.exists() and (not is_empty or options.format == "gguf"):
        wanted = "file" if options.format == "gguf" else "or empty folder"
        raise ValueError(f"{out} already exists; name a new {wanted}")
    # A place that can't be written should be found before the work.
    with atomic.replacing_in(out.parent if options.format == "gguf" else out):
        pass


def _save(model: Any, processor: Any, options: argparse.Namespace) -> None:
    out, advice, notes = options.out, "", []
    if options.format == "gguf":
        out.parent.mkdir(exist_ok=True)
        notes, weights = exported(model, out, options.format, processor), [out]
    else:
        with atomic.replacing_in(out) as drafts:
            if options.format == "torchq":
                model.save_pretrained(drafts)
                advice = " Open it with torchq.transformers.load."
            else:
                notes = exported(model, drafts, options.format, processor)
            if processor is not None:
                processor.save_pretrained(drafts)
        weights = list(out.glob("*.safetensors"))
    print(f"Saved {_text.size_text(sum(f.stat().st_size for f in weights))} in {out}.{advice}")
    for line in notes:
        print(f"In this format, {line}.", file=sys.stderr)


def _requests(
    options: argparse.Namespace, model_class: Any, config: Any, tokenizer: Any
) -> Callable[..., TorchQConfig]:
    """Returns a maker of configs whose codes the format holds. It checks the model for that now."""
    options.recipe = options.recipe or ("int4" if options.format == "gguf" else "int8")
    recipe, skip, extra = PRESETS[options.recipe], list(options.skip), {}
    if options.format != "torchq":
        writer = writer_of(options.format)
        dtype = getattr(torch, options.dtype, None) or config.dtype or torch.float32
        with torch.device("meta"):
            build = getattr(model_class, "from_config", model_class)
            empty = build(config).to(dtype)
        recipe = writer.exact_recipe(options.recipe, empty)
        if options.format == "gguf":
            extra["container"] = writer.container_for(empty, tokenizer)
        elif options.max_size:
            raise ValueError("--max-size mixes widths in ways that vLLM can't load")
        else:
            skip += writer.layers_without_codes(empty)
    if options.float_inputs:
        recipe = replace(recipe, cpu_activations=None, cuda_activations=None)

    def request(calibration: Any = None) -> TorchQConfig:
        made = TorchQConfig(recipe, calibration=calibration, skip=skip, max_bytes=options.max_size)
        made._request.arguments.update(extra)
        return made

    return request


def _quantized(
    load: Callable[..., Any], config: Callable[..., Any], batches: Any, options: argparse.Namespace
) -> Any:
    if batches or options.calibration == "auto":
        return load(quantization_config=config(calibration=batches or "auto"))
    if options.calibration and options.max_size:
        raise ValueError("--max-size measures each layer, so it needs calibration")
    is_narrow = find_qtype(PRESETS[options.recipe].weights.qtype).bits < 8
    if is_narrow and not options.calibration and options.max_size is None:
        try:
            return load(quantization_config=config(calibration="auto"))
        except UnknownInputError as error:
            print(f"It won't be calibrated, since {error.cause}.", file=sys.stderr)
    return load(quantization_config=config())


def _tested(model: Any, load: Callable[..., Any], spare: list[Any], count: int) -> Report:
    """Compares the model with the float one, on inputs that calibration has not seen."""
    if not count:
        return report(model)
    reference = load()
    own = partial(make_batches, reference, None, torch.Generator().manual_seed(1), texts=count)
    try:
        with blaming_own_batches(reference):
            batches = spare[:: -(-len(spare) // count)] if spare else own()[:count]
            if not batches:
                raise UnknownInputError.of(reference)
            found = report(model, reference, batches)
    except UnknownInputError as error:
        print(f"It can't be tested, since {error.cause}. Its worst layers, by their weights:")
        return report(model, reference)
    source = "other windows of the text" if spare else "inputs made for the test"
    print(f"The worst layers, and the whole model's error on {source}:")
    return found


def _windows(processor: Any, config: Any, options: argparse.Namespace) -> Any:
    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "encode"):
        raise ValueError(f"{options.model} has no tokenizer, so it can't be calibrated on text")
    sizes = {"count": options.windows, "length": options.window_size}
    text = sample_of(Path(options.calibration), tokenizer, **sizes)
    windows = cut_windows(text, tokenizer, config, **sizes, device=options.device)
    if (count := len(windows.calibration)) < options.windows:
        print(f"The text fills only {count} of {options.windows} windows.", file=sys.stderr)
    return windows


def _processor(name: str) -> Any:
    """The tokenizer or other preprocessor, to save beside the model."""
    try:
        return (
            tokenizer_of(name)
            if Path(name).is_file()
            else transformers.AutoProcessor.from_pretrained(name)
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        print(f"No tokenizer or preprocessor will be saved: {cause}", file=sys.stderr)
        return None
