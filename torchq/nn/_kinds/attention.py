"""Attention whose projections are layers, so that each can be calibrated and quantized."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.parametrize import is_parametrized

from torchq._torch_internals import has_forward_hooks
from torchq.nn._kinds.kind import CompoundKind
from torchq.nn._layers import change_class, made_in_place, published_as
from torchq.nn._read_only import read_only

_PROJECTIONS = "q_proj", "k_proj", "v_proj"
_SEPARATE_WEIGHTS = [f"{name}_weight" for name in _PROJECTIONS]


@published_as("torchq.nn.MultiheadAttention")
class MultiheadAttention(torch.nn.MultiheadAttention):
    """A quantized ``torch.nn.MultiheadAttention``, which `torchq.quantize_model` makes.

    It calls the layers `q_proj`, `k_proj`, `v_proj` and `out_proj`.

    Examples:
        >>> torchq.quantize_model(torch.nn.MultiheadAttention(64, 4)).q_proj.matrix
        Matrix(64x64, qtype=int8, axis=0)
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.q_proj: Any
        self.k_proj: Any
        self.v_proj: Any
        raise made_in_place(self)

    @property
    def in_proj_weight(self) -> Tensor:  # type: ignore[override]
        return read_only(torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]))

    @property
    def in_proj_bias(self) -> Tensor:  # type: ignore[override]
        """The three biases joined, or zeros if the layers have none."""
        q, k, v = self.q_proj.bias, self.k_proj.bias, self.v_proj.bias
        if q is None or k is None or v is None:
            weight = self.q_proj.weight
            zeros = torch.zeros(3 * self.embed_dim, dtype=weight.dtype, device=weight.device)
            return read_only(zeros)
        return read_only(torch.cat([q, k, v]))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("torchq: is_causal is a hint about attn_mask, which must be given")
        q = self._heads(self.q_proj(query), None, False)
        k = self._heads(self.k_proj(key), self.bias_k, self.add_zero_attn)
        v = self._heads(self.v_proj(value), self.bias_v, self.add_zero_attn)
        mask = self._mask(attn_mask, key_padding_mask, q, k)
        dropout = self.dropout if self.training else 0.0

        weights: Tensor | None = None
        if need_weights:
            scores = (q / math.sqrt(float(self.head_dim))) @ k.transpose(2, 3)
            shares = F.dropout((scores if mask is None else scores + mask).softmax(3), dropout)
            mixed = shares @ v
            shares = shares.mean(1) if average_attn_weights else shares
            weights = shares if query.dim() == 3 else shares[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)

        mixed = mixed.transpose(1, 2).flatten(2)
        if query.dim() == 2:
            mixed = mixed[0]
        elif not self.batch_first:
            mixed = mixed.transpose(0, 1)
        return self.out_proj(mixed), weights

    def _heads(self, x: Tensor, extra: Tensor | None, adds_zero: bool) -> Tensor:
        """Appends the extra positions, and splits x into [batch, head, position, feature]."""
        if x.dim() == 2:
            x = x[None]
        elif not self.batch_first:
            x = x.transpose(0, 1)
        if extra is not None:
            x = torch.cat([x, extra.to(x.dtype).expand(x.size(0), 1, -1)], 1)
        if adds_zero:
            x = F.pad(x, [0, 0, 0, 1])
        return x.unflatten(2, [self.num_heads, self.head_dim]).transpose(1, 2)  # type: ignore[no-any-return]

    def _mask(
        self, pairs: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor
    ) -> Tensor | None:
        """Joins the two masks into one that is added to the scores."""
        added = int(self.bias_k is not None) + int(self.add_zero_attn)
        batch, queries, keys = q.size(0), q.size(2), k.size(2) - added
        mask: Tensor | None = None
        if pairs is not None:
            shape = [queries, keys]
            if pairs.dim() == 3:
                shape.insert(0, batch * self.num_heads)
            mask = _additive(pairs, "attn_mask", shape, q)
            mask = mask.unflatten(0, [batch, self.num_heads]) if pairs.dim() == 3 else mask
        if padding is not None:
            rows = padding[None] if padding.dim() == 1 else padding
            rows = _additive(rows, "key_padding_mask", [batch, keys], q)[:, None, None]
            mask = rows if mask is None else mask + rows
        if mask is not None and added > 0:
            mask = F.pad(mask, [0, added])
        return mask


def _additive(mask: Tensor, name: str, shape: list[int], q: Tensor) -> Tensor:
    if list(mask.shape) != shape:
        raise ValueError(f"torchq: {name} must have shape {shape}, but has {list(mask.shape)}")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, float("-inf"))
    if not mask.is_floating_point():
        raise TypeError(f"torchq: {name} must be boolean or floating")
    return mask.to(q.dtype)


class AttentionKind(CompoundKind):
    float_class = torch.nn.MultiheadAttention
    opened_class = MultiheadAttention
    remainder_note = "bias_k and bias_v stay floating"

    def weight_names(self, layer: Any) -> list[str]:
        return ["in_proj_weight"] if layer._qkv_same_embed_dim else _SEPARATE_WEIGHTS

    def open(self, layer: Any) -> None:
        weights = [getattr(layer, name) for name in self.weight_names(layer)]
        weights = _thirds(weights[0], copies=False) if len(weights) == 1 else weights
        bias = layer.in_proj_bias
        biases = [None] * 3 if bias is None else _thirds(bias, copies=True)
        for name in ("in_proj_weight", "in_proj_bias", *_SEPARATE_WEIGHTS):
            delattr(layer, name)
        # It goes back last, so that the layers are listed in the order that they run.
        out_proj = layer.out_proj
        del layer.out_proj
        for name, weight, bias in zip(_PROJECTIONS, weights, biases, strict=True):
            linear: Any = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            linear.weight, linear.bias, linear.training = weight, bias, layer.training
            setattr(layer, name, linear)
        layer.out_proj = out_proj
        change_class(layer, MultiheadAttention)
        # torch's fused paths read the joined projection only if this is set.
        layer._qkv_same_embed_dim = False

    def close(self, layer: Any) -> None:
        projections = [getattr(layer, name) for name in _PROJECTIONS]
        if not all(map(_is_plain_linear, (*projections, layer.out_proj))):
            return
        for name in _PROJECTIONS:
            delattr(layer, name)
        change_class(layer, torch.nn.MultiheadAttention)
        is_joined = layer._qkv_same_embed_dim = layer.kdim == layer.vdim == layer.embed_dim
        weights, biases = [p.weight for p in projections], [p.bias for p in projections]
        layer.register_parameter("in_proj_weight", _joined(weights) if is_joined else None)
        for name, weight in zip(_SEPARATE_WEIGHTS, weights, strict=True):
            layer.register_parameter(name, None if is_joined else weight)
        layer.register_parameter("in_proj_bias", None if biases[0] is None else _joined(biases))


def _thirds(whole: Tensor, *, copies: bool) -> list[Any]:
    parts = whole.detach().chunk(3)
    # A view of an inference tensor could not require a gradient.
    copies = copies or whole.is_inference()
    return [Parameter(part.clone() if copies else part, whole.requires_grad) for part in parts]


def _joined(parts: list[Tensor]) -> Parameter:
    return Parameter(torch.cat(parts).detach(), any(part.requires_grad for part in parts))


def _is_plain_linear(projection: torch.nn.Module) -> bool:
    """Returns whether nothing is lost if attention reads the weights without calling the layer."""
    is_linear = type(projection).forward is torch.nn.Linear.forward
    return is_linear and not is_parametrized(projection) and not has_forward_hooks(projection)
