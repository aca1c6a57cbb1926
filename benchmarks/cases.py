"""What the CPU's and the GPU's benchmarks share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import Contenders


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    peers: Contenders
    bytes_per_element: float


def learnable(name: str, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Case:
    """fake_quantize per channel, forward and backward, with gradients for all three operands."""
    leaves = [operand.detach().requires_grad_() for operand in (x, scale, zero_point)]
    grad = torch.randn_like(x)

    def step(forward: Callable[..., Tensor], *scheme: object) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward(*leaves, *scheme), leaves, grad)

    theirs = step(torch._fake_quantize_learnable_per_channel_affine, axis, -128, 127)
    peers = {"torch": theirs} if x.dtype == torch.float32 else {}
    return Case(
        name, step(torch.ops.torchq.fake_quantize, "int8", axis), peers, 5 * x.element_size()
    )


def relatives_of_quantize(x: Tensor) -> Iterator[Case]:
    """Ops that no other library has. Their peer is our plain op that moves the same bytes."""
    ops = torch.ops.torchq
    scale, low, high = (x.new_tensor(value) for value in (0.02, -3, 3))
    codes, sums, step = ops.quantize(x, scale), (x * 20000).int(), scale / 400
    quantize = {"quantize": partial(ops.quantize, x, scale)}
    yield Case("requantize int32", partial(ops.requantize, sums, step, None, scale), quantize, 5)
    for qtype in ("uint8", "int8"):
        over_range = partial(ops.quantize_range, x, low, high, qtype)
        yield Case(f"quantize_range {qtype}", over_range, quantize, 5)
    dequantize = {"dequantize": partial(ops.dequantize, codes, scale)}
    yield Case("dequantize_range", partial(ops.dequantize_range, codes, low, high), dequantize, 5)
