"""Lists a model's parameters, with the name, shape and rows of each tensor that holds one."""

import copy
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import torch
import transformers
from torch import Tensor

from torchq._storage.formats.gguf.architectures import Architecture, head_dim

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Piece(NamedTuple):
    """One of GGUF's tensors.

    Attributes:
        pick: Selects the rows that this tensor stores, from the indices of the parameter's rows.
    """

    name: str
    shape: tuple[int, ...]
    pick: Callable[[Tensor], Tensor] | None

    @property
    def is_stack(self) -> bool:
        """Whether its first dimension is that of the experts."""
        return "_exps." in self.name


class Parameter(NamedTuple):
    """`shape` is the model's. If `is_transposed`, the file swaps its last two dimensions."""

    shape: tuple[int, ...]
    pieces: list[Piece]
    is_transposed: bool

    def row_order(self) -> Tensor | None:
        """Returns the parameter's row for each row of its pieces, unless that is the same."""
        first = self.pieces[0]
        rows = torch.arange(len(self.pieces) * math.prod(first.shape[: 1 + first.is_stack]))
        return torch.cat([p.pick(rows) for p in self.pieces if p.pick]) if first.pick else None


def parameters_of(config: Any, architecture: Architecture) -> dict[str, Parameter]:
    """Lists those of a model with this config, and an untied head.

    The blocks are all alike, so it builds only one, with no storage.
    """
    shallow = copy.copy(config)
    shallow.num_hidden_layers = 1
    with torch.device("meta"):
        decoder = getattr(transformers, architecture.decoder)(shallow)
    shapes = {name: tuple(each.shape) for name, each in decoder.named_parameters(prefix="model")}
    (family,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names, found = gguf.get_tensor_name_map(family, 1), {}
    for name, shape in (shapes | {HEAD: shapes[TABLE]}).items():
        first = _parameter(name, shape, names, config, architecture)
        for index in range(config.num_hidden_layers if ".0." in name else 1):
            pieces = [p._replace(name=p.name.replace(".0.", f".{index}.")) for p in first.pieces]
            found[name.replace(".0.", f".{index}.")] = first._replace(pieces=pieces)
    return found


def _parameter(
    name: str, shape: tuple[int, ...], names: Any, config: Any, architecture: Architecture
) -> Parameter:
    # gguf's map has the names of layers. It knows Granite's experts by the other families' name.
    layer = re.sub(r"[._](weight|bias)$", "", name).replace("block_sparse_moe", "mlp")
    role = "bias" if name.endswith("bias") else "weight"
    is_gpt_oss = architecture.name == "gpt-oss"
    is_transposed = is_gpt_oss and len(shape) == 3
    stored = (shape[0], shape[2], shape[1]) if is_transposed else shape

    def neighbours(rows: Tensor) -> Tensor:
        return rows.view(-1, 2, head_dim(config) // 2).mT.flatten()

    def half(which: int, rows: Tensor) -> Tensor:
        return rows[which::2] if is_gpt_oss else rows.view(shape[0], 2, -1)[:, which].flatten()

    if layer.endswith("experts.gate_up_proj"):
        stored = stored[0], stored[1] // 2, *stored[2:]
        pieces = [
            Piece(f"{names[layer.replace('gate_up', part)]}.{role}", stored, partial(half, which))
            for which, part in enumerate(("gate", "up"))
        ]
    elif layer in names:
        is_turned = architecture.interleaves and layer.endswith((".q_proj", ".k_proj"))
        pieces = [Piece(f"{names[layer]}.{role}", stored, neighbours if is_turned else None)]
    else:
        raise ValueError(f"llama.cpp has no place for {name!r}")
    return Parameter(shape, pieces, is_transposed)
