"""Cuts a long prompt short for tracing, which runs the model's own code."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torchq._graph.extensions import Call

# A graph takes sizes that happen to be equal for the same size, so this is unlike any other.
_KEPT_TOKENS = 37
_FEWEST_TOKENS = 256


def shortened(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """Returns the call for the start of a prompt, if each of its tensors has an item per token."""
    tokens = args[0] if args else kwargs.get("input_ids")
    if not (isinstance(module, PreTrainedModel) and isinstance(tokens, Tensor)):
        return None
    if tokens.ndim != 2 or tokens.is_floating_point():
        return None
    # A prompt that is longer than a window needs a mask, and so takes another path.
    window = getattr(module.config.get_text_config(), "sliding_window", None)
    kept = _KEPT_TOKENS + (window if type(window) is int and window <= tokens.shape[1] else 0)
    if tokens.shape[1] < max(_FEWEST_TOKENS, 2 * kept):
        return None
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(each.shape[-2:] != tokens.shape for each in tensors):
        return None

    def cut(value: Any) -> Any:
        return value[..., :kept].contiguous() if isinstance(value, Tensor) else value

    return tuple(map(cut, args)), {name: cut(value) for name, value in kwargs.items()}
