"""Makes batches for a model whose caller has no data."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import Batch
from torchq._models.modules import BATCH_NORMS
from torchq._torch_internals import tree_leaves, tree_map_only

# There are batches enough for this many samples and this many elements, up to a limit.
_SAMPLES, _ELEMENTS, _MOST_BATCHES = 32, 1 << 20, 64
# A channel needs this many values in a batch for its mean and its spread to be known.
_FEWEST_VALUES = 16


class UnknownInputError(ValueError):
    """Says that a model's batches can't be made without an example."""

    def __init__(
        self,
        cause: str,
    ) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"torchq: {self.cause}; pass real batches as calibration, or example=batch for noise "
            "like that batch"
        )

    @staticmethod
    def of(model: Module) -> "UnknownInputError":
        return UnknownInputError(f"auto can't tell what a {type(model).__name__} takes")


# Each is given a model and an example, and returns no batches if it doesn't know the model.
BATCH_MAKERS: list[Callable[[Module, Batch | None, torch.Generator], list[Batch]]] = []


def synthetic_batches(model: Module, example: Batch | None) -> list[Batch]:
    """Always gives the same batches, and leaves torch's own random numbers as they were."""
    random = torch.Generator().manual_seed(0)
    for make_batches in BATCH_MAKERS:
        if batches := make_batches(model, example, random):
            return batches
    if example is None:
        raise UnknownInputError.of(model)
    return batches_like(example, random)


@contextmanager
def explaining_synthetic_failures(model: Module) -> Iterator[None]:
    """Says what to pass if the model fails on batches that were made for it, as any model may."""
    try:
        yield
    except UnknownInputError:
        raise
    except Exception as error:
        raise UnknownInputError(
            f"this {type(model).__name__} failed on the batches that were made for it "
            f"({error!r:.200})"
        ) from error


@contextmanager
def matching_batch_norms(model: Module) -> Iterator[None]:
    """Gives each batch norm's input the mean and the spread that it had in training.

    Noise would leave some channels near zero and saturate others, as real data doesn't.
    """

    def match(norm: Any, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if not args or output.numel() < _FEWEST_VALUES * output.shape[1]:
            return None
        x, shape = args[0].float(), (-1, *[1] * (output.ndim - 2))
        variance, mean = torch.var_mean(
            x.detach(), [0, *range(2, x.ndim)], correction=0, keepdim=True
        )
        gain = (norm.running_var.view(shape) / variance).sqrt().where(variance > 1e-20, 0)
        moved = (x.detach() - mean) * gain + norm.running_mean.view(shape)
        if x.requires_grad:
            # Real data meets no such gain, so gradients don't either.
            moved = moved + (x - x.detach())
        return norm.forward(moved.to(args[0].dtype))  # type: ignore[no-any-return]

    with ExitStack() as stack:
        for norm in model.modules():
            variance: Any = getattr(norm, "running_var", None)
            if isinstance(norm, BATCH_NORMS) and variance is not None and not variance.is_meta:
                stack.enter_context(norm.register_forward_hook(match))
        yield


def batches_like(
    example: Batch, random: torch.Generator, *, keeps_integers: bool = False
) -> list[Batch]:
    example = dict(example) if isinstance(example, Mapping) else example
    tensors = [x for x in tree_leaves(example) if isinstance(x, Tensor) and x.numel()]
    if not tensors:
        raise ValueError("torchq: example has no tensor with any elements")
    largest = max(tensors, key=Tensor.numel)
    count = max(_SAMPLES / math.prod(largest.shape[:1]), _ELEMENTS / largest.numel())

    def draw(x: Tensor) -> Tensor:
        return x if keeps_integers and not x.is_floating_point() else _noise_like(x, random)

    return [
        tree_map_only(Tensor, draw, example) for _ in range(min(math.ceil(count), _MOST_BATCHES))
    ]


def _noise_like(example: Tensor, random: torch.Generator) -> Tensor:
    """Keeps a tensor that may be a mask, or may hold offsets, positions or lengths."""
    is_real = example.is_floating_point()
    if example.is_complex() or example.layout != torch.strided or not example.numel():
        return example
    low, high = (end.item() for end in (example + 0).aminmax())
    has_two_values = bool(((example == low) | (example == high)).all())
    if is_real and (low == high or not has_two_values) and math.isfinite(high - low):
        if low == high == 1 and example.ndim == 2:
            return example
        spread = float(example.double().std(correction=0)) or 1.0
        return (_pink_noise(example.shape, random) * spread + float(example.double().mean())).to(
            example
        )
    steps = example.long().diff() if example.ndim else example
    if is_real or has_two_values or (steps >= 0).all() or (steps <= 0).all():
        return example
    drawn = torch.randint(int(low), int(high) + 1, example.shape, generator=random, device="cpu")
    return drawn.to(example)


def _pink_noise(shape: torch.Size, random: torch.Generator) -> Tensor:
    """Gives images and videos as much detail at each scale, as real ones have."""
    noise = torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")
    if len(shape) < 4:
        return noise
    # An image's colours go together.
    if shape[1] == 3:
        noise += 2 * noise.mean(1, keepdim=True) * 3**0.5
    dims = tuple(range(2, len(shape)))
    grids = torch.meshgrid(
        *(torch.fft.fftfreq(shape[d], device="cpu") for d in dims), indexing="ij"
    )
    frequencies = torch.stack(grids).norm(dim=0).clamp(min=1 / max(shape[2:]))
    smooth: Tensor = torch.fft.ifftn(torch.fft.fftn(noise, dim=dims) / frequencies, dim=dims).real
    return smooth / smooth.square().mean().sqrt()
