"""The command `eval`, and the same test at the end of `quantize`."""

import argparse
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from torchq._calibration.batches import Batch, kept_positions, run, watching
from torchq._calibration.outputs import first_result, logits_of
from torchq._calibration.synthetic_batches import UnknownInputError
from torchq._cli.file_batches import judged_batches
from torchq._cli.judged_inputs import default_batches, predicts_next_tokens
from torchq._cli.opening import check_place, processor_of
from torchq._cli.verdict import Result, Verdict, verdict_of
from torchq._integrations.transformers import media
from torchq._integrations.transformers.foreign_files import (
    gguf_files,
    gguf_module,
    is_quantized,
    tensors_in,
    weight_files,
)
from torchq._integrations.transformers.load import load
from torchq._linear_op import InputScheme
from torchq._memory import release_freed_memory, room_for_weights
from torchq._models.slots import quantized_layers, slots_of
from torchq._models.swapping import InputSchemes
from torchq._qtypes import find_qtype
from torchq._report.report import report
from torchq._torch_internals import tree_map_only


def evaluate(options: argparse.Namespace) -> None:
    names = [options.model, *filter(None, [options.reference])]
    for name in names:
        check_place(name, options.device)
    processor = processor_of(options.model, needed_by=options.text and "--text")
    if options.reference:
        _check_same_tokens(processor, options.reference)
    with TemporaryDirectory() as folder:
        model = _opened(options.model, options.device, folder)
        if options.text:
            batches, subject = judged_batches(model, processor, options), str(options.text)
        else:
            sizes = options.windows, options.window_size
            batches, subject = default_batches(model, processor, *sizes)
        if not options.reference:
            batches = [batch for batch in batches if not media.is_in(batch)]
        if not (options.reference or predicts_next_tokens(model)):
            raise ValueError(
                f"a {type(model).__name__} has no perplexity; compare it with the float model by "
                f"`torchq eval {options.model} --reference FLOAT_MODEL`"
            )
        bits = bits_a_weight(model, options.model)
        ours: Iterable[Result] = _results(model, batches)
        theirs: Iterable[Result | None] = [None] * len(batches)
        if options.reference:
            ours = _on_disk(ours, Path(folder))
            del model
            gc.collect()
            release_freed_memory()
            theirs = _results(_opened(options.reference, options.device, folder), batches)
        print(verdict_of(ours, theirs, subject, bits))


def compare(
    model: Any,
    read: Callable[[], Any],
    processor: Any,
    spare: list[Batch],
    options: argparse.Namespace,
    saved: str,
) -> Verdict | None:
    """Prints how far a model that has just been saved is from the float one."""
    if not options.test_windows:
        print(report(model).brief())
        return None
    reference = None
    try:
        reference = read()
        batches, subject = spare, "other windows of the text"
        if not spare:
            batches, subject = default_batches(
                reference, processor, options.test_windows, options.window_size
            )
        if options.format == "gguf":
            round_inputs_as_llama_cpp(model)
        # One input of each kind shows which layers are worst.
        samples = list({media.is_in(batch): batch for batch in reversed(batches)}.values())
        layers = replace(report(model, reference, samples), output_error=None, divergence=None)
        ours, theirs = _results(model, batches), _results(reference, batches)
        verdict = verdict_of(ours, theirs, subject, bits_a_weight(model, saved))
    # The model is saved, so the command has not failed.
    except Exception as error:
        cause = error.cause if isinstance(error, UnknownInputError) else f"{error!r:.400}"
        print(f"It can't be tested on inputs: {cause}\n{report(model, reference).brief()}")
        return None
    print(f"The worst layers:\n{layers.brief()}\n{verdict}")
    return verdict


