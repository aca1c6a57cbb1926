"""QTensor and Quantizer. They share a module because each of them makes the other."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchq import _qtypes
from torchq._qtypes import QTypeLike
from torchq._tensor import arguments, creation, dispatch, functions, k_quants, saving, shaping
from torchq._tensor.base import QTensorBase
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import BlockSize, Scheme
from torchq._tensor.stored import Stored
from torchq._torch_internals import DisableTorchFunctionSubclass, default_collate_fn_map


class QTensor(QTensorBase):
    """A read-only floating tensor that stores only codes and their parameters.

    `torchq.quantize` and `torchq.from_codes` make one. Any torch op on it means that op
    on ``dequantize()``.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([0.5, -1.0, 3.5]), qtype="int4")
        >>> qt.int_repr(), qt.scale, qt + 1
        (tensor([ 1, -2,  7], dtype=torch.int8), tensor(0.5000), tensor([1.5000, 0.0000, 4.5000]))
    """

    @property
    def qtype(self) -> str:
        """The name of the codes' type, such as "int4"."""
        return self._stored.scheme.qtype

    @property
    def scale(self) -> Tensor:
        """One scale for each block."""
        scale, qtype = self._block_parameters.scale, self._stored.qtype
        return scale.view(qtype.scale_dtype) if qtype.block else scale

    @property
    def tensor_scale(self) -> Tensor | None:
        """A scale that multiplies the others: nvfp4's one, or a rotated type's for each column."""
        return self._block_parameters.tensor_scale

    @property
    def zero_point(self) -> Tensor:
        """The zero points, in the scale's shape and the dtype of ``int_repr()``."""
        scale, zero_point, *_ = self._stored.parameters
        if zero_point is None:
            zero_point = scale.new_zeros((), dtype=self._stored.qtype.storage)
        return self._as_codes(zero_point).expand(scale.shape)

    @property
    def offset(self) -> Tensor | None:
        """The real-valued offsets in the scale's shape, or None if there are none."""
        scale, _, offset, _ = self._block_parameters
        return None if offset is None else offset.expand(scale.shape)

    @property
    def codes(self) -> Tensor:
        """The stored codes, not a copy. Below 8 bits they are packed along the last dimension."""
        return self._as_codes(shaping.in_rows(self._stored).codes)

    @property
    def quantizer(self) -> "Quantizer":
        """A Quantizer with this tensor's scheme and a copy of its parameters."""
        self._require_separate_blocks("a Quantizer")
        qtype, axis, block_size = self._stored.scheme
        parameters = self._stored.parameters.map(torch.clone)._asdict()
        parameters["scale"] = parameters["scale"].view(self.scale.dtype)
        return Quantizer(qtype=qtype, axis=axis, block_size=block_size, **parameters)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of the codes and parameters."""
        parts = self._stored.parts.values()
        return sum(min(part.nbytes, part.untyped_storage().nbytes()) for part in parts)

    def int_repr(self) -> Tensor:
        """Returns a copy of the codes, one for each element."""
        stored = self._stored
        return self._as_codes(self._codes.clone()) if stored.packed_dim is None else stored.unpack()

    def qscheme(self) -> Any:
        """Returns `per_tensor_affine` or one of the two per-channel schemes, as torch does."""
        self._require_separate_blocks("qscheme()")
        scheme = self._stored.scheme
        if scheme.block_size is not None:
            self._refuse("qscheme", "per tensor or per channel")
        if scheme.axis is None:
            return _qtypes.per_tensor_affine
        if self.offset is None:
            return _qtypes.per_channel_affine
        return _qtypes.per_channel_affine_float_qparams

    def q_scale(self) -> float:
        """Returns the scale of a tensor that is quantized per tensor, as a number."""
        self._require_per_tensor("q_scale")
        return float(self.scale) * (1 if self.tensor_scale is None else float(self.tensor_scale))

    def q_zero_point(self) -> int:
        """Returns the zero point of a tensor that is quantized per tensor, as a number."""
        self._require_per_tensor("q_zero_point")
        if self.offset is not None:
            self._refuse("q_zero_point", "without an offset")
        return int(self.zero_point)

    def q_per_channel_axis(self) -> int:
        """Returns the dimension along which each index has its own scale."""
        return self._channel_axis("q_per_channel_axis")

    def q_per_channel_scales(self) -> Tensor:
        """Returns a copy of each channel's scale."""
        self._channel_axis("q_per_channel_scales")
        return self.scale.to(torch.float64 if self.offset is None else torch.float32, copy=True)

    def q_per_channel_zero_points(self) -> Tensor:
        """Returns each channel's zero point. Offsets are given as fractional zero points."""
        self._channel_axis("q_per_channel_zero_points")
        offset = self.offset
        return self.zero_point.long() if offset is None else -offset.float() / self.scale.float()

    def copy_(self, other: Tensor, non_blocking: bool = False) -> "QTensor":
        """Copies another QTensor's codes and scheme. Plain values must fit its `quantizer`."""
        if not isinstance(other, QTensor):
            values = torch.as_tensor(other).to(self.device, self.dtype).expand(self.shape)
            other = self.quantizer.quantize(values)
            is_writable = self._cell.owner is None
            if is_writable and not (values.is_meta or torch.compiler.is_compiling()):
                _refuse_clipping(values.detach(), other.detach())
        Tensor.copy_(self, other, non_blocking)
        return self

    def share_memory_(self) -> "QTensor":
        """Moves the codes and their parameters to shared memory."""
        self._stored.map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        """Returns whether the codes and their parameters are all in shared memory."""
        return all(part.is_shared() for part in self._stored.parts.values())

    def __repr__(self) -> str:  # type: ignore[override]
        values = repr(self._stored.decode()).removeprefix("tensor(")[:-1].replace("\n ", "\n  ")
        details = [str(self._stored.scheme)]
        for name, parameter in {**self._stored.parameters._asdict(), "scale": self.scale}.items():
            if type(parameter) is Tensor and not parameter.ndim and not parameter.is_meta:
                details.append(f"{name}={parameter.item():g}")
        details += ["requires_grad=True"] * self.requires_grad
        separator = ",\n        " if "\n" in values else ", "
        return f"QTensor({values}{separator}{', '.join(details)})"

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        dispatch.refuse_write(self, "item assignment")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = saving.state_of(self._stored)
        return _rebuild_qtensor, (state, self.requires_grad, self._attributes())

    def __deepcopy__(self, memo: dict[int, Any]) -> "QTensor":
        if not self.is_leaf:
            raise RuntimeError("torchq: only a leaf QTensor can be deep-copied; use .detach()")
        twin = memo[id(self)] = QTensor(Cell(self._stored.map(torch.clone)))
        twin.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        stored = self._stored
        return [f"_{name}" for name in stored.parts], (
            *stored.scheme,
            stored.dtype,
            stored.packed_dim,
        )

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, size: Sequence[int], strides: Sequence[int]
    ) -> "QTensor":
        *scheme, dtype, packed_dim = context
        parameters = Parameters(
            parts["_scale"], *(parts.get(f"_{n}") for n in Parameters._fields[1:])
        )
        stored = Stored(
            parts["_codes"], parameters, Scheme(*scheme), tuple(size), dtype, packed_dim
        )
        return QTensor(Cell(stored), strides)

    def __coerce_tangent_metadata__(self) -> Tensor:
        """Tells torch.compile that the gradient of a QTensor result is a plain tensor."""
        tangent: Tensor = self._codes.new_empty_strided(self.shape, self.stride(), dtype=self.dtype)
        # The caller goes on to ask for its parts, as it would of any subclass.
        vars(tangent)["__tensor_flatten__"] = lambda: ([], None)
        return tangent

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with DisableTorchFunctionSubclass():
            return functions.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with DisableTorchFunctionSubclass():
            return dispatch.dispatch(cls, func, args, kwargs or {})

    # Tracers find the parts by these names.
    _codes = property(lambda self: self._cell.stored.codes)
    _scale = property(lambda self: self._cell.stored.parameters.scale)
    _zero_point = property(lambda self: self._cell.stored.parameters.zero_point)
    _offset = property(lambda self: self._cell.stored.parameters.offset)
    _tensor_scale = property(lambda self: self._cell.stored.parameters.tensor_scale)

    def _as_codes(self, bits: Tensor) -> Tensor:
        float8 = self._stored.qtype.float8
        return bits if float8 is None else bits.view(float8)

    def _attributes(self) -> dict[str, Any]:
        """Returns the attributes that other code has set, such as the mark of an nn.Parameter."""
        return {name: value for name, value in vars(self).items() if name != "_cell"}

    @property
    def _block_parameters(self) -> Parameters:
        return k_quants.expanded(self._stored.parameters, self._stored.qtype)

    def _require_per_tensor(self, accessor: str) -> None:
        if not self._stored.scheme.per_tensor:
            self._refuse(accessor, "per tensor")

    def _require_separate_blocks(self, wanted: str) -> None:
        if self._stored.qtype.is_for_matrices:
            raise RuntimeError(
                f"torchq: {wanted} can't describe {self.qtype}, whose blocks depend on one "
                "another; use .dequantize()"
            )

    def _channel_axis(self, accessor: str) -> int:
        self._require_separate_blocks(f"{accessor}()")
        if self._stored.scheme.axis is None:
            self._refuse(accessor, "per channel")
        return self._stored.scheme.axis % self.ndim

    def _refuse(self, accessor: str, needed: str) -> NoReturn:
        raise RuntimeError(
            f"torchq: {accessor}() needs a tensor quantized {needed}, but this one has "
            f"{self._stored.scheme}; use .scale, .zero_point and .offset"
        )


