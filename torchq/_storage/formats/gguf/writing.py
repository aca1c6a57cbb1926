"""Writes a language model as a GGUF file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from torchq._calibration.options import Container
from torchq._integrations.transformers.decoder.families import FAMILIES, family_of
from torchq._models.slots import Slot, slots_of
from torchq._recipes import Recipe, Weights
from torchq._storage import atomic
from torchq._storage.formats.gguf import architectures, blocks, rotary, vocabulary
from torchq._storage.formats.gguf.architectures import ARCHITECTURES, Piece
from torchq._storage.formats.notes import Notes, codes_to_export, refusal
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


def exact_recipe(name: str, model: Any) -> Recipe:
    """Returns the preset, or for 8 bits one like it whose scales GGUF holds."""
    if name == "int8":
        return replace(Recipe.of("int4"), weights=_Q8_0)
    if name not in ("int4", "int5", "mxfp4"):
        raise ValueError(f"torchq: GGUF can't hold the recipe {name!r}; use int4, int5 or int8")
    return Recipe.of(name)


def container_for(model: Any, tokenizer: Any) -> Container:
    """Checks that GGUF can describe the float model, which may be empty, and sizes its file."""
    settings = _settings(model, _decoder_of(model), tokenizer, Notes())[0]
    values = (each for value in settings.values() for each in _listed(value))
    size = sum(8 + len(each.encode()) if isinstance(each, str) else 4 for each in values)
    for module in model.modules():
        # What isn't quantized goes as float32, and so does a matrix that is not whole blocks.
        fitting = {slot.name for slot in slots_of(module) if slot.size[1] % 32 == 0}
        others = [p for name, p in module.named_parameters(recurse=False) if name not in fitting]
        size += sum(p.numel() * (4 - (0 if p.ndim > 1 else p.itemsize)) for p in others)
    return Container(tuple(_NARROW), _Q8_0, size + _SETTINGS_BYTES)


def write(model: Any, path: Path, tokenizer: Any, notes: Notes) -> None:
    decoder = _decoder_of(model)
    settings, factors = _settings(model, decoder, tokenizer, notes)
    tensors = [_as_floats(name, values) for name, values in factors.items()]
    tensors += _tensors(model, decoder, notes)
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.kind] += tensor.data.numel() * tensor.name.startswith("blk.")
    usual = sizes.most_common(1)[0][0]
    label = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(usual, f"MOSTLY_{usual}")
    settings["general.file_type"] = int(gguf.LlamaFileType[label])
    settings["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    with atomic.replacing(path) as draft:
        writer = gguf.GGUFWriter(draft, ARCHITECTURES[type(decoder).__name__].name)
        adders: dict[type, Any] = {
            bool: writer.add_bool,
            int: writer.add_uint32,
            float: writer.add_float32,
        }
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in settings.items():
            adders[type(value)](key, value)
        for name, kind, data in tensors:
            writer.add_tensor(name, data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _decoder_of(model: Any) -> Any:
    decoder = next(filter(family_of, model.modules()), None)
    if decoder is None or model.get_output_embeddings() is None:
        known = ", ".join(name.removesuffix("Model") for name in ARCHITECTURES)
        raise ValueError(
            f"torchq: can't write a {type(model).__name__} as GGUF; it takes a language model, "
            f"with its head, of one of the families {known}"
        )
    return decoder


def _settings(
    model: Any, decoder: Any, tokenizer: Any, notes: Notes
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the file's settings, and any rotary factors. `tokenizer` may be a GGUF file."""
    if tokenizer is None:
        raise ValueError("torchq: a GGUF file holds the model's tokenizer; pass it as `tokenizer`")
    config, architecture = decoder.config, ARCHITECTURES[type(decoder).__name__]
    width, fixed = architectures.head_width(config), dict(architecture.fixed)
    if architecture.is_square:
        fixed["head_dim"] = config.hidden_size // config.num_attention_heads
    for attribute, assumed in fixed.items():
        if (value := getattr(config, attribute, assumed)) != assumed and (value or assumed):
            raise ValueError(
                f"torchq: llama.cpp's {architecture.name} always has {attribute}={assumed!r}, but "
                f"this model has {value!r}"
            )
    own, factors = rotary.written(decoder, architecture)
    for key, (attribute, kind) in architecture.keys.items():
        own |= {} if (value := getattr(config, attribute)) is None else {key: kind(value)}
    own |= {"attention.key_length": width, "attention.value_length": width}
    own["vocab_size"] = config.vocab_size
    own |= _windows(config, architecture, notes)
    ends = _listed(getattr(getattr(model, "generation_config", None), "eos_token_id", None))
    settings = {f"{architecture.name}.{key}": value for key, value in own.items()}
    if isinstance(tokenizer, Path):
        return settings | vocabulary.copied(tokenizer), factors
    return settings | vocabulary.written(tokenizer, config.vocab_size, ends), factors


