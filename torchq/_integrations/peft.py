"""Makes sure that whatever PEFT is asked to train does train, on a quantized model too.

PEFT has no hook for a quantizer that it doesn't know, and may be imported after the model is
quantized. But it attaches its wrappers as submodules, which torch lets us watch.
"""

import warnings
from typing import Any

from torch.nn import Module, ModuleDict

from torchq._models import adapters
from torchq._models.dequantizing import dequantize_layers
from torchq._models.slots import quantized_layers
from torchq.nn._kinds import kind_of
from torchq.nn._layers import QuantizedLayer

# In these a wrapper keeps whole copies of its layer, and trains their parameters.
_HOLDERS_OF_COPIES = "modules_to_save", "ln_tuning_layers"


class FloatingCopies(ModuleDict):
    """Decodes each copy of a layer that is put in it. Pickled models name this class."""

    def add_module(self, name: str, module: Module | None) -> None:
        if module is not None and quantized_layers(module):
            dequantize_layers(module, requires_grad=False)
        super().add_module(name, module)


def on_submodule_added(parent: Module, name: str, child: Any) -> None:
    """Is called by torch just before any module is given a submodule."""
    if name in _HOLDERS_OF_COPIES and adapters.is_wrapper(parent):
        _watch_copies(parent, child)
    if name == "base_layer" and _needs_a_float_layer(parent, child):
        warnings.warn(
            f"torchq: PEFT's {type(parent).__name__} adapter needs a float layer, so the "
            f"{type(child).__name__} that it wraps is no longer quantized",
            stacklevel=2,
        )
        dequantize_layers(child, requires_grad=False)
    is_adapted = name == "model" and hasattr(type(parent), "inject_adapter")
    if is_adapted and getattr(child, "quantization_method", None) == "torchq":
        # It was there for prepare_model_for_kbit_training. Adapters take it to mean bitsandbytes.
        vars(child).pop("is_loaded_in_8bit", None)


def _watch_copies(wrapper: Module, holder: Module) -> None:
    """Has new copies of the wrapper's layer decoded, for as long as that layer is quantized."""
    if type(holder) in (ModuleDict, FloatingCopies):
        holder.__class__ = FloatingCopies if quantized_layers(wrapper) else ModuleDict


def _needs_a_float_layer(wrapper: Module, layer: Module) -> bool:
    if not isinstance(layer, QuantizedLayer):
        return False
    names = getattr(type(wrapper), "adapter_layer_names", ())
    # LoRA builds its factors for a convolution by calling the layer's own class.
    copies_the_class = "lora_A" in names and hasattr(layer, "kernel_size")
    # This one trains rows of the weight, and rewrites the whole table in each call.
    return copies_the_class or "trainable_tokens_delta" in names


class PeftListener:
    def model_will_change(self, model: Module) -> None:
        """Has nothing to check."""

    def model_changed(self, model: Module) -> None:
        """Brings the wrappers that are already there up to date with their layers."""
        for wrapper in adapters.wrappers(model):
            for name, child in wrapper.named_children():
                if name in _HOLDERS_OF_COPIES:
                    _watch_copies(wrapper, child)
            # PEFT takes this kind for an nn.Linear while it is quantized, and would merge wrongly.
            kind = kind_of(adapters.unwrapped(wrapper))
            if "fan_in_fan_out" in vars(wrapper) and kind and kind.name == "TransposedLinear":
                wrapper.fan_in_fan_out = True
