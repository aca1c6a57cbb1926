"""Reads a decoder's modules into the records that csrc/torch/bindings/decoder.h takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from transformers.cache_utils import DynamicCache

from torchq._fusion.steps import Activation
from torchq._integrations.transformers.decoder.families import Family, Mixture
from torchq._integrations.transformers.internals import is_capturing_hook
from torchq._library import native
from torchq._torch_internals import forward_hook_tables
from torchq.nn import Experts, Linear
from torchq.nn._combining import own_class_of
from torchq.nn._layers import Attributes
from torchq.nn._matrix import Matrix

NO_WINDOW = 1 << 62
DTYPES = torch.float32, torch.bfloat16, torch.float16

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


class UnservedError(Exception):
    """Says why a model or a call must take the ordinary path."""


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    epsilon: float
    shift: float


@dataclass(frozen=True)
class Projection:
    """A linear layer. `parts` are the tensors that `weights` points into."""

    weights: Any
    parts: list[Tensor]
    bias: Tensor | None
    input_block: int  # 0 for a floating input
    min_rows: int
    input_scale: Tensor | None
    input_order: Tensor | None


@dataclass(frozen=True)
class Gate:
    """A limit of 0 stands for a plain gate. csrc/engine/mixture.h describes this and the next."""

    activation: Activation
    limit: float = 0.0
    sharpness: float = 1.0


@dataclass(frozen=True)
class Router:
    weight: Tensor
    bias: Tensor | None
    experts: int
    chosen: int
    normalizes: bool


class Mlp(NamedTuple):
    inputs: list[Projection]
    gate: Gate
    output: Projection
    router: Router | None = None


@dataclass(frozen=True)
class Block:
    """The parts that a `Family` names. `width` is that of one head."""

    before_attention: Norm | None
    attention_inputs: list[Projection]
    query_norm: Norm | None
    key_norm: Norm | None
    attention_output: Projection
    after_attention: Norm | None
    before_mlp: Norm | None
    mlp: Mlp
    after_mlp: Norm | None
    sinks: Tensor | None
    update_scale: float
    heads: int
    cached_heads: int
    width: int
    scale: float
    window: int
    rotation: int  # an index into the description's `rotations`


class Description:
    """A decoder's blocks as they are now. Raises `UnservedError` if the kernels can't run them."""

    def __init__(self, decoder: Any, family: Family) -> None:
        self.family = family
        # Holding the decoder itself would make a cycle, through its `forward`.
        self._names = {module: name for name, module in decoder.named_modules() if name}
        for module in replaced_modules(decoder):
            self._check_is_plain(module, type(decoder).__module__)
        # The further arguments of each call to the rotary embedding.
        self.rotations: list[tuple[str, ...]] = []
        try:
            self.dtype: torch.dtype = decoder.norm.weight.dtype
            self.channels: int = decoder.norm.weight.numel()
            self.last_norm = self._norm(decoder.norm)
            self.blocks = [self._block(block, index) for index, block in enumerate(decoder.layers)]
        except AttributeError as error:
            raise UnservedError(f"its blocks are not laid out as expected: {error}") from error
        # transformers takes the windows of its masks, as of its cache, from the config.
        cached = DynamicCache(config=decoder.config).layers
        for block, layer in zip(self.blocks, cached, strict=False):
            if block.window != getattr(layer, "sliding_window", NO_WINDOW):
                raise UnservedError(
                    "its attention and its config disagree about the sliding windows"
                )
        layer_types = (getattr(decoder.config, "layer_types", None) or [])[: len(self.blocks)]
        self.first_of_type = {each: layer_types.index(each) for each in layer_types}

    def blocks_in_use(self, config: Any) -> list[Block]:
        """Generating with an early exit lowers the config's count while it drafts."""
        blocks = self.blocks[: config.num_hidden_layers]
        if not blocks:
            raise UnservedError("it has no blocks")
        return blocks

    def first_state(self, decoder: Any, embeddings: Tensor) -> Tensor:
        """Returns the input of the first block, as a new dense tensor of float32."""
        hidden = embeddings.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        path = self.family.embedding_scale
        return hidden if path is None else hidden.mul_(getattr(decoder, path))

    def angles(self, decoder: Any, hidden: Tensor, positions: Tensor) -> list[tuple[Tensor, ...]]:
        """Returns the cosines and sines of each rotation."""
        found = [decoder.rotary_emb(hidden, positions, *each) for each in self.rotations]
        if self.family.has_half_angles:
            return [tuple(torch.cat([half, half], -1) for half in both) for both in found]
        return found

    def _check_is_plain(self, module: Module, family_module: str) -> None:
        name, kind = self._names[module], type(module)
        if isinstance(module, Experts):
            kind = own_class_of(module) or kind
        if isinstance(module, torch.nn.Linear) and not isinstance(module, Linear):
            if kind is torch.nn.Linear:
                raise UnservedError(f"{name} is not quantized")
        elif kind in (Linear, Matrix) or kind.__module__.startswith(
            (family_module, "transformers.activations", "torch.nn.modules.")
        ):
            return self._check_runs_as_written(module)
        raise UnservedError(f"{name} is a {kind.__module__}.{kind.__name__}")

    def _check_runs_as_written(self, module: Module) -> None:
        name = self._names[module]
        hooks = (hook for table in forward_hook_tables(module) for hook in table.values())
        if has_other_forward(module) or not all(map(is_capturing_hook, hooks)):
            raise UnservedError(f"{name} has a hook")
        is_dropout = isinstance(module, torch.nn.Dropout)
        if module.training and vars(module).get("p" if is_dropout else "attention_dropout"):
            raise UnservedError(f"{name} applies dropout, because it is in training mode")
        if module.training and vars(module).get("jitter_noise"):
            raise UnservedError(f"{name} adds noise, because it is in training mode")
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if not tensor.is_cpu:
                raise UnservedError(f"{name} is on {tensor.device}")
            if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_contiguous():
                raise UnservedError(f"{name} has a tensor that is not plain and contiguous")

    def _block(self, block: Any, index: int) -> Block:
        family, attention = self.family, block.self_attn

        part = partial(_part, block)
        for path in family.absent:
            if part(path) is not None:
                raise UnservedError(f"{self._names[block]}.{path} is set")
        if attention.layer_idx != index:
            raise UnservedError(f"{self._names[attention]} has the layer_idx {attention.layer_idx}")
        if not attention.is_causal:
            raise UnservedError("its attention is not causal")
        rotation = (part(family.rotation),) if family.rotation else ()
        if rotation not in self.rotations:
            self.rotations.append(rotation)
        heads = part(family.attention_output).in_features // attention.head_dim
        return Block(
            before_attention=self._norm(part(family.before_attention)),
            attention_inputs=[self._projection(part(path)) for path in family.attention_inputs],
            query_norm=self._norm(part(family.query_norm)),
            key_norm=self._norm(part(family.key_norm)),
            attention_output=self._projection(part(family.attention_output)),
            after_attention=self._norm(part(family.after_attention)),
            before_mlp=self._norm(part(family.before_mlp)),
            mlp=self._mlp(block),
            after_mlp=self._norm(part(family.after_mlp)),
            sinks=part(family.sinks),
            update_scale=1.0 if family.update_scale is None else part(family.update_scale),
            heads=heads,
            cached_heads=heads // attention.num_key_value_groups,
            width=attention.head_dim,
            scale=attention.scaling,
            window=part(family.window) or NO_WINDOW,
            rotation=self.rotations.index(rotation),
        )

    def _mlp(self, block: Module) -> Mlp:
        family = self.family
        if family.mixture and family.mixture.experts in dict(block.named_modules()):
            return self._mixture(block, family.mixture)
        return Mlp(
            inputs=[self._projection(_part(block, path)) for path in family.mlp_inputs],
            gate=Gate(self._activation(_part(block, family.activation))),
            output=self._projection(_part(block, family.mlp_output)),
        )

    def _mixture(self, block: Module, mixture: Mixture) -> Mlp:
        experts, router = _part(block, mixture.experts), _part(block, mixture.router)
        if not isinstance(experts, Experts):
            raise UnservedError(f"{self._names[experts]} is not quantized")
        if mixture.clamps:
            gate = Gate(Activation.SILU, *(_part(block, path) for path in mixture.clamps))
        else:
            gate = Gate(self._activation(experts.act_fn))
        if mixture.clamps and not gate.limit > 0:
            raise UnservedError(f"{self._names[experts]} has the limit {gate.limit}")
        return Mlp(
            inputs=[self._projection(experts, "gate_up_proj")],
            gate=gate,
            output=self._projection(experts, "down_proj"),
            router=Router(
                weight=router.weight,
                bias=getattr(router, "bias", None),
                experts=experts.num_experts,
                chosen=router.top_k,
                normalizes=mixture.normalizes is None or bool(_part(block, mixture.normalizes)),
            ),
        )

    def _norm(self, norm: Any) -> Norm | None:
        if norm is None:
            return None
        if norm.weight.dtype not in DTYPES:
            raise UnservedError(f"{self._names[norm]} computes in {norm.weight.dtype}")
        if norm.weight.dtype != self.dtype:
            raise UnservedError(f"{self._names[norm]} differs in dtype from the last norm")
        return Norm(norm.weight, getattr(norm, self.family.epsilon), self.family.norm_shift)

    def _projection(self, layer: Any, weight: str = "weight") -> Projection:
        names = Attributes.of(weight)
        matrix, scheme = getattr(layer, names.matrix), layer._cpu_input
        parts, columns = matrix._parts(), matrix.columns
        weights = native.Weights(parts, matrix.qtype, matrix.axis, matrix.block_size, columns)
        block, min_rows = 0, 0
        if scheme is not None:
            block = columns if scheme.block_size == -1 else min(scheme.block_size, columns)
            min_rows = scheme.min_rows
        if not (
            (scheme is None or scheme.qtype == "int8")
            and weights.takes_blocks(block)
            and (min_rows <= 1 or weights.takes_blocks(0))
        ):
            raise UnservedError(
                f"{self._names[layer]} has no CPU kernel for its weights and inputs "
                f"({matrix.extra_repr()}, {layer.extra_repr()})"
            )
        given = [part for part in parts.values() if part is not None]
        input_scale = None if scheme is None else getattr(layer, names.input_scale)
        bias = layer.bias if weight == "weight" else getattr(layer, f"{weight}_bias", None)
        order = getattr(layer, names.input_order, None)
        return Projection(weights, given, bias, block, min_rows, input_scale, order)

    def _activation(self, module: Module) -> Activation:
        """Goes by the function's values, since transformers has several classes for each."""
        x = torch.linspace(-8, 8, 65, dtype=torch.float32, device="cpu")
        for kind, function in _ACTIVATIONS.items():
            if torch.allclose(module(x.clone()), function(x), rtol=0, atol=2e-5):
                return kind
        raise UnservedError(f"{self._names.get(module, module)} is neither SiLU nor GELU")


def _part(block: Module, path: str | None) -> Any:
    return path and attrgetter(path)(block)


def replaced_modules(decoder: Any) -> list[Module]:
    """Returns the modules whose `forward` the kernels stand in for."""
    return [*decoder.layers.modules(), *decoder.norm.modules()]


def has_other_forward(module: Module) -> bool:
    """A library that has unwrapped `forward` may leave the module's own method in its place."""
    own = MethodType(type(module).forward, module)
    return bool(vars(module).get("forward", own) != own)
