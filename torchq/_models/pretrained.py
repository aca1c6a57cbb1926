"""The one place where models look up to the transformers integration."""

import sys

from torch.nn import Module

from torchq._models.layers import QUANTIZED


def tell_transformers(model: Module) -> None:
    """Without this, `save_pretrained` would write a folder that reloads with random weights."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return
    for module in model.modules():
        if isinstance(module, modeling.PreTrainedModel) and any(
            isinstance(layer, QUANTIZED) for layer in module.modules()
        ):
            from torchq.transformers import _mark_quantized

            _mark_quantized(module)
