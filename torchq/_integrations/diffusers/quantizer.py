"""The objects through which diffusers loads, saves and dequantizes a torchq model."""

from enum import Enum
from typing import Any

from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor

from torchq._integrations.config import METHOD, Config
from torchq._models.dequantize_model import dequantize_model
from torchq._quantize_model import quantize_model
from torchq._storage.checkpoint import load_files
from torchq.nn._layers import published_as


@published_as("torchq.diffusers._Method")
class _Method(str, Enum):
    TORCHQ = METHOD


@published_as("torchq.diffusers.TorchQConfig")
class TorchQConfig(Config, QuantizationConfigMixin):
    """A `quantization_config` that has diffusers' ``from_pretrained`` quantize a model as it loads.

    The work is done on the CPU, so only the quantized model has to fit on a `device_map`'s devices.

    Args:
        recipe: A preset's name, such as "int8" or "int4", or a `Recipe`.
        calibration: As for `torchq.quantize_model`.
        max_bytes: As for `torchq.quantize_model`.
        example: As for `torchq.quantize_model`.
        skip: As for `torchq.quantize_model`.
        overrides: As for `torchq.quantize_model`.
        journal: As for `torchq.quantize_model`.

    Examples:
        >>> from diffusers import AutoencoderKL
        >>> from torchq.diffusers import TorchQConfig
        >>> AutoencoderKL().save_pretrained("float-vae")
        >>> model = AutoencoderKL.from_pretrained("float-vae", quantization_config=TorchQConfig())
        >>> model.decoder.conv_out.weight.qtype
        'int8'
    """

    _method = _Method.TORCHQ
    to_diff_dict = Config.to_dict


@published_as("torchq.diffusers._Quantizer")
class _Quantizer(DiffusersQuantizer):
    """Serves one call of `from_pretrained`, and leaves the model as `quantize_model` does."""

    quantization_config: TorchQConfig
    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: TorchQConfig, **kwargs: Any) -> None:
        # `from_single_file` takes any file for a quantized one. Only a saved config has no recipe.
        if quantization_config._request.arguments:
            kwargs["pre_quantized"] = False
        super().__init__(quantization_config, **kwargs)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("torchq: a model of diffusers can't be loaded with layers on disk")

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        self._files, self._stored = checkpoint_files, set(loaded_keys)
        return [] if self.pre_quantized else loaded_keys

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if "state_dict" in kwargs:
            self._stored = set(kwargs["state_dict"])
        self._unread = set() if self.pre_quantized else model.state_dict().keys() & self._stored
        if self.pre_quantized:
            wide = set(kwargs["keep_in_fp32_modules"])
            for name, parameter in model.named_parameters():
                if wide.intersection(name.split(".")):
                    parameter.data = parameter.data.float()
            load_files(model, self._files, None)
        elif not self.quantization_config._request.arguments:
            raise ValueError("torchq: this config has no recipe; pass one such as TorchQConfig()")
        elif missing := [name for name, _ in model.named_parameters() if name not in self._stored]:
            raise ValueError(
                f"torchq: the files lack {len(missing)} of the model's weights, such as "
                f"{missing[0]!r}"
            )

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A torchq checkpoint has been read already."""
        return {} if self.pre_quantized else state_dict

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return [] if self.pre_quantized else missing_keys

    def check_if_quantized_param(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def create_quantized_param(
        self, model: Any, value: Tensor, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Leaves each tensor in its mapped file, and quantizes once the last has been read.

        No later hook comes before diffusers moves the model to its devices.
        """
        # Only loading needs accelerate, and saving must work without it.
        from accelerate.utils import set_module_tensor_to_device

        set_module_tensor_to_device(model, name, "cpu", value, value.dtype)
        self._unread.remove(name)
        if not self._unread:
            quantize_model(model.eval(), **self.quantization_config._request.arguments)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self._unread:
            raise ValueError("torchq: a model can't be quantized with offload_state_dict")
        # diffusers refuses to cast a model that has the flag, but these layers can be cast.
        del model.is_quantized
        # The model keeps this object, and needs none of its calibration batches.
        self.quantization_config = TorchQConfig.from_dict({})
        model.register_to_config(quantization_config=self.quantization_config.to_dict())

    def _dequantize(self, model: Any) -> Any:
        return dequantize_model(model)


auto.AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = TorchQConfig
