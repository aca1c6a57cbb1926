"""The `quantization_config` that asks `from_pretrained` for torchq."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchq._models.batches import Batch, listed
from torchq._models.selection import Overrides, Selector, as_selectors
from torchq._recipes import Recipe

METHOD = "torchq"


class _Request:
    """Holds the arguments, whose batches and functions a config's deep copies must share."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments

    def __deepcopy__(self, memo: object) -> "_Request":
        return self


@register_quantization_config(METHOD)
class TorchQConfig(QuantizationConfigMixin):
    """A `quantization_config` for ``from_pretrained``, with :func:`quantize_model`'s arguments.

    A saved config has the method's name alone, because the weights' file describes each layer.
    """

    def __init__(
        self,
        recipe: Recipe | str = "int8",
        *,
        calibration: Iterable[Batch] | None = None,
        skip: Iterable[Selector] | Selector = (),
        overrides: Overrides | None = None,
    ) -> None:
        self.quant_method: Any = METHOD
        self._request = _Request(
            recipe=Recipe.of(recipe),
            calibration=None if calibration is None else listed(calibration, "calibration"),
            skip=as_selectors(skip),
            overrides=overrides,
        )

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        arguments = {name: value for name, value in config_dict.items() if name != "quant_method"}
        config = cls(**arguments)
        if not arguments:
            config._request.arguments.clear()
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}
