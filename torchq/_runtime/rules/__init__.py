"""The ops that the engine runs. Importing this registers a rule for each with `lowering.RULES`."""

from torchq._runtime.rules import (
    attention,
    elementwise,
    images,
    layers,
    products,
    reductions,
    shaping,
    state,
    tokens,
)

__all__ = [
    "attention",
    "elementwise",
    "images",
    "layers",
    "products",
    "reductions",
    "shaping",
    "state",
    "tokens",
]