def _windows(config: Any, architecture: architectures.Architecture, notes: Notes) -> dict[str, int]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if architecture.window_period is None:
        window = getattr(config, "sliding_window", None)
        if window and window < config.max_position_embeddings and "sliding_attention" in kinds:
            notes.add(
                f"llama.cpp will have no sliding window, so it differs beyond {window} tokens"
            )
        return {}
    period = [*kinds, "full_attention"].index("full_attention") + 1
    if list(kinds) != architectures.layer_types(len(kinds), period):
        raise ValueError(f"torchq: llama.cpp's windows come at a fixed period, not as in {kinds}")
    return {"attention.sliding_window_pattern": period}


def _tensors(model: Any, decoder: Any, notes: Notes) -> Iterator[_Written]:
    family, config = type(decoder).__name__, decoder.config
    table, head = architectures.pieces_of_parameters(family, config), model.get_output_embeddings()
    modules = dict(decoder.named_modules(prefix="model")) | {"lm_head": head}
    # llama.cpp's GPT-OSS needs a head of its own.
    if _weight_of(head) is _weight_of(decoder.embed_tokens) and family != "GptOssModel":
        del modules["lm_head"]
    for name, module in model.named_modules():
        if module is not head and module not in set(modules.values()) and _own(module):
            notes.add("GGUF holds the language model alone, so {} were left out", name)
    for prefix, module in modules.items():
        for role, held in _own(module).items():
            if (pieces := table.get(name := f"{prefix}.{role}")) is None:
                raise refusal(name, "GGUF", "llama.cpp has no place for it", "remove it")
            if isinstance(held, Slot):
                yield from _matrix(name, held, pieces, config, notes)
                continue
            values = held.detach().cpu().float()
            if name.endswith("norm.weight"):
                values = values + FAMILIES[family].norm_shift
            if name.endswith("q_norm.weight") and family == "Gemma3TextModel":
                ratio = architectures.gemma_attention_scalar(config) / config.query_pre_attn_scalar
                values = values * ratio**0.5
            values = values.flatten() if pieces[0].is_stack else values
            for piece in pieces:
                yield _as_floats(piece.name, _shaped(piece, _picked(piece, values), config))


def _weight_of(layer: Any) -> object:
    return layer.matrix if isinstance(layer, QuantizedLayer) else layer.weight


def _own(module: Any) -> dict[str, Any]:
    """Returns a module's parameters by name, with a slot for each that is a matrix."""
    return dict(module.named_parameters(recurse=False)) | {s.name: s for s in slots_of(module)}


def _matrix(
    name: str, slot: Slot, pieces: list[Piece], config: Any, notes: Notes
) -> Iterator[_Written]:
    is_quantized = isinstance(slot.layer, QuantizedLayer)
    if not is_quantized or slot.size[1] % 32:
        values = slot.as_matrix(slot.decoded_weight() if is_quantized else None).cpu()
        if is_quantized:
            notes.add("the rows of {} are not whole blocks of 32, so they went as floats", name)
        yield from (_as_floats(p.name, _shaped(p, _picked(p, values), config)) for p in pieces)
        return
    codes = codes_to_export(slot, name, "GGUF", _ADVICE)
    try:
        kind, data = blocks.encode(codes)
    except ValueError as error:
        raise refusal(name, "GGUF", str(error), _ADVICE) from None
    if codes.bits not in (4, 5, 8):
        notes.add(f"the {codes.bits} bits of {{}} went as {kind}, which is wider", name)
    yield from (_Written(p.name, kind, _shaped(p, _picked(p, data), config)) for p in pieces)


def _picked(piece: Piece, rows: Tensor) -> Tensor:
    return rows[piece.pick(torch.arange(len(rows)))] if piece.pick else rows


def _shaped(piece: Piece, rows: Tensor, config: Any) -> Tensor:
    return rows.unflatten(0, (config.num_local_experts, -1)) if piece.is_stack else rows


def _as_floats(name: str, values: Tensor) -> _Written:
    kind = _FLOAT_NAMES.get(values.dtype, "F32")
    values = values.float() if kind == "F32" else values
    return _Written(name, kind, values.contiguous().view(torch.uint8))
