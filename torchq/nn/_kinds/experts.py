"""The experts of a mixture, which transformers stacks into weights of three dimensions.

Each architecture has a class of its own for them, but transformers gives all such classes one
interface, so that it can choose their kernels. The layer keeps that class, and its activation, and
gains one of the classes here as a first base. A matrix holds the experts' rows one below another.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear

from torchq._linear_op import InputScheme, fields_of
from torchq.nn._combining import combined, own_class_of
from torchq.nn._kinds.kind import Call, LayerKind
from torchq.nn._layers import (
    QuantizedLayer,
    made_in_place,
    published_as,
    rounded_input,
)
from torchq.nn._prepared import FakeQuantizedLayer
from torchq.nn._read_only import read_only

# This class lacks the common interface. Its weights are transposed, and it is given no choices.
_LLAMA_4 = "transformers.models.llama4.modeling_llama4", "Llama4TextExperts"


def weight_names(layer: Any) -> list[str]:
    """Returns the names of the experts' first and last weights."""
    return ["gate_up_proj" if getattr(layer, "has_gate", True) else "up_proj", "down_proj"]


def _activated(layer: Any, rows: Tensor) -> Tensor:
    if not getattr(layer, "has_gate", True):
        return layer.act_fn(rows)  # type: ignore[no-any-return]
    if hasattr(layer, "_apply_gate"):
        return layer._apply_gate(rows)  # type: ignore[no-any-return]
    gates, values = rows.chunk(2, -1)
    return layer.act_fn(gates) * values  # type: ignore[no-any-return]


def _routing_of_copies(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 copies all tokens for each expert, and zeroes the copies that were not chosen."""
    owners = torch.arange(layer.num_experts, device=x.device)[:, None]
    is_chosen = x.reshape(layer.num_experts, -1, x.shape[1]).any(2)
    return owners.where(is_chosen, layer.num_experts).view(-1, 1), x.new_ones(x.shape[0], 1)


def _bias(layer: Any, name: str) -> Tensor | None:
    return getattr(layer, f"{name}_bias") if getattr(layer, "has_bias", False) else None


def _as_matrix(layer: Any, weight: Tensor) -> Tensor:
    return (weight.mT if getattr(layer, "is_transposed", True) else weight).flatten(0, 1)


def _as_weight(layer: Any, matrix: Tensor) -> Tensor:
    stack = matrix.unflatten(0, (layer.num_experts, -1))
    return stack.mT if getattr(layer, "is_transposed", True) else stack  # type: ignore[no-any-return]


class _Mixture(Module):
    _cpu_input: InputScheme | None
    _cuda_input: InputScheme | None
    num_experts: int

    def forward(
        self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None
    ) -> Tensor:
        """Sums the results of each token's chosen experts. The index `num_experts` is no expert."""
        scheme = self._cuda_input if hidden_states.is_cuda else self._cpu_input
        has_norm = getattr(self, "has_post_expert_norm", False)
        first, last = weight_names(self)
        if top_k_index is None:
            top_k_index, top_k_weights = _routing_of_copies(self, hidden_states)
        experts, weights = top_k_index, top_k_weights
        if has_norm or _bias(self, last) is not None:
            weights = weights.masked_fill(experts == self.num_experts, 0)
            experts = experts.clamp(max=self.num_experts - 1)

        def layer(name: str, x: Tensor) -> Tensor:
            result, bias = self._product(name, x, top_k_index, scheme), _bias(self, name)
            return result if bias is None else result + bias[experts]

        rows = _activated(self, layer(first, hidden_states[:, None]).flatten(0, 1))
        results = layer(last, rows.reshape(*experts.shape, rows.shape[1]))
        if has_norm:
            normed = self._apply_post_expert_norm(results.flatten(0, 1), experts.flatten())  # type: ignore[operator]
            results = normed.reshape_as(results)
        mixed: Tensor = (results * weights[..., None]).sum(1)
        return mixed.to(hidden_states.dtype)

    def _product(self, name: str, x: Tensor, choices: Tensor, scheme: InputScheme | None) -> Tensor:
        """Multiplies as csrc/torch/ops/experts.h describes."""
        raise NotImplementedError


@published_as("torchq.nn.Experts")
class Experts(QuantizedLayer, _Mixture):
    """A base of the classes that `torchq.quantize_model` gives to transformers' stacked experts.

    A token reads the weights of its own experts alone.

    Examples:
        >>> from transformers import MixtralConfig, MixtralModel
        >>> sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
        >>> model = torchq.quantize_model(MixtralModel(MixtralConfig(**sizes)))
        >>> isinstance(model.layers[0].mlp.experts, torchq.nn.Experts)
        True
    """

    def _structure(self) -> dict[str, Any]:
        return {"experts": self.num_experts}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise made_in_place(self)

    def __getattr__(self, name: str) -> Any:
        if name in ("gate_up_proj", "up_proj", "down_proj") and hasattr(self, f"{name}_matrix"):
            return read_only(_as_weight(self, getattr(self, f"{name}_matrix").forward()))
        return super().__getattr__(name)

    def _product(self, name: str, x: Tensor, choices: Tensor, scheme: InputScheme | None) -> Tensor:
        weights = getattr(self, f"{name}_matrix")._operands()
        result: Tensor = torch.ops.torchq._expert_linear.default(
            x, choices, *weights, self.num_experts, *fields_of(scheme)
        )
        return result


@published_as("torchq.nn.qat.Experts")
class PreparedExperts(FakeQuantizedLayer, _Mixture):
    """Stacked experts that train with rounded weights."""

    def _rounded_weight(self, name: str) -> Tensor:
        quantizer = getattr(self, f"{name}_quantizer")
        return _as_weight(self, quantizer(_as_matrix(self, self._unrounded(name))))

    def _product(self, name: str, x: Tensor, choices: Tensor, scheme: InputScheme | None) -> Tensor:
        matrix = getattr(self, f"{name}_quantizer")(_as_matrix(self, self._unrounded(name)))
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=self.num_experts + 1)
        rows = x.expand(-1, choices.shape[1], -1).flatten(0, 1)[order]
        *groups, unrouted = rows.split(counts.tolist())
        results = [
            linear(rounded_input(group, scheme, None), weight)
            for group, weight in zip(groups, matrix.chunk(self.num_experts), strict=True)
        ]
        outputs = results[0].shape[1]
        results.append(results[0].new_zeros(len(unrouted), outputs))
        return torch.cat(results)[order.argsort()].view(*choices.shape, outputs)


