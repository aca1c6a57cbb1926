"""Compares a description with the model's own `forward`, since transformers changes its models."""

import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import DynamicCache

from torchq._integrations.transformers.decoder.blocks import Description, UnservedError
from torchq._integrations.transformers.decoder.cache import Pages
from torchq._integrations.transformers.internals import cache_argument
from torchq._library import native
from torchq._torch_internals import tree_map_only

_TOKENS = 7
# A last bit can move a rounded input by a whole step, so even the right kernels differ a little.
_TOLERANCE = 0.03


def check_description(decoder: Any, description: Description) -> None:
    """Gives each block the input that it had in the model, so that differences don't add up."""
    blocks = description.blocks_in_use(decoder.config)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        generator, shape = torch.Generator().manual_seed(0), (1, _TOKENS, description.channels)
        # Embeddings are about this small, so the first block's change to them is easy to see.
        x = 0.1 * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        try:
            states, result, cache = _ordinary_run(decoder, len(blocks), x)
        except Exception as error:  # A patched model can raise anything.
            raise UnservedError(f"it failed on a small input: {error!r}") from error
        positions = torch.arange(_TOKENS, device="cpu")[None]
        angles = description.angles(decoder, result, positions)
        _compare(description.first_state(decoder, x), states[0], "the input of the first block")
        for index, block in enumerate(blocks):
            given, expected = states[index], states[index + 1]
            hidden, pages = given.clone(), Pages(block, 1, code_bytes=2)
            kernels = native.Decoder([block], None, description.channels, 2)
            kernels.run(hidden, 0, [pages.reserve(_TOKENS)], angles, None)
            pages.length = _TOKENS
            keys, values = pages.read()
            _compare(keys, cache.layers[index].keys, f"the keys of block {index}")
            _compare(values, cache.layers[index].values, f"the values of block {index}")
            _compare(hidden, expected, f"the output of block {index}", start=given)
        hidden = states[-1].clone()
        kernels = native.Decoder([], description.last_norm, description.channels, 2)
        kernels.run(hidden, 0, [], [], None)
        _compare(hidden, result, "the output of the last norm")


class _WideRouters(TorchFunctionMode):
    """Lets a floating router of 16 bits take a float32 input, on this thread alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            args = tree_map_only(Tensor, Tensor.float, args)
        return func(*args, **kwargs or {})


def _ordinary_run(decoder: Any, count: int, embeddings: Tensor) -> tuple[list[Tensor], Tensor, Any]:
    """Returns the input of each block and of the last norm, the result, and the cache.

    The input is float32 for any model, because the noise of 16 bits could hide a mistake.
    """
    states: list[Tensor] = []
    thread, cache = threading.get_ident(), DynamicCache()

    def record(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            states.append(args[0] if args else kwargs["hidden_states"])

    with ExitStack() as hooks, _WideRouters():
        for module in (*decoder.layers[:count], decoder.norm):
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        output = type(decoder).forward(
            decoder, inputs_embeds=embeddings, use_cache=True, **{cache_argument(decoder): cache}
        )
    return states, output[0], cache


def _compare(found: Tensor, expected: Tensor, what: str, start: Tensor | float = 0) -> None:
    """Allows an error in proportion to the change from `start`, for most of the tokens."""
    if found.shape == expected.shape:
        allowed = _TOLERANCE * (expected - start).norm(dim=-1) + 1e-5 * expected.norm(dim=-1)
        if ((found - expected).norm(dim=-1) <= allowed).float().mean() > 0.7:
            return
    raise UnservedError(f"the kernels don't reproduce {what}")
