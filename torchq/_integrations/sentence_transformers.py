"""Lets sentence-transformers save its own modules, such as `Dense`. Importing this does so.

Their files have no place for a scheme, so they get the values that the codes stand for.
"""

import copy
import functools
from typing import Any

from sentence_transformers.base.modules import Module
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from torchq._models.dequantize_model import dequantize_model
from torchq._models.slots import quantized_layers


def _save_decoded(owner: type, method: str) -> None:
    own = getattr(owner, method)

    @functools.wraps(own)
    def save(module: Any, *args: Any, **kwargs: Any) -> Any:
        decoded = dequantize_model(copy.deepcopy(module)) if quantized_layers(module) else module
        return own(decoded, *args, **kwargs)

    setattr(owner, method, save)


_save_decoded(Module, "save_torch_weights")
_save_decoded(StaticEmbedding, "save")
