"""Makes sure that whatever PEFT is asked to train does train, on a quantized model too.

PEFT has no hook for a quantizer that it doesn't know, and may be imported after the model is
quantized. But it attaches its wrappers as submodules, which torch lets us watch. Nothing here
changes PEFT, or a model, until PEFT is given a quantized one.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module, ModuleDict, Parameter

from torchq import nn
from torchq._migrations import trainable_layers
from torchq._models import adapters
from torchq._models.dequantize_model import dequantize_layers, sharing_layers
from torchq._models.slots import quantized_layers, slots_of
from torchq._models.swapping import place_parameters, quantized_weights_of
from torchq._torch_internals import parameter_table
from torchq.nn._kinds import kind_of
from torchq.nn._layers import QuantizedLayer

# In these a wrapper keeps whole copies of its layer, and trains their parameters.
_HOLDERS_OF_COPIES = "modules_to_save", "ln_tuning_layers"
# With any of these options, PEFT adapts a table and the head that is tied to it together.
_OPTIONS_FOR_TIES = "ensure_weight_tying", "trainable_token_indices", "token_indices"
# The config of the adapter that PEFT is adding.
_config: ContextVar[Any] = ContextVar("config", default=None)


class FloatingCopies(ModuleDict):
    """Decodes each copy of a layer that is put in it. Pickled models name this class."""

    def add_module(self, name: str, module: Module | None) -> None:
        if module is not None and (layers := quantized_layers(module).values()):
            stored = {s: w for layer in layers for s, w in quantized_weights_of(layer).items()}
            dequantize_layers(module, requires_grad=False)
            trainable_layers.expect_codes_like(stored)
        super().add_module(name, module)


def update_adapters(model: Module) -> None:
    """Brings the adapters that are already there up to date with their layers."""
    if any(map(_is_pefts, model.modules())):
        _wrap_peft()
    for wrapper in adapters.wrappers(model):
        for name, child in wrapper.named_children():
            if name in _HOLDERS_OF_COPIES:
                _watch_copies(wrapper, child)
        # PEFT takes this kind for an nn.Linear while it is quantized, and would merge wrongly.
        kind = kind_of(adapters.unwrapped(wrapper))
        if "fan_in_fan_out" in vars(wrapper) and kind and kind.name == "TransposedLinear":
            wrapper.fan_in_fan_out = True


def on_submodule_added(parent: Module, name: str, child: Any) -> Module | None:
    """Is called by torch just before any module is given a submodule, and may return another."""
    if not _is_pefts(parent):
        return None
    if not _wrap_peft.cache_info().currsize and child is not None and quantized_layers(child):
        _wrap_peft()
    if name in _HOLDERS_OF_COPIES and adapters.is_wrapper(parent):
        _watch_copies(parent, child)
    elif name == "base_layer" and _needs_a_float_layer(parent, child):
        _make_floating(child, [child], f"PEFT's {type(parent).__name__} adapter")
    elif name == "base_layer" and isinstance(child, nn.TransposedLinear):
        # PEFT has just taken it for an nn.Linear, and the wrapper is about to read this.
        if hasattr(_config.get(), "fan_in_fan_out"):
            _config.get().fan_in_fan_out = True
    elif name == "base_model" and _learns_prompts(parent) and quantized_layers(child):
        _finish_preparing(child)
        # This makes torch call us when PEFT assigns the table, even if it assigns None.
        parent.register_module("word_embeddings", None)
    elif name == "word_embeddings" and _learns_prompts(parent):
        # PEFT looks for the table among the parameters, where a quantized one is not.
        model: Any = dict(parent.named_children()).get("base_model")
        table = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
        return table if isinstance(table, QuantizedLayer) else None
    return None


def _is_pefts(module: Module) -> bool:
    if "peft" not in sys.modules:
        return False
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _learns_prompts(module: Module) -> bool:
    """Reads a private name of PEFT, since its configs are not in place yet when this is asked."""
    return isinstance(module, sys.modules["peft"].PeftModel) and bool(module._is_prompt_learning)


def _watch_copies(wrapper: Module, holder: Module) -> None:
    """Has new copies of the wrapper's layer decoded, for as long as that layer is quantized."""
    if type(holder) in (ModuleDict, FloatingCopies):
        holder.__class__ = FloatingCopies if quantized_layers(wrapper) else ModuleDict


