"""The quantized tensor."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchq._qtypes import find_qtype
from torchq._tensor import codec
from torchq._tensor.codec import Parts
from torchq._tensor.quantizer import Quantizer
from torchq._tensor.scheme import Scheme

aten = torch.ops.aten


class QTensor(Tensor):
    """A read-only floating tensor that stores only codes and their parameters.

    :func:`torchq.quantize` makes one. Any torch op on it means that op on ``dequantize()``.
    """

    _parts: Parts
    _scheme: Scheme

    @staticmethod
    def __new__(
        cls: type["QTensor"], parts: Parts, scheme: Scheme, size: Sequence[int], dtype: torch.dtype
    ) -> "QTensor":
        strides = None if find_qtype(scheme.qtype).packed else parts.codes.stride()
        self = Tensor._make_wrapper_subclass(
            cls, size, strides, dtype=dtype, device=parts.codes.device
        )
        self._parts = parts
        self._scheme = scheme
        return self

    @property
    def qtype(self) -> str:
        return self._scheme.qtype

    @property
    def scale(self) -> Tensor:
        """One scale for each block."""
        return self._parts.scale

    @property
    def zero_point(self) -> Tensor:
        """The zero points, in the scale's shape and the dtype of ``int_repr()``."""
        _, scale, zero_point = self._parts
        if zero_point is None:
            zero_point = scale.new_zeros((), dtype=find_qtype(self.qtype).storage)
        if zero_point.shape == scale.shape:
            return zero_point
        return zero_point.reshape(()).expand(scale.shape)

    @property
    def quantizer(self) -> Quantizer:
        qtype, axis, block_size = self._scheme
        _, scale, zero_point = self._parts
        return Quantizer(scale, zero_point, qtype, axis=axis, block_size=block_size)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of the codes and parameters."""
        return self._parts.nbytes

    def dequantize(self) -> Tensor:
        """The values ``(code - zero_point) * scale``, as a plain tensor."""
        if self.requires_grad and torch.is_grad_enabled():
            values: Tensor = _Dequantize.apply(self)
            return values
        return self._decode()

    def int_repr(self) -> Tensor:
        """A copy of the codes, one for each element."""
        return codec.unpacked_codes(self._parts, self._scheme, self.shape)

    def qscheme(self) -> torch.qscheme:
        if self._scheme.block_size is not None:
            self._refuse("qscheme", "per tensor or per channel")
        return torch.per_tensor_affine if self._scheme.axis is None else torch.per_channel_affine

    def q_scale(self) -> float:
        self._require_per_tensor("q_scale")
        return float(self.scale)

    def q_zero_point(self) -> int:
        self._require_per_tensor("q_zero_point")
        return int(self.zero_point)

    def q_per_channel_axis(self) -> int:
        return self._channel_axis("q_per_channel_axis")

    def q_per_channel_scales(self) -> Tensor:
        self._channel_axis("q_per_channel_scales")
        return self.scale.to(torch.float64, copy=True)

    def q_per_channel_zero_points(self) -> Tensor:
        self._channel_axis("q_per_channel_zero_points")
        return self.zero_point.to(torch.int64)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"QTensor({self._decode()}, {self._scheme})"

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_write("item assignment")

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.detach.default:
            return QTensor(args[0]._parts, args[0]._scheme, args[0].shape, args[0].dtype)
        for index, argument in enumerate(func._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            if argument.is_write:
                tree_map_only(QTensor, lambda _: _refuse_write(str(func)), given)
        args, kwargs = tree_map_only(QTensor, QTensor._decode, (args, kwargs))
        return func(*args, **kwargs)

    def _decode(self) -> Tensor:
        return codec.decode(self._parts, self._scheme, self.shape, self.dtype)

    def _require_per_tensor(self, accessor: str) -> None:
        if self._scheme.axis is not None or self._scheme.block_size is not None:
            self._refuse(accessor, "per tensor")

    def _channel_axis(self, accessor: str) -> int:
        if self._scheme.axis is None:
            self._refuse(accessor, "per channel")
        return self._scheme.axis % self.ndim

    def _refuse(self, accessor: str, needed: str) -> NoReturn:
        raise RuntimeError(
            f"torchq: {accessor}() needs a tensor quantized {needed}, but this one has "
            f"{self._scheme}; use .scale and .zero_point"
        )


def _refuse_write(operation: str) -> NoReturn:
    raise RuntimeError(
        f"torchq: a QTensor is read-only, but {operation} writes to it; use .dequantize() first"
    )


class _Dequantize(torch.autograd.Function):
    """A QTensor already stands for its values, so their gradient is its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: QTensor) -> Tensor:
        return tensor._decode()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
