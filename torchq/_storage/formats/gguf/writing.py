"""Writes a language model as a GGUF file."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor
from transformers import GenerationConfig

from torchq._calibration.options import FormatLimits
from torchq._models.slots import Slot, slots_of
from torchq._recipes import Recipe, Weights
from torchq._storage import atomic
from torchq._storage.formats.codes import Codes
from torchq._storage.formats.gguf import blocks, generation, model_config, vocabulary
from torchq._storage.formats.gguf.architectures import decoder_of
from torchq._storage.formats.gguf.metadata import Metadata
from torchq._storage.formats.gguf.parameters import HEAD, TABLE, Parameter, parameters_of
from torchq._storage.formats.notes import Notes, check_exportable, refusal
from torchq._text import printable
from torchq.nn._layers import QuantizedLayer

_Q8_0 = Weights("int8", block_size=32, scale_dtype=torch.float16)
_NARROW = [
    Weights(f"{'u' * offsets}int{bits}", 32, offsets, scale_dtype=torch.float16, search=True)
    for bits in (4, 5)
    for offsets in (False, True)
]
_ADVICE = (
    "quantize the float model with 'int4', 'int5', or for 8 bits "
    "Recipe(Weights('int8', block_size=32, scale_dtype=torch.float16))"
)
_FLOAT_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16"}
# A bound on the settings other than the tokenizer's, with any rotary factors.
_SETTINGS_BYTES = 8192


class _Written(NamedTuple):
    """`data` has the tensor's leading dimensions, and then the bytes of a row."""

    name: str
    kind: str
    data: Tensor


class _Plan(NamedTuple):
    """All that a file will hold. `norm_shift` and `query_gain` go into the norms' weights."""

    settings: dict[str, Any]
    factors: dict[str, Tensor]
    parameters: dict[str, Parameter]
    weights: dict[str, Slot | Tensor]
    norm_shift: float
    query_gain: float


def exact_recipe(name: str, model: Any) -> Recipe:
    """Returns the preset, or for 8 bits one like it whose scales GGUF holds."""
    if name == "int8":
        return replace(Recipe.of("int4"), weights=_Q8_0)
    if name not in ("int4", "int5", "mxfp4"):
        raise ValueError(f"torchq: GGUF can't hold the recipe {name!r}; use int4, int5 or int8")
    return Recipe.of(name)


def container_for(model: Any, tokenizer: Any, notes: Notes) -> FormatLimits:
    """Checks that GGUF can describe the float model, which may be empty, and sizes its file.

    It notes now what the file won't hold, so that the caller can stop before any work.
    """
    settings = _plan(model, tokenizer, notes).settings
    values = (x for each in settings.values() for x in (each if type(each) is list else [each]))
    size = sum(8 + len(each.encode()) if isinstance(each, str) else 4 for each in values)
    for module in model.modules():
        # What isn't quantized goes as float32, and so does a matrix that is not whole blocks.
        fitting = {slot.name for slot in slots_of(module) if slot.size[1] % 32 == 0}
        others = [p for name, p in module.named_parameters(recurse=False) if name not in fitting]
        size += sum(p.numel() * (4 - (0 if p.ndim > 1 else p.itemsize)) for p in others)
    return FormatLimits(tuple(_NARROW), _Q8_0, size + _SETTINGS_BYTES)


