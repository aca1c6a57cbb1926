"""The object through which transformers loads, saves and dequantizes a torchq model."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantizer

from torchq._integrations.config import METHOD
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.device_map import DeviceMap
from torchq._integrations.transformers.foreign_files import refuse_codes
from torchq._integrations.transformers.from_checkpoint import SavedLoading
from torchq._integrations.transformers.from_float import FloatLoading
from torchq._integrations.transformers.from_foreign import ForeignLoading
from torchq._integrations.transformers.prequantized import RebuiltLoading
from torchq._models import offloading
from torchq._models.dequantize_model import dequantize_model
from torchq._models.dtype_anchor import ANCHOR, Anchor
from torchq._models.listeners import notify_model_changed
from torchq._models.modules import joined
from torchq._models.parent_modules import adjust_parents
from torchq._models.slots import quantized_layers, slots_of
from torchq._storage.manifest import contents
from torchq.nn._layers import published_as


class _SingleKey(dict[str, str]):
    """Metadata that takes no more keys, since safetensors would write them in a random order."""

    def __setitem__(self, key: str, value: str) -> None:
        """Drops transformers' "format", which only the readers of float checkpoints look for."""


@register_quantizer(METHOD)
@published_as("torchq.transformers._Quantizer")
class _Quantizer(HfQuantizer):
    quantization_config: TorchQConfig
    # This is set only while `from_pretrained` runs.
    _loading: FloatLoading | RebuiltLoading | None = None

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        # transformers reads the dtype from a parameter, and the model may soon have no other.
        model.add_module(ANCHOR, Anchor(torch.empty(0, dtype=model.dtype, device="cpu")))
        request = self.quantization_config._request.arguments
        if self.pre_quantized:
            self._loading = SavedLoading(model, kwargs.get("checkpoint_files"))
        elif "source" in request:
            self._loading = ForeignLoading(model, request.pop("source"))
        elif request:
            refuse_codes(kwargs.get("checkpoint_files") or ())
            self._loading = FloatLoading(model, request)
        else:
            raise ValueError(
                "torchq: a quantized model's config has no recipe, so it can't quantize another; "
                "pass a new one, such as TorchQConfig('int4')"
            )
        self.validate_environment(device_map=kwargs.get("device_map"))

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """Takes note of the `device_map`. transformers passes one that it has planned only here."""
        devices = kwargs.get("device_map")
        if self._loading is not None and not isinstance(devices, str):
            if devices and len(devices) > 1:
                devices.pop(ANCHOR, None)
            self._loading.use_device_map(DeviceMap(devices))

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Lets transformers plan a `device_map` by the quantized sizes."""
        if isinstance(self._loading, FloatLoading):
            return self._loading.element_size(param_name, param)
        return param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._loading, FloatLoading) and self._loading.wants(param_name)

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        assert loading is not None
        delattr(model, ANCHOR)
        loading.finish(model)
        adjust_parents(model)
        notify_model_changed(model)
        if isinstance(loading, FloatLoading) and not quantized_layers(model):
            warnings.warn(
                "torchq: found no layer to quantize; torchq.report(model) says why", stacklevel=4
            )
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        if internals.saves_only_adapters(model):
            return None, {}
        with offloading.reading_whole(model, "cpu"):
            state = model.state_dict()
            for name in internals.unsaved_keys(model):
                state.pop(name, None)
            tensors, fields = contents(model, state)
        metadata = _SingleKey(fields)
        # Where this package was not imported, transformers would go on with random weights. It
        # does stop at a weight of the wrong shape.
        for name, layer in quantized_layers(model).items():
            guard = joined(name, slots_of(layer)[0].name)
            return tensors | {guard: torch.empty(0, device="cpu")}, metadata
        return tensors, metadata

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Serves ``model.dequantize()``, which casts the model only if it is given a dtype."""
        if dtype is not None and offloading.is_in_use(model):
            raise ValueError("torchq: accelerate can't cast an offloaded model; give no dtype")
        dequantize_model(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Adapters and float layers can train beside the quantized ones."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True