class Quantizer:
    """Holds a scheme and its parameters, to quantize any number of tensors in the same way.

    Args:
        scale: The size of one step, for each block.
        zero_point: As for `torchq.quantize`.
        qtype: As for `torchq.quantize`.
        axis: As for `torchq.quantize`.
        block_size: As for `torchq.quantize`.
        offset: As for `torchq.quantize`.
        scale_dtype: As for `torchq.quantize`.
        tensor_scale: As for `torchq.quantize`.

    Examples:
        >>> first = torchq.quantize(torch.tensor([-127.0, 3.0]))
        >>> first.quantizer.quantize(torch.tensor([2.4, 500.0])).int_repr()
        tensor([  2, 127], dtype=torch.int8)
    """

    def __init__(
        self,
        scale: Tensor | float,
        zero_point: Tensor | int | None = None,
        qtype: QTypeLike = "int8",
        *,
        axis: int | None = None,
        block_size: BlockSize = None,
        offset: Tensor | float | None = None,
        scale_dtype: torch.dtype | None = None,
        tensor_scale: Tensor | float | None = None,
    ) -> None:
        self.scale = scale
        self.zero_point = zero_point
        self.qtype, self.axis, self.block_size = Scheme.of(qtype, axis, block_size)
        self.offset = offset
        self.scale_dtype = scale_dtype
        self.tensor_scale = tensor_scale

    def quantize(self, x: Tensor, *, stochastic: bool = False) -> QTensor:
        """Quantizes x as `torchq.quantize` does with this quantizer's arguments."""
        scheme = arguments.scheme_for("x", x, self.scale, self.qtype, self.axis, self.block_size)
        given = arguments.parameters_for(
            scheme, self.scale, self.zero_point, self.offset, self.tensor_scale, self.scale_dtype
        )
        return creation.quantize(
            QTensor,
            x,
            scheme,
            given,
            symmetric=True,
            scale_dtype=self.scale_dtype,
            stochastic=stochastic,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("scale") is None:
            raise ValueError("torchq: a saved Quantizer is damaged: it has no scale")
        vars(self).update(state)

    def __repr__(self) -> str:
        names = ("scale", "zero_point", "offset", "tensor_scale")
        given = (f"{name}={value}" for name in names if (value := getattr(self, name)) is not None)
        scheme = Scheme(self.qtype, self.axis, self.block_size)
        return f"Quantizer({', '.join(given)}, {scheme})"


def _refuse_clipping(values: Tensor, rounded: Any) -> None:
    """Raises if clipping loses clearly more than rounding does. A searched range clips a little."""
    greatest = torch.full_like(values, torch.finfo(values.dtype).max)
    low, high = (rounded.quantizer.quantize(end).dequantize() for end in (-greatest, greatest))
    inside = values.clamp(low, high).double()
    clipped, lost = ((each - inside).norm() for each in (values, rounded.dequantize()))
    if clipped > 2 * lost + 0.01 * inside.norm():
        raise ValueError(
            "torchq: these values are outside the QTensor's range, and copy_ would clip them. Copy "
            "torchq.quantize(values, ...) for a new range, or qt.quantizer.quantize(values) to clip"
        )


def _rebuild_qtensor(state: dict[str, Any], requires_grad: bool, attributes: Any) -> QTensor:
    tensor = QTensor(Cell(saving.restore(state)))
    vars(tensor).update(attributes, _cell=tensor._cell)
    tensor.requires_grad_(requires_grad)
    return tensor


# Saved files name these by module, so their modules must stay the same wherever the code moves.
QTensor.__module__ = Quantizer.__module__ = _rebuild_qtensor.__module__ = "torchq"
torch.serialization.add_safe_globals([_rebuild_qtensor])

creation.define_operator(QTensor)

# By default, a DataLoader's worker would stack QTensors into a floating tensor.
default_collate_fn_map[QTensor] = lambda batch, collate_fn_map: torch.stack(batch)