def write(model: Any, path: Path, tokenizer: Any, notes: Notes) -> None:
    """Writes the file, once all of it has been checked. `tokenizer` may be another GGUF file."""
    plan = _plan(model, tokenizer, notes)
    tensors = [_as_floats(name, values) for name, values in plan.factors.items()]
    tensors += _tensors(plan, notes)
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.kind] += tensor.data.numel() * tensor.name.startswith("blk.")
    usual = sizes.most_common(1)[0][0]
    label = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(usual, f"MOSTLY_{usual}")
    settings: dict[str, Any] = plan.settings | {
        "general.file_type": int(gguf.LlamaFileType[label]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    with atomic.replacing(path) as draft:
        writer = gguf.GGUFWriter(draft, settings.pop("general.architecture"))
        for key, value in settings.items():
            is_count = type(value) is int and value >= 0
            value_type = (
                gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
            # gguf can't write an empty array.
            if value != []:
                writer.add_key_value(key, value, value_type)
        for name, kind, data in tensors:
            writer.add_tensor(name, data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _plan(model: Any, tokenizer: Any, notes: Notes) -> _Plan:
    """Describes the model, and refuses it unless that description reads back as the same model."""
    decoder, architecture = decoder_of(model)
    if tokenizer is None:
        raise ValueError("torchq: a GGUF file holds the model's tokenizer; pass it as `tokenizer`")
    config = decoder.config
    generation_config = getattr(model, "generation_config", None) or GenerationConfig()
    try:
        settings, factors = model_config.written(decoder, architecture, notes)
        parameters = parameters_of(config, architecture)
        shapes = {piece.name: piece.shape for each in parameters.values() for piece in each.pieces}
        returned = model_config.read(Metadata(settings), architecture, shapes, factors)
        model_config.check(decoder, returned)
        weights = _weights(model, decoder, parameters, notes)
        if isinstance(tokenizer, Path):
            settings |= vocabulary.copied(tokenizer)
        else:
            settings |= vocabulary.written(tokenizer, config.vocab_size, notes)
        generation.read_tokens(settings, config.vocab_size)
        settings = generation.with_stop_tokens(settings, generation_config, config.vocab_size)
        length = returned.max_position_embeddings
        settings |= generation.written_sampling(generation_config, length, notes)
    except ValueError as error:
        cause = printable(str(error))
        raise ValueError(f"torchq: can't write this model as GGUF: {cause}") from error
    # llama.cpp's GPT-OSS needs a head of its own.
    if _stored(weights[HEAD]) is _stored(weights[TABLE]) and architecture.name != "gpt-oss":
        del weights[HEAD]
    # llama.cpp chooses the scale of Gemma's attention, so the queries' norm makes up the rest.
    theirs, ours = (getattr(each, "query_pre_attn_scalar", 1) for each in (returned, config))
    gain = (theirs / ours) ** 0.5
    return _Plan(settings, factors, parameters, weights, architecture.norm_shift, gain)


def _weights(
    model: Any, decoder: Any, parameters: Mapping[str, Parameter], notes: Notes
) -> dict[str, Slot | Tensor]:
    """Returns the language model's weights, having checked that they are those of its config."""
    modules = dict(decoder.named_modules(prefix="model", remove_duplicate=False))
    modules["lm_head"] = model.get_output_embeddings()
    inside = {*modules.values(), *modules["lm_head"].modules()}
    for name, module in model.named_modules():
        if module not in inside and _own(module):
            notes.add("GGUF holds the language model alone, so {} are left out", name)
    found = {
        f"{at}.{role}": x for at, module in modules.items() for role, x in _own(module).items()
    }
    for name, held in found.items():
        if name not in parameters:
            raise ValueError(f"llama.cpp has no place for {name!r}")
        shape, expected = _shape_of(held), parameters[name].shape
        if shape != expected:
            raise ValueError(f"{name!r} is {list(shape)}, but its config makes it {list(expected)}")
    if missing := [name for name in parameters if name not in found]:
        raise ValueError(f"it lacks {missing[0]!r}, which its config calls for")
    return found


def _own(module: Any) -> dict[str, Slot | Tensor]:
    """Returns a module's parameters by name, with a slot for each that is a matrix."""
    return dict(module.named_parameters(recurse=False)) | {s.name: s for s in slots_of(module)}


def _shape_of(held: Slot | Tensor) -> tuple[int, ...]:
    if isinstance(held, Slot):
        held = held.kind.as_weight(held.layer, held.name, torch.empty(held.size, device="meta"))
    return tuple(held.shape)


def _stored(held: Slot | Tensor) -> object:
    if not isinstance(held, Slot):
        return held
    return held.matrix if isinstance(held.layer, QuantizedLayer) else held.weight


def _tensors(plan: _Plan, notes: Notes) -> Iterator[_Written]:
    for name, held in plan.weights.items():
        pieces, kind = plan.parameters[name].pieces, None
        if isinstance(held, Slot):
            kind, rows = _matrix(name, held, notes)
        else:
            rows = held.detach().cpu().float()
            rows = rows + plan.norm_shift if name.endswith("norm.weight") else rows
            rows = rows * plan.query_gain if name.endswith("q_norm.weight") else rows
            rows = rows.flatten() if pieces[0].is_stack else rows
        for piece in pieces:
            picked = rows[piece.pick(torch.arange(len(rows)))] if piece.pick else rows
            data = picked.reshape(*piece.shape[:-1], -1)
            yield _Written(piece.name, kind, data) if kind else _as_floats(piece.name, data)


def _matrix(name: str, slot: Slot, notes: Notes) -> tuple[str | None, Tensor]:
    """Returns the type of block and each row's bytes, or else None and each row's values."""
    if not isinstance(slot.layer, QuantizedLayer):
        return None, slot.as_matrix().cpu()
    if slot.size[1] % 32:
        notes.add("the rows of {} are not whole blocks of 32, so they went as floats", name)
        return None, slot.as_matrix(slot.decoded_weight()).cpu()
    check_exportable(slot, name, "GGUF", _ADVICE)
    codes = Codes.of(slot.matrix)
    try:
        kind, data = blocks.encode(codes)
    except ValueError as error:
        raise refusal(name, "GGUF", str(error), _ADVICE) from None
    if codes.bits not in (4, 5, 8):
        notes.add(f"the {codes.bits} bits of {{}} went as {kind}, which is wider", name)
    return kind, data


def _as_floats(name: str, values: Tensor) -> _Written:
    kind = _FLOAT_NAMES.get(values.dtype, "F32")
    values = values.float() if kind == "F32" else values
    return _Written(name, kind, values.contiguous().view(torch.uint8))
