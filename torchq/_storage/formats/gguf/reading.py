"""Reads a GGUF file as a transformers config and the weights of its model."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchq._recipes import Recipe
from torchq._storage.formats.codes import Codes, stacked
from torchq._storage.formats.gguf import blocks, generation, header, model_config, rotary
from torchq._storage.formats.gguf.architectures import architecture_of_file
from torchq._storage.formats.gguf.header import FileTensor
from torchq._storage.formats.gguf.metadata import Metadata
from torchq._storage.formats.gguf.parameters import HEAD, Parameter, parameters_of
from torchq._storage.formats.source import Encoded, Source
from torchq._text import printable

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# llama.cpp rounds each input to 8 bits in blocks of 32, as this preset does.
_RECIPE = Recipe.of("int4")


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
        if tensor.kind not in (*FLOAT_TYPES, *blocks.READERS):
            raise ValueError(
                f"it has {name!r}, and torchq can't hold its type {tensor.kind} exactly; it reads "
                f"{', '.join(blocks.READERS)} and floats"
            )
    metadata = Metadata(settings)
    architecture = architecture_of_file(
        metadata.take("general.architecture"), has_experts=bool(metadata.take("expert_count", 0))
    )
    factors = {}
    for name in tensors.keys() & rotary.factor_names(architecture):
        if (tensor := tensors.pop(name)).kind != "F32":
            raise ValueError(f"its {name} is {tensor.kind}, and must be F32")
        factors[name] = tensor.blocks.view(torch.float32).flatten()
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    config = model_config.read(metadata, architecture, shapes, factors)
    config.update(generation.read_tokens(settings, config.vocab_size))
    parameters = parameters_of(config, architecture)
    if config.tie_word_embeddings:
        del parameters[HEAD]
    _check_shapes(shapes, parameters, architecture.decoder)
    source.sampling = generation.read_sampling(metadata, printable(source.location))
    for name, parameter in parameters.items():
        parts = [tensors[piece.name] for piece in parameter.pieces]
        is_matrix = len(parameter.shape) > 1 and not name.endswith("bias")
        if is_matrix and all(part.kind in blocks.READERS for part in parts):
            views = [part.blocks for part in parts]
            source.matrices[name] = Encoded(views, partial(_codes, parts, parameter), _RECIPE)
        else:
            values = _joined_floats(parts, parameter)
            source.tensors[name] = values - architecture.norm_shift if "norm." in name else values
    return config


def _check_shapes(
    shapes: model_config.Shapes, parameters: Mapping[str, Parameter], decoder: str
) -> None:
    expected = {piece.name: piece.shape for each in parameters.values() for piece in each.pieces}
    for name, shape in shapes.items():
        if name not in expected:
            raise ValueError(f"it has {name!r}, which a {decoder} lacks")
        if shape != expected[name]:
            raise ValueError(
                f"{name!r} is {list(shape)} in the file, but its settings make it "
                f"{list(expected[name])}"
            )
    if missing := [name for name in expected if name not in shapes]:
        raise ValueError(f"it lacks {len(missing)} of its weights, such as {missing[0]!r}")


def _decoded(tensor: FileTensor) -> Codes:
    return blocks.decode(tensor.kind, tensor.blocks, torch.Size(tensor.shape[:-1]).numel())


def _codes(parts: list[FileTensor], parameter: Parameter) -> Codes:
    codes, order = stacked([_decoded(part) for part in parts]), parameter.row_order()
    return codes if order is None else codes.rows(order.argsort())


def _floats(tensor: FileTensor) -> Tensor:
    """Copies the values, so that the model doesn't depend on the file."""
    if tensor.kind in FLOAT_TYPES:
        return tensor.blocks.view(FLOAT_TYPES[tensor.kind]).view(tensor.shape).clone()
    return _decoded(tensor).as_qtensor(torch.float32).dequantize().view(tensor.shape)


def _joined_floats(parts: list[FileTensor], parameter: Parameter) -> Tensor:
    if (order := parameter.row_order()) is None:
        values = _floats(parts[0])
    else:
        is_stack = parameter.pieces[0].is_stack
        rows = torch.cat([_floats(part).flatten(0, int(is_stack)) for part in parts])
        values = rows[order.argsort()]
        values = values.unflatten(0, (parameter.shape[0], -1)) if is_stack else values
    return values.mT.contiguous() if parameter.is_transposed else values
