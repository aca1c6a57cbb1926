"""What the CPU's and the GPU's benchmarks share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import torchq
from benchmarks.ops import peers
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
    rivals = {"torch": theirs} if x.dtype == torch.float32 else {}
    return Case(
        name, step(torch.ops.torchq.fake_quantize, "int8", axis), rivals, 5 * x.element_size()
    )


def formats(x: Tensor) -> Iterator[Case]:
    """The types that aren't integers. Decoding is timed beside our int4 in groups of 32."""
    ops, size, scale = torch.ops.torchq, x.element_size(), x.new_tensor(0.01, dtype=torch.float32)
    yield Case(
        "float8 quantize",
        partial(ops.quantize, x, scale, None, "float8_e4m3fn"),
        {"torch.compile": peers.compiled(peers.float8, x, scale)},
        size + 1,
    )
    int4 = {"int4": torchq.quantize(x, qtype="int4", block_size=32).dequantize}
    for qtype in ("nf4", "mxfp8", "mxfp4", "nvfp4"):
        quantize = partial(
            torchq.quantize, x, qtype=qtype, block_size=64 if qtype == "nf4" else None
        )
        moved = size + quantize().nbytes / x.numel()
        yield Case(f"{qtype} quantize", quantize, peers.quantizers(x, qtype), moved)
        if qtype == "mxfp8":
            op = partial(ops.quantize_blocks, x, qtype)
            yield Case("mxfp8 quantize_blocks", op, peers.quantizers(x, qtype), moved)
        if qtype == "nvfp4":
            one_pass = partial(quantize, tensor_scale=quantize().tensor_scale)
            yield Case(
                "nvfp4 quantize, given tensor_scale", one_pass, {"choosing it": quantize}, moved
            )
        yield Case(f"{qtype} dequantize", quantize().dequantize, int4, moved)
    nearest = {"nearest": partial(ops.quantize, x, scale)}
    yield Case("stochastic int8", partial(ops.quantize_stochastic, x, scale), nearest, size + 1)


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
