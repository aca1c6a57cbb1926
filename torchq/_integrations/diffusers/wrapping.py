"""Wraps the methods for which diffusers' quantizers have no hook. Importing this does so."""

import functools
import inspect
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.loaders import lora_base, lora_pipeline, peft
from diffusers.models.modeling_utils import ModelMixin
from torch.nn import Module

from torchq import nn
from torchq._integrations.config import METHOD
from torchq._integrations.diffusers.quantizer import TorchQConfig, _Quantizer
from torchq._models import adapters, offloading
from torchq._models.slots import quantized_layers
from torchq._storage.manifest import contents

_SETTING = "quantization_config"


class _Saver(_Quantizer):
    def __init__(self, model: Any) -> None:
        super().__init__(TorchQConfig.from_dict({}))
        self._model = model

    def get_state_dict_and_metadata(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return contents(self._model, state_dict)


def _save_as_the_layers_are() -> None:
    """A model's layers may have been quantized or made floating in any way since it was loaded."""
    own = ModelMixin.save_pretrained

    @functools.wraps(own)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        config = dict(getattr(model, "config", {}))
        setting = config.pop(_SETTING, None)
        is_ours = isinstance(setting, dict) and setting.get("quant_method") == METHOD
        is_quantized = any(isinstance(each, nn.Matrix | nn.Folded) for each in model.modules())
        if not (is_ours or is_quantized):
            return own(model, *args, **kwargs)
        given = inspect.signature(own).bind(model, *args, **kwargs).arguments
        if is_quantized and (
            given.get("use_flashpack") or not given.get("safe_serialization", True)
        ):
            raise ValueError("torchq: a quantized model can be saved only as safetensors")
        if is_quantized and setting and not is_ours:
            raise ValueError("torchq: another library has quantized this model too")
        if is_quantized and any(adapters.wrappers(model)):
            raise ValueError(
                "torchq: a quantized model with an adapter wouldn't load again; unload the "
                "adapter, and save that with save_lora_adapter"
            )
        state, marks = vars(model), {_SETTING: {"quant_method": METHOD}} if is_quantized else {}
        before = {name: state[name] for name in ("_internal_dict", "hf_quantizer") if name in state}
        state["_internal_dict"] = FrozenDict(config | marks)
        state["hf_quantizer"] = _Saver(model) if is_quantized else None
        try:
            with offloading.reading_whole(model, "cpu"):
                return own(model, *args, **kwargs)
        finally:
            del state["hf_quantizer"]
            state.update(before)

    ModelMixin.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]


def _show_weights_to_flux() -> None:
    """Its loader of adapters looks for each layer's weight in the state dict, for its shape."""
    loader: Any = lora_pipeline.FluxLoraLoaderMixin
    own = loader._maybe_expand_lora_state_dict.__func__

    def add_weights(model: Any, state: dict[str, Any], *_: Any) -> None:
        layers = quantized_layers(model).items()
        state.update(
            {f"{n}.weight": each.weight for n, each in layers if isinstance(each, nn.Linear)}
        )

    @functools.wraps(own)
    def expand(cls: Any, transformer: Any, lora_state_dict: Any) -> Any:
        with transformer.register_state_dict_post_hook(add_weights):
            return own(cls, transformer, lora_state_dict)

    loader._maybe_expand_lora_state_dict = classmethod(expand)


def _refuse_merging(owner: Any) -> None:
    """diffusers would fail at the first quantized layer, with the layers before it merged."""
    own = owner.fuse_lora

    @functools.wraps(own)
    def fuse_lora(self: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [self] if isinstance(self, Module) else self.components.values()
        wrappers = (
            w for each in parts if isinstance(each, Module) for w in adapters.wrappers(each)
        )
        if any(map(quantized_layers, wrappers)):
            raise ValueError(
                "torchq: an adapter can't be merged into quantized weights; leave it as it is, or "
                "call fuse_lora before you quantize"
            )
        return own(self, *args, **kwargs)

    owner.fuse_lora = fuse_lora


_save_as_the_layers_are()
_refuse_merging(peft.PeftAdapterMixin)
_refuse_merging(lora_base.LoraBaseMixin)
_show_weights_to_flux()