@functools.cache
def _wrap_peft() -> None:
    """Shows us each adapter's config before PEFT acts on it. PEFT can't register a quantizer."""
    base = sys.modules["peft.tuners.tuners_utils"].BaseTuner
    inject = base.inject_adapter

    @functools.wraps(inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if not quantized_layers(model):
            return inject(self, model, adapter_name, *args, **kwargs)
        _finish_preparing(model)
        config = self.peft_config[adapter_name]
        if any(getattr(config, option, None) for option in _OPTIONS_FOR_TIES):
            _make_tied_table_floating(model)
        with _showing_weights(model), warnings.catch_warnings(), ExitStack() as stack:
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to True")
            stack.callback(_config.reset, _config.set(config))
            result = inject(self, model, adapter_name, *args, **kwargs)
        _check_can_train(model, adapter_name)
        return result

    base.inject_adapter = inject_adapter
    loader: Any = sys.modules["peft.peft_model"]
    loader.set_peft_model_state_dict = trainable_layers.for_peft(loader.set_peft_model_state_dict)


def _check_can_train(model: Module, adapter_name: str) -> None:
    """Raises if PEFT has kept a quantized copy to train, in a place that we don't know of."""
    for wrapper in adapters.wrappers(model):
        for name in wrapper.adapter_layer_names:
            own = getattr(getattr(wrapper, name, None), adapter_name, None)
            if isinstance(own, Module) and quantized_layers(own):
                raise RuntimeError(
                    f"torchq: PEFT's {type(wrapper).__name__} would train a quantized layer in "
                    f"{name!r}; `skip` that layer when you quantize"
                )


@contextmanager
def _showing_weights(model: Module) -> Iterator[None]:
    """Gives layers such as experts empty parameters, since PEFT finds those by their weights.

    If it wraps one, that layer is decoded, and its real weights take the places of these.
    """
    layers = quantized_layers(model).values()
    slots = [slot for layer in layers for slot in slots_of(layer) if slot.name != "weight"]
    for slot in slots:
        empty = Parameter(slot.matrix.dtype_marker, requires_grad=False)
        place_parameters(slot.layer, {slot.name: empty})
    try:
        yield
    finally:
        for slot in (slot for slot in slots if isinstance(slot.layer, QuantizedLayer)):
            del parameter_table(slot.layer)[slot.name]


def _finish_preparing(model: Module) -> None:
    """Completes the work of prepare_model_for_kbit_training, if that has been called."""
    if getattr(model, "quantization_method", None) == "torchq":
        # The flag was there for that function. Adapters take it to mean bitsandbytes' layers.
        vars(model).pop("is_loaded_in_8bit", None)
    # It widens every parameter to float32, and what the matrices decode to must follow.
    if {parameter.dtype for _, parameter in model.named_parameters()} == {torch.float32}:
        for matrix in (module for module in model.modules() if isinstance(module, nn.Matrix)):
            matrix.float()


def _make_tied_table_floating(model: Any) -> None:
    """PEFT finds ties by their parameters, so it would adapt a quantized table but not its head."""
    if hasattr(model, "get_input_embeddings"):
        table = adapters.unwrapped(model.get_input_embeddings())
        for layers in sharing_layers(model):
            if table in layers and len(layers) > 1:
                _make_floating(model, layers, "An adapter on a table and its tied head")


def _needs_a_float_layer(wrapper: Module, layer: Module) -> bool:
    if not isinstance(layer, QuantizedLayer):
        return False
    names = getattr(type(wrapper), "adapter_layer_names", ())
    # LoRA builds its factors for a convolution by calling the layer's own class.
    copies_the_class = "lora_A" in names and hasattr(layer, "kernel_size")
    # These put a sum in the place of the weight in each call.
    writes = "trainable_tokens_delta" in names or type(wrapper).__name__ == "ParamWrapper"
    return copies_the_class or writes


def _make_floating(model: Module, layers: list[Module], adapter: str) -> None:
    warnings.warn(
        f"torchq: {adapter} needs float weights, so the {type(layers[0]).__name__} that it wraps "
        "is no longer quantized",
        stacklevel=3,
    )
    dequantize_layers(model, requires_grad=False, groups=[layers])
