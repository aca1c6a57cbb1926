"""Gives a model images and sounds through its processor, and makes some when there are none."""

import inspect
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

Chat = list[dict[str, Any]]

# The arguments of `forward` by which a model takes each kind of input.
_ARGUMENTS = {
    "image": {"pixel_values", "flattened_patches", "image_patches"},
    "audio": {"input_features", "input_values", "audio_input_features"},
}
_PROMPTS = {
    "image": ("Describe this image.", "What do you see?", "Write a story about this picture."),
    "audio": ("Describe this sound.", "What do you hear?", "Transcribe this recording."),
}
# A tower takes each tile alone, so tiles of a made picture would only add time.
_TILING = "do_image_splitting", "crop_to_patches"
_SIDE, _SHAPES, _SYLLABLES = 448, 400, 24


def arguments_of(model: Any) -> Collection[str]:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return inspect.signature(type(inner).forward).parameters


def modalities(model: Any) -> list[str]:
    """Lists what the model takes beside text: "image", "audio" or both."""
    return [kind for kind, names in _ARGUMENTS.items() if not names.isdisjoint(arguments_of(model))]


def is_in(batch: Any) -> bool:
    """Returns whether a batch of keyword arguments has an image or a sound."""
    return any(not names.isdisjoint(batch) for names in _ARGUMENTS.values())


