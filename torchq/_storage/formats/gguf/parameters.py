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

from torchq._storage.formats.gguf.architectures import Architecture
from torchq._storage.formats.gguf.family_settings import head_dim

HEAD = "lm_head.weight"
# For these endings of a name, gguf's map may have no tensor, or one that has no role.
_NAMES = {
    HEAD: "output.weight",
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "A_log": "ssm_a",
    "mamba.D": "ssm_d",
}
# llama.cpp computes with these in float32, or never quantizes them.
_FLOAT32 = re.compile(
    r"patch_embd|patch_merger|position_embd|token_types|ffn_gate_inp|ssm_conv1d|shortconv\.conv"
)
_FLOATING = re.compile(rf"{_FLOAT32.pattern}|per_layer_model_proj|attn_k_b")
Selector = Callable[[Tensor], Tensor]


class Piece(NamedTuple):
    """One of GGUF's tensors.

    Attributes:
        pick: Selects the rows that this tensor stores, from the indices of the parameter's rows.
    """

    name: str
    shape: tuple[int, ...]
    pick: Selector | None = None


class Parameter(NamedTuple):
    """One of the model's parameters, and how the file holds it.

    Attributes:
        shape: The model's. If `is_transposed`, the file swaps its last two dimensions.
        rows: It is then viewed as this many rows, from which the pieces pick.
        columns: The parameter's column for each of the file's, unless that is the same.
        shift, gain: What the file adds to it, and then multiplies it by.
        whole: A tensor that other writers use in place of the pieces.
    """

    shape: tuple[int, ...]
    pieces: list[Piece]
    rows: int
    is_transposed: bool = False
    columns: Tensor | None = None
    shift: float = 0
    gain: float = 1
    whole: Piece | None = None

    @property
    def takes_codes(self) -> bool:
        name = self.pieces[0].name
        return len(self.shape) > 1 and name.endswith("weight") and not _FLOATING.search(name)

    @property
    def needs_float32(self) -> bool:
        return _FLOAT32.search(self.pieces[0].name) is not None

    @property
    def _is_decay(self) -> bool:
        """transformers has the logarithm of such a rate, and llama.cpp its negative."""
        return self.pieces[0].name.endswith("ssm_a")

    def row_order(self) -> Tensor | None:
        """Returns the parameter's row for each row of its pieces, unless that is the same."""
        picks = [piece.pick for piece in self.pieces if piece.pick]
        return torch.cat([pick(torch.arange(self.rows)) for pick in picks]) if picks else None

    def split(self, rows: Tensor) -> list[Tensor]:
        """Gives each piece its rows, which may be of values or of bytes."""
        picked = (rows[p.pick(torch.arange(self.rows))] if p.pick else rows for p in self.pieces)
        pairs = zip(picked, self.pieces, strict=True)
        return [own.reshape(*piece.shape[:-1], -1) for own, piece in pairs]

    def to_file(self, values: Tensor) -> list[Tensor]:
        """Returns each piece's values."""
        values = -values.exp() if self._is_decay else values + self.shift if self.shift else values
        values = values if self.gain == 1 else values * self.gain
        values = values.mT if self.is_transposed else values
        values = values if self.columns is None else values[:, self.columns]
        return self.split(values.reshape(self.rows, -1))

    def from_file(self, pieces: list[Tensor]) -> Tensor:
        """Undoes `to_file`."""
        shape = self.shape
        if (order := self.row_order()) is None:
            (values,) = pieces
        else:
            width = math.prod(shape) // self.rows
            values = torch.cat([each.reshape(-1, width) for each in pieces])[order.argsort()]
        values = values.view(*shape[:-2], *shape[:-3:-1] if self.is_transposed else shape[-2:])
        values = values if self.columns is None else values[:, self.columns.argsort()]
        values = values.mT.contiguous() if self.is_transposed else values
        if self._is_decay and not (values < 0).all():
            raise ValueError(f"its {self.pieces[0].name} is not negative")
        return (-values).log() if self._is_decay else values - self.shift if self.shift else values


def plain(name: str, shape: tuple[int, ...]) -> Parameter:
    """Describes a parameter that is one tensor, with its values in the same order."""
    return Parameter(shape, [Piece(name, shape)], shape[0])


