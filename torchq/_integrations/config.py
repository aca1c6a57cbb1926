"""What the `quantization_config`s of transformers and diffusers have in common."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from torchq._calibration.batches import Batch
from torchq._calibration.options import CalibrationOptions
from torchq._models.selection import Overrides, Selector, as_selectors
from torchq._recipes import Recipe
from torchq.nn._layers import published_as

METHOD = "torchq"
RECORD = "quantized_with"


@published_as("torchq.transformers._Request")
class _Request:
    """Holds the arguments, whose batches and functions a config's deep copies must share."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments

    def __deepcopy__(self, memo: object) -> "_Request":
        return self


class Config:
    """Takes the arguments of `quantize_model`. It saves none, since files describe themselves."""

    _method: Any = METHOD
    _record: dict[str, Any] | None = None

    def __init__(
        self,
        recipe: Recipe | str = "int8",
        *,
        calibration: Iterable[Batch | Literal["auto"]] | Literal["auto"] | None = None,
        max_bytes: int | None = None,
        example: Batch | None = None,
        skip: Iterable[Selector] | Selector = (),
        overrides: Overrides | None = None,
        journal: str | os.PathLike[str] | None = None,
    ) -> None:
        self.quant_method: Any = self._method
        options = CalibrationOptions.of(calibration, max_bytes, example)
        self._request = _Request(
            recipe=Recipe.of(recipe),
            calibration=options.batches + ["auto"] * options.makes_batches or None,
            max_bytes=max_bytes,
            example=example,
            skip=as_selectors(skip),
            overrides=overrides,
            journal=journal,
        )

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        arguments = {name: value for name, value in config_dict.items() if name != "quant_method"}
        record = arguments.pop(RECORD, None)
        config = cls(**arguments)
        config._record = record
        if not arguments:
            config._request.arguments.clear()
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD} | ({RECORD: self._record} if self._record else {})
