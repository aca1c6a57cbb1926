"""The one place where models look up to the transformers integration."""

import functools
import sys
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn

ANCHOR = "_torchq_anchor"


class Anchor(Module):
    """transformers reads a model's device and dtype from a parameter, and none may be left."""

    def __init__(self, empty: Tensor) -> None:
        super().__init__()
        self.empty = Parameter(empty, requires_grad=False)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """It is not part of the state."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Nor is it missing."""


def tell_transformers(model: Module) -> None:
    """Without this, `save_pretrained` would write a folder that reloads with random weights."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return
    watch_saving(modeling.PreTrainedModel)
    for module in [m for m in model.modules() if isinstance(m, modeling.PreTrainedModel)]:
        matrix = next((each for each in module.modules() if isinstance(each, nn.Matrix)), None)
        if matrix is not None:
            from torchq.transformers import _mark_quantized

            module._modules.pop(ANCHOR, None)
            if next(module.parameters(), None) is None:
                module.add_module(ANCHOR, Anchor(matrix.decoded.clone()))
            _mark_quantized(module)


@functools.cache
def watch_saving(base: Any) -> None:
    """A part can't reach the model that holds it, and transformers has no hook before saving."""
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Module, *args: Any, **kwargs: Any) -> Any:
        tell_transformers(self)
        return save(self, *args, **kwargs)

    base.save_pretrained = save_pretrained
