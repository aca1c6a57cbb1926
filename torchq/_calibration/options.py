"""The caller's choices of data and of size, checked."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real

import torch

from torchq._calibration.batches import Batch, listed
from torchq._recipes import Weights


@dataclass(frozen=True)
class FormatLimits:
    """What a file format can hold, for `max_bytes` to choose from.

    Attributes:
        narrow, widest: The choices for a matrix. A table's widest is the recipe's own.
        extra_bytes: A bound on what the file takes beyond a torchq checkpoint of the same model.
        has_all_buffers: Whether it also holds those that a state dict leaves out.
    """

    narrow: tuple[Weights, ...]
    widest: Weights
    extra_bytes: int = 0
    has_all_buffers: bool = False


# All of these have integer kernels.
CHECKPOINT = FormatLimits(
    narrow=tuple(
        Weights(f"uint{bits}", size, offsets=True, scale_dtype=torch.float16, search=True)
        for bits in range(2, 7)
        for size in (32, 64, 128)
    ),
    widest=Weights("int8"),
    has_all_buffers=True,
)
PRETRAINED = replace(CHECKPOINT, has_all_buffers=False)


@dataclass(frozen=True)
class CalibrationOptions:
    """If it `has_batches` but lists none, they are to be made for the model."""

    has_batches: bool
    batches: list[Batch]
    max_bytes: int | None
    example: Batch | None
    container: FormatLimits = CHECKPOINT

    @staticmethod
    def of(
        calibration: Iterable[Batch] | str | None, max_bytes: object, example: Batch | None
    ) -> "CalibrationOptions":
        if isinstance(calibration, str) and calibration != "auto":
            raise TypeError(
                f"torchq: calibration must be an iterable of batches or 'auto', but got the str "
                f"{calibration[:40]!r}; a text must be tokenized first"
            )
        is_number = isinstance(max_bytes, Real) and not isinstance(max_bytes, bool)
        if max_bytes is not None and not (is_number and 0 < max_bytes < 1 << 63):  # type: ignore[operator]
            raise ValueError(f"torchq: max_bytes must be a positive number, but got {max_bytes!r}")
        makes_own = isinstance(calibration, str) or (calibration is None and max_bytes is not None)
        if example is not None and not makes_own:
            raise ValueError("torchq: an example serves only calibration='auto'")
        is_given = calibration is not None and not makes_own
        return CalibrationOptions(
            has_batches=is_given or makes_own,
            batches=listed(calibration, "calibration") if is_given else [],  # type: ignore[arg-type]
            max_bytes=None if max_bytes is None else int(max_bytes),  # type: ignore[call-overload]
            example=None if example is None else listed([example], "example")[0],
        )

    def record(self) -> dict[str, object]:
        source = f"{len(self.batches)} batches" if self.batches else "auto"
        fields = {"calibration": source if self.has_batches else None, "max_bytes": self.max_bytes}
        return {name: value for name, value in fields.items() if value is not None}
