"""Turns a calibration file into batches: some to calibrate on, and others to test on."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers.audio_utils import load_audio
from transformers.image_utils import load_image

from torchq._calibration.batches import Batch
from torchq._cli.calibration_files import sample_of
from torchq._cli.calibration_records import MediaChat, parts_of
from torchq._cli.judged_inputs import predicts_next_tokens
from torchq._cli.terminal import cause_of, notice
from torchq._cli.token_windows import Windows, consecutive_windows, cut_windows
from torchq._integrations.transformers import media
from torchq._integrations.transformers.synthetic_batches import media_batches

_MADE_INPUTS = 8


def file_batches(empty: Any, processor: Any, options: argparse.Namespace) -> Windows:
    """Text gets half of the windows if the file also has images or sounds, and those the rest."""
    path, count, length = Path(options.calibration), options.windows, options.window_size
    tokenizer, kinds = getattr(processor, "tokenizer", processor), media.modalities(empty)
    sample = sample_of(path, _templater(processor), kinds, count=count, length=length)
    windows = Windows([], [])
    if sample.text:
        if "input_ids" not in media.arguments_of(empty) or not hasattr(tokenizer, "encode"):
            raise ValueError(f"{options.model} can't be calibrated on text alone, which {path} has")
        share = max(count // 2, 1) if sample.chats else count
        windows = cut_windows(
            sample.text, tokenizer, empty.config, count=share, length=length, device=options.device
        )
    calibration, spare = windows.calibration, windows.spare_sample(options.test_windows)
    if not sample.chats and len(calibration) < count:
        notice(f"The text fills only {len(calibration)} of {count} windows.")

    # A chat is never cut, so it counts as all of the windows that it would fill.
    room, used, tested, shown = max(count - len(calibration), 1), 0, 0, set()
    for chat in sample.chats:
        if room <= 0 and tested >= options.test_windows:
            break
        batch = _chat_batch(chat, path, empty, processor, options.device)
        weight = -(-batch["input_ids"].shape[-1] // length) if "input_ids" in batch else 1
        if room > 0:
            calibration.append(batch)
            shown |= {part["type"] for message in chat.messages for part in parts_of(message)}
            room, used = room - weight, used + 1
        else:
            spare.append(batch)
            tested += weight
    if used:
        notice(f"It calibrates on {used} of the {sample.chat_count} records with images or audio.")

    if missing := [kind for kind in kinds if kind not in shown]:
        notice(f"{path} has no {' or '.join(missing)} inputs, so made ones are added.")
        calibration += _made(missing, min(count, _MADE_INPUTS), 0, empty, processor, options.device)
    if spare and (untested := missing if tested else kinds):
        spare += _made(untested, options.test_windows, 1, empty, processor, options.device)
    return Windows(calibration, spare)


def judged_batches(model: Any, processor: Any, options: argparse.Namespace) -> list[Batch]:
    """Returns the first windows of the file's text, and as many records with images or sounds."""
    path, count, length = options.text, options.windows, options.window_size
    tokenizer, kinds = getattr(processor, "tokenizer", processor), media.modalities(model)
    sample, batches = sample_of(path, _templater(processor), kinds, count=count, length=length), []
    sizes = {"count": count, "length": length, "device": options.device}
    if sample.text:
        if "input_ids" not in media.arguments_of(model) or not hasattr(tokenizer, "encode"):
            raise ValueError(f"{options.model} can't be judged on text alone, which {path} has")
        if predicts_next_tokens(model):
            batches = consecutive_windows(sample.text, tokenizer, model.config, **sizes)
        else:
            batches = cut_windows(sample.text, tokenizer, model.config, **sizes).calibration
    chats = sample.chats[:count]
    batches += [_chat_batch(chat, path, model, processor, options.device) for chat in chats]
    if kinds and not chats and options.reference:
        notice(f"{path} has no {' or '.join(kinds)} inputs, so made ones are added.")
        batches += media_batches(model, min(count, 4), torch.Generator().manual_seed(1))
    return batches


def _templater(processor: Any) -> Any:
    """Returns what writes out a chat: the processor if it has a template, or else its tokenizer."""
    has_template = getattr(processor, "chat_template", None)
    return processor if has_template else getattr(processor, "tokenizer", processor)


def _chat_batch(
    chat: MediaChat, path: Path, empty: Any, processor: Any, device: str | None
) -> dict[str, Any]:
    def loaded(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "audio":
            return part | {"audio": load_audio(part["audio"], media.sampling_rate(processor))}
        return part | {"image": load_image(part["image"])} if part["type"] == "image" else part

    try:
        messages = [m | {"content": list(map(loaded, parts_of(m)))} for m in chat.messages]
        return media.encoded(processor, empty, messages, tools=chat.tools, device=device)
    # Decoders of images and sounds have errors of their own.
    except Exception as error:
        raise ValueError(f"{path}, line {chat.line}: {cause_of(error):.300}") from error


def _made(
    kinds: list[str], count: int, seed: int, empty: Any, processor: Any, device: str | None
) -> list[Batch]:
    chats = media.made_chats(processor, kinds, count, torch.Generator().manual_seed(seed))
    try:
        return [media.encoded(processor, empty, c, device=device, is_made=True) for c in chats]
    except Exception as error:
        notice(f"No {' or '.join(kinds)} inputs can be made for this model: {cause_of(error):.300}")
        return []