def neighbours(width: int, rows: Tensor) -> Tensor:
    """llama.cpp rotates neighbouring channels, where transformers has the two halves of a head."""
    return rows.view(-1, 2, width // 2).mT.flatten()


def parameters_of(config: Any, architecture: Architecture) -> dict[str, Parameter]:
    """Lists those of a model with this config, and any head, which it takes to be untied."""
    options = {"add_pooling_layer": False} if architecture.head == "none" else {}
    with torch.device("meta"):
        decoder = getattr(transformers, architecture.decoder)(copy.deepcopy(config), **options)
    state = decoder.state_dict(prefix=architecture.prefix)
    shapes = {name: tuple(each.shape) for name, each in state.items()}
    if architecture.head != "none":
        shapes[HEAD] = tuple(decoder.get_input_embeddings().weight.shape)
    (family,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers)
    with torch.device("cpu"):
        return {
            name: _parameter(name, shape, names, config, architecture)
            for name, shape in shapes.items()
        }


def table_of(parameters: dict[str, Parameter]) -> str:
    return next(name for name, p in parameters.items() if p.pieces[0].name == "token_embd.weight")


def _tensor_name(name: str, names: Any, config: Any) -> str:
    block = "".join(f"blk.{n}." for n in re.findall(r"\.(\d+)\.", name)[:1])
    role = "bias" if name.endswith("bias") else "weight"
    if known := next((own for ending, own in _NAMES.items() if name.endswith(ending)), None):
        return block + known
    # gguf's map has the names of layers. It knows Granite's experts by the other families' name.
    layer = re.sub(r"[._](weight|bias)$", "", name).replace("block_sparse_moe", "mlp")
    if layer.endswith("experts.gate_up_proj"):
        return f"{block}ffn_gate_up_exps.{role}"
    if ".shared_mlp." in name:
        own = "gate_up" if "input_linear" in name else "down"
        return f"{block}ffn_{own}{'_shexp' * bool(config.num_local_experts)}.{role}"
    if layer not in names:
        raise ValueError(f"llama.cpp has no place for {name!r}")
    return f"{names[layer]}.{role}"


def _parameter(
    name: str, shape: tuple[int, ...], names: Any, config: Any, architecture: Architecture
) -> Parameter:
    tensor, family = _tensor_name(name, names, config), architecture.name
    kind = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", tensor)
    is_transposed = len(shape) == {"gpt-oss": 3, "gpt2": 2}.get(family) and tensor.startswith("blk")
    stored = (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
    is_stack = "_exps." in tensor
    rows = math.prod(stored[: 1 + is_stack])
    if kind == "attn_kv_b":
        return _latent_projection(Piece(tensor, shape), config)
    if "gate_up" in kind:
        return _gate_and_up(shape, Piece(tensor, stored), rows, interleaved=family == "gpt-oss")

    pick = None
    if architecture.interleaves and kind in ("attn_q", "attn_k"):
        pick = partial(neighbours, head_dim(config))
    if kind.endswith(("conv1d", "conv.conv", "ffn_gate_inp_shexp")):
        stored = tuple(n for n in shape if n > 1) or (1,)
    if family == "granitehybrid":
        by_group = (config.mamba_n_groups, shape[0] // config.mamba_n_groups)
        stored = {"ssm_a": (*shape, 1), "ssm_d": (*shape, 1), "ssm_norm": by_group}.get(
            kind, stored
        )
    is_shifted = name.endswith("norm.weight") and kind != "ssm_norm"
    found = Parameter(
        shape,
        [Piece(tensor, stored, pick)],
        rows,
        is_transposed,
        shift=architecture.norm_shift * is_shifted,
    )
    return _with_tiled_heads(found, kind, config) if ".linear_attn." in name else found


def _gate_and_up(
    shape: tuple[int, ...], whole: Piece, rows: int, *, interleaved: bool
) -> Parameter:
    """A stack has both halves for each of its experts."""
    is_stack = "_exps." in whole.name
    stacks, half = list(whole.shape[:is_stack]), whole.shape[is_stack] // 2

    def pick(which: int, indices: Tensor) -> Tensor:
        return indices[which::2] if interleaved else indices.view(-1, 2, half)[:, which].flatten()

    stored = *stacks, half, *whole.shape[is_stack + 1 :]
    pieces = [
        Piece(whole.name.replace("gate_up", part), stored, partial(pick, which))
        for which, part in enumerate(("gate", "up"))
    ]
    return Parameter(
        shape, pieces, rows, interleaved and len(shape) == 3, whole=None if interleaved else whole
    )


def _latent_projection(whole: Piece, config: Any) -> Parameter:
    """llama.cpp applies the keys' part to the queries, so it has each head's transposed."""
    heads, keys, rank = config.num_attention_heads, config.qk_nope_head_dim, whole.shape[1]

    def of_keys(indices: Tensor) -> Tensor:
        return indices.view(heads, -1, rank)[:, :keys].mT.flatten()

    def of_values(indices: Tensor) -> Tensor:
        return indices.view(heads, -1, rank)[:, keys:].flatten()

    pieces = [
        Piece(whole.name.replace("kv_b", "k_b"), (heads, rank, keys), of_keys),
        Piece(whole.name.replace("kv_b", "v_b"), (heads, config.v_head_dim, rank), of_values),
    ]
    return Parameter(whole.shape, pieces, math.prod(whole.shape), whole=whole)


def _with_tiled_heads(parameter: Parameter, kind: str, config: Any) -> Parameter:
    """transformers has the value heads of one key head together, and llama.cpp has them in turn."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if keys in (1, values) or kind == "ssm_norm":
        return parameter
    width = (
        1 if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim
    )

    def tiled(indices: Tensor) -> Tensor:
        others, own = indices[: -values * width], indices[-values * width :]
        return torch.cat([others, own.view(keys, -1, width).transpose(0, 1).flatten()])

    if kind == "ssm_out":
        return parameter._replace(columns=tiled(torch.arange(parameter.shape[1])))
    return parameter._replace(pieces=[parameter.pieces[0]._replace(pick=tiled)])
