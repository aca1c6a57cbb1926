"""Reads a GGUF file as a transformers config and the weights of its model."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from torchq._integrations.transformers.decoder.families import FAMILIES
from torchq._recipes import Recipe
from torchq._storage.formats.codes import Codes, stacked
from torchq._storage.formats.gguf import architectures, blocks, header, rotary, vocabulary
from torchq._storage.formats.gguf.architectures import ARCHITECTURES, Piece
from torchq._storage.formats.gguf.header import FileTensor
from torchq._storage.formats.source import Encoded, Source, reading_layer

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# llama.cpp rounds each input to 8 bits in blocks of 32, as this preset does.
_RECIPE = Recipe.of("int4")
# A file may leave these out, or give 0 for none.
_OPTIONAL = "sliding_window", "final_logit_softcapping"


def read(paths: Sequence[Path]) -> tuple[Any, Source]:
    """Reads a file, or all the parts of one that was split."""
    settings, tensors = header.opened(paths[0])
    for path in paths[1:]:
        tensors |= header.opened(path)[1]
    for name, tensor in tensors.items():
        if tensor.kind not in (*FLOAT_TYPES, *blocks.READERS):
            raise ValueError(
                f"torchq: can't load {name!r} of {paths[0]}, since torchq can't hold its type "
                f"{tensor.kind} exactly; it reads {', '.join(blocks.READERS)} and floats"
            )
    try:
        decoder, config = _config(settings, tensors)
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"torchq: can't load {paths[0]}: {cause}") from error
    source, family = Source("gguf", str(paths[0].absolute())), FAMILIES[decoder]
    for name, pieces in architectures.pieces_of_parameters(decoder, config).items():
        if not all(piece.name in tensors for piece in pieces):
            continue
        parts = [tensors.pop(piece.name) for piece in pieces]
        with reading_layer(pieces[0].name):
            order = _row_order(pieces, parts)
        if name.endswith(("weight", "proj")) and all(p.kind in blocks.READERS for p in parts):
            views = [part.blocks for part in parts]
            source.matrices[name] = Encoded(views, partial(_codes, parts, order), _RECIPE)
            continue
        values = _joined_floats(pieces[0], parts, order)
        if name.endswith("proj") and family.mixture and family.mixture.clamps:
            values = values.mT.contiguous()
        source.tensors[name] = values - family.norm_shift if "norm." in name else values
    if tensors:
        raise ValueError(f"torchq: {paths[0]} has {next(iter(tensors))!r}, which a {decoder} lacks")
    return config, source


def _config(settings: Mapping[str, Any], tensors: dict[str, FileTensor]) -> tuple[str, Any]:
    """Returns the name of the decoder's class, and its config. It takes the rotary factors."""
    name = settings["general.architecture"]
    own = {key.removeprefix(f"{name}."): value for key, value in settings.items()}
    fitting = (
        decoder
        for decoder, each in ARCHITECTURES.items()
        if each.name == name and bool(own.get("expert_count")) == ("expert_count" in each.keys)
    )
    if (decoder := next(fitting, None)) is None:
        known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES.values()))
        raise ValueError(f"its architecture is {name!r:.80}, and torchq reads {known}")
    architecture, fields = ARCHITECTURES[decoder], dict[str, Any]()
    own.setdefault("attention.head_count_kv", own["attention.head_count"])
    for key, (attribute, kind) in architecture.keys.items():
        value = own.get(key) or None if attribute in _OPTIONAL else own[key]
        if value is not None and not (isinstance(value, kind) and value > 0):
            raise ValueError(f"its {key} is {value!r:.80}")
        fields[attribute] = value
    if (depth := fields["num_hidden_layers"]) > len(tensors):
        raise ValueError(f"it has {len(tensors)} tensors for {depth} blocks")
    fields |= architecture.fixed
    fields["head_dim"] = own.get("attention.key_length")
    fields["head_dim"] = width = architectures.head_width(SimpleNamespace(**fields))
    fields["vocab_size"] = tensors["token_embd.weight"].shape[0]
    fields["tie_word_embeddings"] = "output.weight" not in tensors
    if architecture.interleaves:
        fields["attention_bias"] = "blk.0.attn_q.bias" in tensors
        fields["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    if architecture.window_period:
        pattern = own.get("attention.sliding_window_pattern", architecture.window_period)
        if not isinstance(pattern, int):
            raise ValueError("its sliding windows are listed block by block")
        fields["layer_types"] = architectures.layer_types(
            depth, pattern if fields["sliding_window"] else 1
        )
    if name == "gemma3":
        scalar = architectures.gemma_attention_scalar(SimpleNamespace(**fields))
        fields["query_pre_attn_scalar"] = scalar
    names = [n for n in (rotary.FREQUENCIES, rotary.LONG, rotary.SHORT) if n in tensors]
    fields |= rotary.read(own, {n: _floats(tensors.pop(n)) for n in names}, name, width)
    fields |= vocabulary.special_tokens(settings, fields["vocab_size"])
    fields["architectures"] = [decoder.removesuffix("Model").removesuffix("Text") + "ForCausalLM"]
    return decoder, getattr(transformers, decoder).config_class(**fields, dtype=torch.float32)


def _rows_of(tensor: FileTensor, piece: Piece) -> int:
    return torch.Size(tensor.shape[: 1 + piece.is_stack]).numel()


def _row_order(pieces: list[Piece], parts: list[FileTensor]) -> Tensor | None:
    """Returns where each of the parameter's rows is among those of its parts."""
    if len({part.shape for part in parts}) > 1 or len(parts[0].shape) > 2 + pieces[0].is_stack:
        raise ValueError(f"it has the shape {list(parts[0].shape)}, which doesn't fit its place")
    rows = torch.arange(len(parts) * _rows_of(parts[0], pieces[0]))
    try:
        picked = [piece.pick(rows) for piece in pieces if piece.pick]
    except RuntimeError:
        raise ValueError(f"its {len(rows)} rows don't fit the heads or the experts") from None
    return torch.cat(picked).argsort() if picked else None


def _codes(parts: list[FileTensor], order: Tensor | None) -> Codes:
    rows = torch.Size(parts[0].shape[:-1]).numel()
    codes = stacked([blocks.decode(part.kind, part.blocks, rows) for part in parts])
    return codes if order is None else codes.rows(order)


def _floats(tensor: FileTensor) -> Tensor:
    """Copies the values, so that the model doesn't depend on the file."""
    if tensor.kind in FLOAT_TYPES:
        return tensor.blocks.view(FLOAT_TYPES[tensor.kind]).view(tensor.shape).clone()
    return _codes([tensor], None).as_qtensor(torch.float32).dequantize().view(tensor.shape)


def _joined_floats(piece: Piece, parts: list[FileTensor], order: Tensor | None) -> Tensor:
    if order is None:
        return _floats(parts[0])
    rows = torch.cat([_floats(part).flatten(0, int(piece.is_stack)) for part in parts])[order]
    return rows.unflatten(0, (parts[0].shape[0], -1)) if piece.is_stack else rows
