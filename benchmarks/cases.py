"""What the CPU's and the GPU's benchmarks share."""

from collections.abc import Callable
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