def _check_same_tokens(processor: Any, reference: str) -> None:
    def vocabulary(each: Any) -> set[tuple[str, int]]:
        return set(getattr(getattr(each, "tokenizer", each), "get_vocab", dict)().items())

    ours, theirs = vocabulary(processor), vocabulary(processor_of(reference))
    # A GGUF file pads its vocabulary, and may rename a few tokens.
    if len(ours & theirs) < 0.99 * min(len(ours), len(theirs)):
        raise ValueError(f"{reference} has another vocabulary, so it can't be the reference")


def _opened(name: str, device: str | None, folder: str) -> Any:
    """Widens a float model to float32 if that fits, since 16 bits have an error of their own."""
    if is_quantized(name):
        model = load(name, device_map=device)
        if gguf_files(name, None, {}):
            round_inputs_as_llama_cpp(model)
        return model
    count = sum(each.numel() for each in tensors_in(weight_files(name, {})).values())
    if device or 4 * count <= (room := room_for_weights()):
        return load(name, dtype="auto" if device else "float32", device_map=device)
    return load(name, device_map="auto", max_memory={"cpu": room}, offload_folder=folder)


def round_inputs_as_llama_cpp(model: Any) -> None:
    """It rounds even the head's input, and gives a k-quant's one scale for each super-block."""
    for layer in quantized_layers(model).values():
        slots = slots_of(layer)
        if slots[0].kind.rounds_inputs:
            kinds = (find_qtype(slot.matrix.qtype).k_quant for slot in slots)
            block = min(kind.width if kind else 32 for kind in kinds)
            InputSchemes(*[InputScheme("int8", block, 0)] * 2).give_to(layer)


def bits_a_weight(model: Any, name: str) -> float:
    """Goes by a GGUF file's tensors, or else by the model's own."""
    if paths := gguf_files(name, None, {}):
        tensors = gguf_module("header").joined(paths)[1].values()
        size = sum(each.blocks.nbytes for each in tensors)
        return float(8 * size / sum(math.prod(each.shape) for each in tensors))
    matrices = {
        slot.matrix for layer in quantized_layers(model).values() for slot in slots_of(layer)
    }
    count = sum(m.rows * m.columns for m in matrices) + sum(p.numel() for p in model.parameters())
    return float(8 * report(model).bytes_after / max(count, 1))


def _results(model: Any, batches: list[Batch]) -> Iterator[Result]:
    def in_its_dtype(x: Tensor) -> Tensor:
        return x.to(model.dtype) if x.is_floating_point() else x

    reads_text_alone = model.main_input_name == "input_ids" and not media.modalities(model)
    for batch in batches:
        if (has_media := media.is_in(batch)) and reads_text_alone:
            raise ValueError(
                f"a {type(model).__name__} takes no images or sound, as the other does"
            )
        with watching(model, {}), torch.random.fork_rng(devices=[]):
            output = run(model, tree_map_only(Tensor, in_its_dtype, batch))
        logits, tokens = logits_of(output), None
        if (rows := first_result(output) if logits is None else logits) is None:
            raise ValueError(f"a {type(model).__name__} returns nothing to compare")
        kept = kept_positions(model, batch)
        if predicts_next_tokens(model) and isinstance(batch, Mapping) and not has_media:
            # As llama-perplexity does, this scores the tokens that have half a window before them.
            half = rows.shape[1] // 2
            rows, tokens = rows[:, half:-1], batch["input_ids"][:, half + 1 :].flatten().cpu()
        elif kept is not None and rows.ndim > 2 and rows.shape[:2] == kept.shape:
            rows = rows[kept.to(rows.device)]
        yield Result(rows.reshape(-1, rows.shape[-1]).cpu(), logits is not None, tokens, has_media)


def _on_disk(results: Iterable[Result], folder: Path) -> Iterator[Result]:
    """Writes them all now, and reads each back as it is needed."""
    paths = []
    for number, (rows, *others) in enumerate(results):
        paths.append(folder / f"{number}.pt")
        torch.save((rows.clone(), *others), paths[-1])
    return (Result(*torch.load(path)) for path in paths)
