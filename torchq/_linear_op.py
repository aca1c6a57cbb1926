"""The one call from Python to the linear kernels, and the scheme of their input."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchq._library import native

# TorchScript knows no Sequence.
if TYPE_CHECKING:
    BlockSize = Sequence[int] | None
else:
    BlockSize = list[int] | None


class InputScheme(NamedTuple):
    """How a product rounds its input. An input that stays floating has no scheme.

    This is to `torchq.Activations` what a `Scheme` is to `torchq.Weights`: the part
    of the request that still matters once the layer is built. TorchScript can hold it, and a
    checkpoint stores it as a list.
    """

    qtype: str
    block_size: int
    min_rows: int


# A convolution's input has one scale and one zero point for each image, or a calibrated pair.
IMAGE_SCHEME = InputScheme("uint8", -1, 0)


def fields_of(scheme: InputScheme | None) -> tuple[str | None, int, int]:
    """Returns the three arguments by which an op takes a scheme, or the lack of one."""
    if scheme is None:
        return None, -1, 0
    return scheme.qtype, scheme.block_size, scheme.min_rows


def describe_blocks(scheme: InputScheme) -> str:
    if scheme == IMAGE_SCHEME:
        return "per image"
    return "per row" if scheme.block_size == -1 else f"in blocks of {scheme.block_size}"


def _check_width(input: Tensor, columns: int) -> None:
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
        if not isinstance(input, Tensor) or torch.jit.is_tracing():
            return
    if input.dim() > 0 and input.size(-1) != columns:
        raise RuntimeError(
            f"torchq: the weights have {columns} columns, but the input has {input.size(-1)}"
        )


def linear(
    input: Tensor,
    parts: dict[str, Tensor | None],
    columns: int,
    qtype: str,
    axis: int | None,
    block_size: BlockSize,
    bias: Tensor | None = None,
    input_scheme: InputScheme | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """Computes ``input @ weights.T + bias`` with ``torch.ops.torchq.linear``.

    Args:
        parts: The weights' `codes`, `scale`, `zero_point`, `offset` and `tensor_scale`.
        columns: The width of the weights. The op can't check it, since a row's last byte may
            hold filler.
        input_scale: A calibrated scale, which is ignored without an `input_scheme`.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
        if not is_dynamo_compiling():
            # This skips torch.ops, whose overhead outweighs a small layer. It returns None where
            # that is unsafe, as it is for a tensor subclass.
            direct: Tensor | None = native.linear(
                input, parts, columns, qtype, axis, block_size, bias, input_scheme, input_scale
            )
            if direct is not None:
                return direct
    _check_width(input, columns)
    codes, scale = parts["codes"], parts["scale"]
    assert codes is not None and scale is not None
    output: Tensor = torch.ops.torchq.linear(
        input,
        codes,
        scale,
        zero_point=parts["zero_point"],
        qtype=qtype,
        axis=axis,
        block_size=block_size,
        bias=bias,
        offset=parts["offset"],
        tensor_scale=parts["tensor_scale"],
        input_qtype=None if input_scheme is None else input_scheme.qtype,
        input_block_size=-1 if input_scheme is None else input_scheme.block_size,
        input_scale=None if input_scheme is None else input_scale,
        input_min_rows=0 if input_scheme is None else input_scheme.min_rows,
    )
    return output