def input_device(model: Any) -> torch.device:
    """accelerate moves the inputs of an offloaded model itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def sampling_rate(processor: Any) -> int:
    parts = (getattr(processor, name, None) for name in ("audio_processor", "feature_extractor"))
    return int(next((part for part in parts if part is not None), processor).sampling_rate)


def encoded(
    processor: Any, model: Any, chat: Chat, *, device: Any, tools: Any = None, is_made: bool = False
) -> dict[str, Any]:
    """Returns the batch for a chat whose images and sounds are loaded. The model may be empty."""
    parts = [part for message in chat for part in message["content"]]
    images, sounds, texts = ([p[k] for p in parts if p["type"] == k] for k in (*_ARGUMENTS, "text"))
    takes = arguments_of(model)
    options: dict[str, Any] = {"sampling_rate": sampling_rate(processor)} if sounds else {}
    if is_made and images:
        tiler = getattr(processor, "image_processor", processor)
        options |= {name: False for name in _TILING if getattr(tiler, name, False)}
    if "input_ids" in takes and getattr(processor, "chat_template", None):
        batch = processor.apply_chat_template(
            chat,
            tools=tools,
            add_generation_prompt=chat[-1]["role"] == "user",
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
    elif "input_ids" in takes:
        kinds = (part["type"] for part in parts if part["type"] != "text")
        marks = "".join(str(getattr(processor, f"{kind}_token", None) or "") for kind in kinds)
        given = {name: x for name, x in (("images", images), ("audio", sounds)) if x}
        batch = processor(text=marks + " ".join(texts), **given, **options, return_tensors="pt")
    else:
        batch = processor(images or sounds, **options, return_tensors="pt")
    batch = dict(batch.to(dtype=model.dtype, device=device or "cpu"))
    if "decoder_input_ids" in takes and model.config.is_encoder_decoder:
        # The last message is what the decoder writes. A made prompt is only a question.
        is_asked = len(chat) == 1 and (is_made or "input_ids" in takes)
        tokens = _decoder_tokens(processor, model.config, "" if is_asked else texts[-1])
        batch["decoder_input_ids"] = torch.tensor([tokens], device=device)
    elif "logits_to_keep" in takes and "input_ids" in batch and model.can_generate():
        batch["logits_to_keep"] = _text_at_the_end(model.config, batch["input_ids"][0].tolist())
    return batch


def _decoder_tokens(processor: Any, config: Any, text: str) -> list[int]:
    start = getattr(config, "decoder_start_token_id", None)
    if start is None:
        start = config.get_text_config(decoder=True).decoder_start_token_id
    tokens: list[int] = processor.tokenizer.encode(text)[:-1]
    return tokens if tokens[:1] == [start] else [start, *tokens]


def _text_at_the_end(config: Any, tokens: list[int]) -> int:
    """Counts the tokens after the last image or sound, inside which predictions mean nothing."""
    marks = {getattr(config, f"{kind}_token_id", None) for kind in _ARGUMENTS}
    return next((count or 1 for count, token in enumerate(tokens[::-1]) if token in marks), 0)


def made_chats(
    processor: Any, kinds: Collection[str], count: int, random: torch.Generator
) -> Iterator[Chat]:
    """Yields `count` questions about a made input, for each kind."""
    for kind in kinds:
        for index in range(count):
            made = _picture(random) if kind == "image" else _sound(sampling_rate(processor), random)
            question = {"type": "text", "text": _PROMPTS[kind][index % len(_PROMPTS[kind])]}
            yield [{"role": "user", "content": [{"type": kind, kind: made}, question]}]


def _uniform(random: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=random, dtype=torch.float32, device="cpu")


def _picture(random: torch.Generator) -> Any:
    """Piles up shaded shapes of all sizes, which gives the edges and flat areas of a photograph."""
    from PIL import Image

    line = torch.linspace(0, 1, _SIDE, dtype=torch.float32, device="cpu")
    palette = 0.6 * _uniform(random, 6, 1) + 0.4 * _uniform(random, 6, 3)
    pixels = palette[0].expand(_SIDE, _SIDE, 3).clone()
    for index, draws in enumerate(_uniform(random, _SHAPES, 8).tolist(), 1):
        x, y, wide, high, turn, colour, shade, corners = draws
        cos, sin, reach = math.cos(math.pi * turn), math.sin(math.pi * turn), 0.6 / index**0.7
        rows, columns = (
            slice(max(int((at - 1.5 * reach) * _SIDE), 0), int((at + 1.5 * reach) * _SIDE) + 1)
            for at in (y, x)
        )
        across, down = line[columns] - x, line[rows, None] - y
        u = (cos * across + sin * down) / (reach * (0.1 + wide))
        v = (cos * down - sin * across) / (reach * (0.1 + high))
        inside = (u.abs().maximum(v.abs()) if corners < 0.4 else u.hypot(v)) < 1
        paint = palette[int(6 * colour)] + (0.4 * (shade - 0.5) * (1 + u))[..., None]
        pixels[rows, columns] = paint.where(inside[..., None], pixels[rows, columns])
    pixels += 0.06 * (_uniform(random, _SIDE, _SIDE, 1) - 0.5)
    return Image.fromarray((255 * pixels.clamp(0, 1)).byte().numpy())


def _sound(rate: int, random: torch.Generator) -> Any:
    """Strings together buzzes, hisses and pauses, each with three resonances, as speech has."""
    pieces, voice = [], 90 + 140 * float(_uniform(random))
    for length, kind, glide, loudness, *formants in _uniform(random, _SYLLABLES, 7).tolist():
        time = torch.linspace(0, 1, int(rate * (0.1 + 0.25 * length)), device="cpu").float()
        hiss = _uniform(random, len(time)) - 0.5
        phase = (voice * (1 + 0.3 * (glide - 0.5) * time) / rate).cumsum(0)
        source = phase % 1 - 0.5 + 0.01 * hiss if kind < 0.7 else hiss
        hertz = torch.fft.rfftfreq(len(time), 1 / rate, device="cpu")
        peaks = 250 + 600 * formants[0], 900 + 1400 * formants[1], 2400 + 2000 * formants[2]
        gain = sum(peak / (1 + ((hertz - peak) / 90) ** 2) for peak in peaks)
        wave = torch.fft.irfft(torch.fft.rfft(source) * gain, len(time))
        level = 0.3 * loudness * (kind < 0.88)
        pieces.append(level * wave / wave.abs().max() * (math.pi * time).sin() + 0.002 * hiss)
    return torch.cat(pieces).float().numpy()
