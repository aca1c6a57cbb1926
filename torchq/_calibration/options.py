"""The caller's choices of data and of size, checked."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchq._calibration.batches import Batch, listed
from torchq._recipes import Weights


class Cost(NamedTuple):
    """What one way to store a matrix costs, beside its weights' errors.

    Attributes:
        size: Its bytes in the file.
        times: What the file's reader takes over it, in each kind of work.
        input_block: That reader rounds its inputs to 8 bits, in blocks of this length.
    """

    size: int
    times: tuple[float, ...]
    input_block: int


@dataclass(frozen=True)
class FormatLimits:
    """What a file format can hold, for `max_bytes` to choose from.

    Attributes:
        narrow, widest: The choices for a matrix. A table's widest is the recipe's own.
        extra_bytes: A bound on what the file takes beyond a torchq checkpoint of the same model.
        has_all_buffers: Whether it also holds those that a state dict leaves out.
        costs: For some matrices, by label, the choices that take the place of those.
        usual: For some matrices, by label, the weights that take the place of the recipe's.
        surplus: If it is given, calibration shares out anew what those take, less this.
    """

    narrow: tuple[Weights, ...]
    widest: Weights
    extra_bytes: int = 0
    has_all_buffers: bool = False
    costs: Mapping[str, Mapping[Weights, Cost]] = field(default_factory=dict)
    usual: Mapping[str, Weights] = field(default_factory=dict)
    surplus: int | None = None

    @property
    def input_blocks(self) -> list[int]:
        return sorted({cost.input_block for own in self.costs.values() for cost in own.values()})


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
    """With `makes_batches`, more are to be made for the model, beside any that it lists."""

    makes_batches: bool
    batches: list[Batch]
    max_bytes: int | None
    example: Batch | None
    container: FormatLimits = CHECKPOINT
    journal: Path | None = None

    @property
    def has_batches(self) -> bool:
        return self.makes_batches or bool(self.batches)

    @staticmethod
    def of(
        calibration: Iterable[Batch | str] | str | None,
        max_bytes: object,
        example: Batch | None,
        journal: str | os.PathLike[str] | None = None,
    ) -> "CalibrationOptions":
        if isinstance(calibration, str) and calibration != "auto":
            raise TypeError(
                f"torchq: calibration must be an iterable of batches or 'auto', but got the str "
                f"{calibration[:40]!r}; a text must be tokenized first"
            )
        is_number = isinstance(max_bytes, Real) and not isinstance(max_bytes, bool)
        if max_bytes is not None and not (is_number and 0 < max_bytes < 1 << 63):  # type: ignore[operator]
            raise ValueError(f"torchq: max_bytes must be a positive number, but got {max_bytes!r}")
        given: Any = ["auto"] if calibration is None and max_bytes is not None else calibration
        given = ["auto"] if isinstance(given, str) else given
        makes_batches = isinstance(given, list | tuple) and any(map(_is_auto, given))
        if makes_batches:
            given = [batch for batch in given if not _is_auto(batch)] or None
        if example is not None and not makes_batches:
            raise ValueError("torchq: an example serves only calibration='auto'")
        return CalibrationOptions(
            makes_batches=makes_batches,
            batches=[] if given is None else listed(given, "calibration"),
            max_bytes=None if max_bytes is None else int(max_bytes),  # type: ignore[call-overload]
            example=None if example is None else listed([example], "example")[0],
            journal=None if journal is None else Path(journal),
        )

    def record(self) -> dict[str, object]:
        sources = [f"{len(self.batches)} batches"] * bool(self.batches)
        sources += ["auto"] * self.makes_batches
        fields = {"calibration": " and ".join(sources) or None, "max_bytes": self.max_bytes}
        return {name: value for name, value in fields.items() if value is not None}


def _is_auto(item: object) -> bool:
    return isinstance(item, str) and item == "auto"
