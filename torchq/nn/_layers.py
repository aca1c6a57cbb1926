"""What every quantized layer has in common, and what every layer that trains for it has."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq._linear_op import InputScheme
from torchq._tensor.base import FOR_A_MODEL
from torchq.nn._matrix import Matrix, keeping_dtype
from torchq.nn._state import DESCRIPTION, Loading, Migrating, describe, matches_description

Class = TypeVar("Class", bound=type)


class Attributes(NamedTuple):
    """The names under which a layer keeps what belongs to one of its weights."""

    matrix: str
    input_scale: str
    input_zero_point: str
    input_order: str
    weight_quantizer: str
    input_quantizer: str

    @property
    def of_a_quantized_layer(self) -> tuple[str, ...]:
        return self.matrix, self.input_scale, self.input_zero_point, self.input_order

    @staticmethod
    def of(weight_name: str) -> "Attributes":
        """`weight` has `matrix`, and a weight with any other name has `NAME_matrix`, and so on."""
        prefix = "" if weight_name == "weight" else f"{weight_name}_"
        return Attributes(
            matrix=f"{prefix}matrix",
            input_scale=f"{prefix}input_scale",
            input_zero_point=f"{prefix}input_zero_point",
            input_order=f"{prefix}input_order",
            weight_quantizer=f"{weight_name}_quantizer",
            input_quantizer=f"{prefix}input_quantizer",
        )


class QuantizedLayer(Migrating):
    """The base of the layers that hold a `Matrix` in the place of each float weight.

    One of a kind that rounds its inputs has the schemes `_cpu_input` and `_cuda_input`.
    """

    def _structure(self) -> dict[str, Any]:
        """Returns what, besides a matrix's size, decides which inputs and outputs it joins."""
        return {}

    def _descriptions(self, prefix: str) -> dict[str, dict[str, Any]]:
        """Returns what the layer adds to the description of each of its matrices."""
        # Even a layer with no filters says so, to be told from one with them.
        fields = {"kernel_size": None} | self._structure()
        for scheme in vars(self).get("_cpu_input"), vars(self).get("_cuda_input"):
            if scheme and getattr(self, "input_scale", None) is not None:
                fields["input_qtype"] = scheme.qtype
        names = (name for name, child in self.named_children() if isinstance(child, Matrix))
        return {f"{prefix}{name}.{DESCRIPTION}": fields for name in names}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, fields in self._descriptions(prefix).items():
            describe(destination, key, fields)

    def _accept_state(self, loading: Loading) -> bool:
        descriptions = self._descriptions(loading.prefix).items()
        return all(matches_description(loading, key, fields) for key, fields in descriptions)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a new value for a quantized weight, since the layer would never use it."""
        if not hasattr(self, Attributes.of(name).matrix):
            return super().__setattr__(name, value)
        # PEFT assigns a layer's weight back to it when it takes an adapter off.
        if not _has_same_values(value, getattr(self, name, None)):
            raise RuntimeError(f"torchq: a quantized layer's {name} is read-only. {FOR_A_MODEL}")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves and casts the layer, but keeps the calibrated scales in float32."""
        buffers = self.named_buffers(recurse=False)
        scales = {id(buffer) for name, buffer in buffers if name.endswith("input_scale")}

        def convert(tensor: Tensor) -> Tensor:
            return keeping_dtype(fn, tensor) if id(tensor) in scales else fn(tensor)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]


class PreparedLayer(Migrating):
    """The base of the layers that keep their float weights, and round them in each call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Declared here, because TorchScript would take a class's annotations for its attributes.
        self.weight: Any
        self.bias: Any
        self.weight_quantizer: Any
        self.input_quantizer: Any
        raise TypeError("torchq: to get a layer for training, give torch's to torchq.prepare_qat")


def rounded_input(x: Tensor, scheme: InputScheme | None, static: Tensor | None) -> Tensor:
    """Rounds a prepared layer's input as the converted layer will, with a gradient.

    Args:
        static: What the input's own quantizer made of x, if the input has a static range.
    """
    if scheme is None:
        return x
    if scheme.min_rows > 1 and x.numel() < scheme.min_rows * x.size(-1):
        return x
    if static is not None:
        return static
    # These arguments go by position, since keywords would add a sixth to a small layer's time.
    axis, blocks = None, [scheme.block_size]
    zero_point, has_offsets, seed, checks_scale = None, False, None, False
    scale = torch.ops.torchq.choose_qparams(x.detach(), scheme.qtype, axis, blocks)[0]
    # The leaf takes a scale that was chosen from a NaN, which the public op refuses.
    rounded: Tensor = torch.ops.torchq._fake_quantize(
        x, scale, zero_point, scheme.qtype, axis, blocks, has_offsets, seed, x.dtype, checks_scale
    )
    return rounded


def _has_same_values(given: Any, weight: Any) -> bool:
    if isinstance(given, Parameter) or not isinstance(given, Tensor) or weight is None:
        return False
    return given.device == weight.device and (given.is_meta or torch.equal(given, weight))


def change_class(layer: Module, new_class: type[Module]) -> None:
    """Changes the class in place, so that the layer's hooks and all references to it carry over."""
    # accelerate leaves the old class's method behind when it removes its hook.
    if getattr(vars(layer).get("forward"), "__func__", None) is type(layer).forward:
        del layer.forward
    layer.__class__ = new_class


def published_as(path: str) -> Callable[[Class], Class]:
    """Names a class by its public path, which is what pickles and TorchScript files then store."""

    def rename(cls: Class) -> Class:
        cls.__module__, _, cls.__name__ = path.rpartition(".")
        cls.__qualname__ = cls.__name__
        return cls

    return rename


def made_in_place(layer: object) -> TypeError:
    """Returns the error for calling the constructor of a layer that only a model's change makes."""
    name = type(layer).__name__
    return TypeError(f"torchq: to get a {name}, give torch's own to torchq.quantize_model")
