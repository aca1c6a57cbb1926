"""Keeps a model's own record of how it is quantized in step with its layers."""

import functools
import importlib
from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from torchq import nn
from torchq._integrations.config import METHOD, RECORD
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.quantizer import _Quantizer
from torchq._migrations import trainable_layers
from torchq._models import adapters, offloading
from torchq._models.dtype_anchor import ANCHOR, Anchor
from torchq._storage import checksums


def refuse_other_methods(model: Module) -> None:
    """Raises if another library has quantized the model, since a config can name only one."""
    for each in _pretrained_models(model):
        if (method := _method_of(each)) not in (None, METHOD):
            raise ValueError(
                f"torchq: {method} has already quantized this {type(each).__name__}; load the "
                "float model, or call its dequantize() first"
            )


def update_marks(model: Module) -> None:
    """Marks each of the models in this one as quantized by torchq, or as floating, as it now is."""
    models = [each for each in _pretrained_models(model) if _method_of(each) in (None, METHOD)]
    for each in models:
        if hasattr(each, ANCHOR):
            delattr(each, ANCHOR)
    # Only a torchq checkpoint can describe these.
    ours = [m for m in models if any(isinstance(x, nn.Matrix | nn.Folded) for x in m.modules())]
    # An inner model may share its config with the outer one, whose mark must be the one to last.
    for each in models:
        if each not in ours and _method_of(each) == METHOD:
            _unmark(each)
        elif each not in ours and internals.was_quantized(each):
            # PEFT's wrappers may have hidden a tie when the model became floating.
            internals.update_ties(each)
    for each in ours:
        _mark(each)


def keep_record(model: Module, record: dict[str, Any]) -> None:
    for each in _pretrained_models(model):
        if _method_of(each) == METHOD:
            each.config.quantization_config._record = record


def _wrap_methods() -> None:
    """Wraps the two methods of every model for which transformers' quantizers have no hook.

    A part of a model can't reach the whole, so if only a part was changed, the whole finds that
    out as it is saved. That must come before its config is written.
    """
    methods: Any = PreTrainedModel
    save = methods.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        update_marks(self)
        if internals.was_quantized(self):
            # This ties offloaded weights again, or transformers would save one tensor twice.
            offloading.index(self)
        if _method_of(self) == METHOD and not internals.saves_only_adapters(self):
            _check_is_own_state(self, args[2] if args[2:] else kwargs.get("state_dict"))
        return save(self, *args, **kwargs)

    def read_adapter(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module("peft").load_peft_weights(*args, **kwargs)

    methods.save_pretrained = save_pretrained
    methods.load_adapter = trainable_layers.for_transformers(methods.load_adapter, read_adapter)


def _check_is_own_state(model: Module, given: dict[str, Any] | None) -> None:
    """transformers would ignore the given state, as it does for any quantized model."""
    own = model.state_dict() if given else {}
    for name, tensor in (given or {}).items():
        if type(own.get(name)) is not Tensor or tensor.is_meta or own[name].is_meta:
            continue
        if checksums.of_tensor(name, tensor) != checksums.of_tensor(name, own[name]):
            raise ValueError(
                "torchq: save_pretrained writes a quantized model's own tensors, but the "
                f"state_dict has another {name!r}; load it into the model first"
            )


def _pretrained_models(model: Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def _method_of(model: Any) -> str | None:
    method = vars(model).get("quantization_method")
    return None if method is None else str(getattr(method, "value", method))


def _mark(model: Any) -> None:
    """Leaves the model as ``from_pretrained`` leaves one that it has quantized."""
    if not isinstance(getattr(model.config, "quantization_config", None), TorchQConfig):
        # Other models may have been built from the same config.
        copies: dict[int, Any] = {}
        for module in model.modules():
            if isinstance(vars(module).get("config"), PreTrainedConfig):
                module.config = deepcopy(module.config, copies)
    record = getattr(getattr(model.config, "quantization_config", None), "_record", None)
    model.config.quantization_config = TorchQConfig.from_dict({RECORD: record})
    model.hf_quantizer = _Quantizer(model.config.quantization_config)
    model.is_quantized, model.quantization_method = True, METHOD
    internals.record_as_quantized(model)
    for each in _pretrained_models(model):
        internals.update_ties(each)
    # PEFT's prepare_model_for_kbit_training turns checkpointing on only for a model with this
    # flag. accelerate would refuse an offloaded model that had it.
    is_offloaded = {"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values())
    if not is_offloaded and not any(adapters.wrappers(model)):
        model.is_loaded_in_8bit = True
    # transformers loops over the parameters for the dtype.
    matrix = next((inner for inner in model.modules() if isinstance(inner, nn.Matrix)), None)
    if matrix is not None and next(model.named_parameters(), None) is None:
        model.add_module(ANCHOR, Anchor(matrix.dtype_marker.clone()))


def _unmark(model: Any) -> None:
    for name in ("hf_quantizer", "quantization_method", "is_loaded_in_8bit"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    model.is_quantized = False
    internals.record_as_floating(model)
    internals.update_ties(model)


_wrap_methods()
internals.warn_if_outdated()
internals.let_quantized_models_load_heads()