class ExpertsKind(LayerKind):
    quantized_class = Experts
    prepared_class = PreparedExperts
    rounds_inputs = calibrates_with_weights = is_positionwise = takes_every_qtype = True
    takes_static_scales = has_onnx_form = False

    def covers(self, layer_class: type) -> bool:
        """Knows a float class by what `use_experts_implementation` adds to it, and wraps in it."""
        wraps = (hasattr(vars(layer_class).get(n), "__wrapped__") for n in ("__init__", "forward"))
        return (
            (hasattr(layer_class, "_apply_gate") and all(wraps))
            or (layer_class.__module__, layer_class.__name__) == _LLAMA_4
            or layer_class in (Experts, PreparedExperts)
        )

    def base_of(self, layer: Module) -> type[Module]:
        return next(filter(self.covers, self.float_class_of(layer).__mro__))

    def float_class_of(self, layer: Module) -> type[Module]:
        return own_class_of(layer) or type(layer)

    def class_for(self, layer: Module, ours: type[Module]) -> type[Module]:
        return combined(self.float_class_of(layer), ours, ours_first=True)

    def obstacle(self, layer: Any) -> str | None:
        if type(layer).forward is not self.base_of(layer).forward:
            return "it has its own forward"
        if getattr(layer, "_is_expert_parallel", False):
            return "it is sharded"
        shapes: list[Any] = [
            getattr(getattr(layer, name, None), "shape", ()) for name in weight_names(layer)
        ]
        if any(len(shape) != 3 or shape[0] != getattr(layer, "num_experts", 0) for shape in shapes):
            return "its weights are not stacked as transformers' experts usually are"
        return None

    def weight_names(self, layer: Any) -> list[str]:
        return weight_names(layer)

    def parameter_order(self, layer: Any) -> list[str]:
        return [name + ending for name in weight_names(layer) for ending in ("", "_bias")]

    def as_matrix(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return _as_matrix(layer, weight)

    def as_weight(self, layer: Any, name: str, matrix: Tensor) -> Tensor:
        return _as_weight(layer, matrix)

    def suit_to_onnx(self, layer: Any) -> None:
        """Chooses the one implementation of transformers' whose ops ONNX has."""
        if hasattr(layer, "config"):
            layer.config = copy.deepcopy(layer.config)
            layer.config._experts_implementation = "batched_mm"

    def bands(self, layer: Any) -> int:
        return int(layer.num_experts)

    def rows_by_band(self, layer: Any, name: str, call: Call) -> Iterator[tuple[int, Tensor]]:
        """Scales each row by its routing weight, as its error is scaled in the layer's result."""
        x, first = call.input, weight_names(layer)[0]
        choices, weights = call.argument(1, "top_k_index"), call.argument(2, "top_k_weights")
        if choices is None:
            choices, weights = _routing_of_copies(layer, x)
        bias = _bias(layer, first)
        for expert in range(layer.num_experts):
            tokens, places = torch.where(choices == expert)
            rows = x[tokens]
            if name != first:
                weight = _as_matrix(layer, getattr(layer, first)[expert, None])
                rows = linear(rows, weight, None if bias is None else bias[expert])
                rows = _activated(layer, rows)
            yield expert, rows * weights[tokens, places, None]
