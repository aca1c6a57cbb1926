"""Reads a GGUF file as a transformers config and the weights of its model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchq._qtypes import find_qtype
from torchq._recipes import Recipe
from torchq._storage.formats.codes import Codes, stacked
from torchq._storage.formats.gguf import blocks, generation, header, model_config, rotary
from torchq._storage.formats.gguf.architectures import architecture_of_file
from torchq._storage.formats.gguf.family_settings import Shapes
from torchq._storage.formats.gguf.header import FileTensor
from torchq._storage.formats.gguf.metadata import Metadata
from torchq._storage.formats.gguf.parameters import HEAD, Parameter, parameters_of
from torchq._storage.formats.source import Encoded, Source
from torchq._text import printable

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_RECIPE = Recipe.of("int4")
# Some writers join the rows of these tensors.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_A_BLOCK = re.compile(r"blk\.(\d{1,4})\.(.*)\.(\w+)")
_LEVELS_OF_FLOAT4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


def read(paths: Sequence[Path]) -> tuple[Any, Source]:
    """Reads a file, or all the parts of one that was split."""
    settings, tensors = header.joined(paths)
    source = Source("gguf", str(paths[0].absolute()))
    try:
        return _read(settings, tensors, source), source
    except ValueError as error:
        raise ValueError(printable(f"torchq: can't load {paths[0]}: {error}")) from error


def _read(settings: Mapping[str, Any], tensors: dict[str, FileTensor], source: Source) -> Any:
    """Fills the source, and returns the config. All sizes are checked before a weight is read."""
    for name, tensor in tensors.items():
        if tensor.kind not in (*FLOAT_TYPES, *blocks.READ):
            raise ValueError(
                f"it has {name!r}, and torchq can't hold its type {tensor.kind} exactly; it reads "
                f"{', '.join(blocks.READ)} and floats"
            )
    metadata = Metadata(settings)
    architecture = architecture_of_file(metadata)
    factors = {
        name: _vector(name, tensors.pop(name))
        for name in tensors.keys() & rotary.factor_names(architecture)
    }
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    config = model_config.read(metadata, architecture, shapes, factors)
    if architecture.head != "none":
        config.update(generation.read_tokens(settings, config.vocab_size))
    parameters = parameters_of(config, architecture)
    if config.tie_word_embeddings:
        parameters.pop(HEAD, None)
    for name, each in parameters.items():
        if each.whole and each.whole.name in tensors:
            parameters[name] = each._replace(
                pieces=[each.whole], rows=torch.Size(each.shape[:-1]).numel()
            )
    expected = {piece.name: piece.shape for each in parameters.values() for piece in each.pieces}
    scales = _take_tensor_scales(tensors, expected)
    _split_fused(tensors, scales, expected)
    _drop_unused(tensors, expected, config, metadata.integer("block_count"))
    _check_shapes(tensors, expected, architecture.decoder)
    source.sampling = generation.read_sampling(metadata, printable(source.location))
    for name, parameter in parameters.items():
        parts = [(tensors[piece.name], scales.get(piece.name)) for piece in parameter.pieces]
        if parameter.takes_codes and all(part.kind in blocks.READ for part, _ in parts):
            views = [part.blocks for part, _ in parts]
            source.matrices[name] = Encoded(views, partial(_codes, parts, parameter), _RECIPE)
        else:
            source.tensors[name] = parameter.from_file([_floats(*part) for part in parts])
    return config


def _vector(name: str, tensor: FileTensor) -> Tensor:
    if tensor.kind != "F32":
        raise ValueError(f"its {name} is {tensor.kind}, and must be F32")
    return tensor.blocks.view(torch.float32).flatten()


def _take_tensor_scales(tensors: dict[str, FileTensor], expected: Shapes) -> dict[str, Tensor]:
    """Returns the scale of each matrix of NVFP4 that has one, or that of each of its experts."""
    found = {}
    for name in [name for name, tensor in tensors.items() if tensor.kind == "NVFP4"]:
        stem = name.removesuffix("weight")
        # This is for kernels that round their inputs to four bits.
        tensors.pop(f"{stem}input_scale", None)
        if f"{stem}scale" in tensors and f"{stem}scale" not in expected:
            found[name] = scale = _vector(f"{stem}scale", tensors.pop(f"{stem}scale")).clone()
            count = torch.Size(tensors[name].shape[:-2]).numel()
            if len(scale) != count or not ((scale > 0) & scale.isfinite()).all():
                raise ValueError(f"its {stem}scale is not {count} positive and finite scales")
    return found


def _split_fused(
    tensors: dict[str, FileTensor], scales: dict[str, Tensor], expected: Shapes
) -> None:
    for name in [name for name in tensors if name not in expected]:
        match, whole = _IN_A_BLOCK.fullmatch(name), tensors[name]
        kinds = _FUSED.get(match[2], ()) if match else ()
        parts = [f"blk.{match[1]}.{kind}.{match[3]}" for kind in kinds if match]
        if not parts or not all(part in expected and part not in tensors for part in parts):
            continue
        counts = [expected[part][0] for part in parts]
        size, width = whole.blocks.shape[1], blocks.width_of(whole.kind)
        if sum(counts) == whole.shape[0] and (len(whole.shape) > 1 or width == 1):
            rows = tensors.pop(name).blocks.view(sum(counts), -1).split(counts)
            for part, own in zip(parts, rows, strict=True):
                tensors[part] = FileTensor(
                    whole.kind, (len(own), *whole.shape[1:]), own.view(-1, size)
                )
                scales.update({part: scales[name]} if name in scales else {})


def _drop_unused(tensors: dict[str, FileTensor], expected: Shapes, config: Any, count: int) -> None:
    """Drops the blocks that only draft tokens, and the keys and values of those that share them."""
    sharing = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    for name in [name for name in tensors if name not in expected]:
        if (match := _IN_A_BLOCK.fullmatch(name)) and int(match[1]) < count:
            is_shared = int(match[1]) >= sharing and match[2] in ("attn_k", "attn_v", "attn_k_norm")
            if is_shared or int(match[1]) >= config.num_hidden_layers:
                del tensors[name]


def _check_shapes(tensors: dict[str, FileTensor], expected: Shapes, decoder: str) -> None:
    for name, (_, shape, _) in tensors.items():
        if name not in expected:
            raise ValueError(f"it has {name!r}, which a {decoder} lacks")
        # llama.cpp's own tools leave out leading dimensions of 1.
        if (1, 1, 1, *shape)[-4:] != (1, 1, 1, *expected[name])[-4:]:
            raise ValueError(
                f"{name!r} is {list(shape)} in the file, but its settings make it "
                f"{list(expected[name])}"
            )
    if missing := [name for name in expected if name not in tensors]:
        raise ValueError(f"it lacks {len(missing)} of its weights, such as {missing[0]!r}")


def _decoded(tensor: FileTensor) -> Codes:
    return blocks.decode(tensor.kind, tensor.blocks, torch.Size(tensor.shape[:-1]).numel())


def _scaled(parts: Sequence[tuple[FileTensor, Tensor | None]]) -> list[Codes]:
    """NVFP4 has one tensor scale, so parts or experts whose scales differ become integers."""
    decoded = [_decoded(part) for part, _ in parts]
    scales = [torch.ones(1) if scale is None else scale for _, scale in parts]
    if len({each.qtype for each in decoded}) == 1 and len(torch.cat(scales).unique()) == 1:
        is_scaled = decoded[0].qtype == "nvfp4"
        return [replace(each, tensor_scale=scales[0][0]) if is_scaled else each for each in decoded]
    return [
        _as_integers(each, scale) if find_qtype(each.qtype).block else each
        for each, scale in zip(decoded, scales, strict=True)
    ]


def _as_integers(codes: Codes, tensor_scales: Tensor) -> Codes:
    """Twice the levels of four-bit floats are integers of five bits."""
    levels = (torch.tensor(_LEVELS_OF_FLOAT4) + 16).to(torch.uint8)
    steps = torch.cat([levels[rows.int()] for rows in codes.codes.split(256)])
    by_row = tensor_scales.repeat_interleave(len(steps) // len(tensor_scales))[:, None]
    scale = codes.scale.view(find_qtype(codes.qtype).scale_dtype).float() * by_row / 2
    return Codes.integers(steps, 5, scale, codes.block_size, 16)


def _codes(parts: list[tuple[FileTensor, Tensor | None]], parameter: Parameter) -> Codes:
    codes, order = stacked(blocks.in_one_type(_scaled(parts))), parameter.row_order()
    codes = codes if order is None else codes.rows(order.argsort())
    if parameter.columns is None:
        return codes
    return codes.columns(parameter.columns.argsort()) or replace(codes, order=parameter.columns)


def _floats(tensor: FileTensor, scale: Tensor | None) -> Tensor:
    """Copies the values, so that the model doesn't depend on the file."""
    if tensor.kind in FLOAT_TYPES:
        return tensor.blocks.view(FLOAT_TYPES[tensor.kind]).view(tensor.shape).clone()
    return _scaled([(tensor, scale)])[0].as_qtensor(torch.float32).dequantize().view(tensor.shape)
