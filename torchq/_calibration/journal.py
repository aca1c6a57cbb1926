"""Keeps what a long calibration has finished in files, so that another run can go on from there."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from inspect import ismodule
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.options import CalibrationOptions
from torchq._memory import bytes_of
from torchq._models import offloading
from torchq._models.plan import Job
from torchq._torch_internals import buffer_table, parameter_table

T = TypeVar("T")
SUFFIX = ".torchq-journal"
# What a run finishes sooner than this is quicker done again than kept.
_LEAST_SECONDS = 20
# Entries are of use only to the code that wrote them.
_VERSION = 3


class Journal:
    """Has an entry for each piece of work. Those of any other model, data or recipe are ignored."""

    def __init__(self, model: Module, jobs: list[Job], options: CalibrationOptions) -> None:
        self._folder = options.journal if options.has_batches else None
        self._start = time.monotonic()
        self._key = _digest(_inputs(model, jobs, options)) if self._folder else ""
        if self._folder is not None:
            # A folder that can't be written shows now, and not once half of the model has changed.
            is_new = not self._folder.exists()
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
            if is_new:
                self._folder.rmdir()

    def __contains__(self, name: str) -> bool:
        return self._folder is not None and self._path(name).exists()

    def kept(self, name: str, work: Callable[[], T]) -> T:
        """Returns the entry, or else does the work, which gives tensors in plain containers."""
        if name in self:
            try:
                return torch.load(self._path(name), weights_only=True)  # type: ignore[no-any-return]
            except Exception as error:
                raise ValueError(
                    f"torchq: can't go on from {self._path(name)}, so delete it: {error}"
                ) from error
        result = work()
        if self._folder is not None and time.monotonic() - self._start >= _LEAST_SECONDS:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._path("draft").open("wb") as file:
                torch.save(result, file)
                file.flush()
                os.fsync(file.fileno())
            self._path("draft").replace(self._path(name))
        return result

    def discard(self) -> None:
        """Deletes this run's entries, and their folder if it holds nothing else."""
        if self._folder is not None:
            for path in list(self._folder.glob(f"{self._key}-*{SUFFIX}")):
                path.unlink()
                with suppress(OSError):
                    self._folder.rmdir()

    def _path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{self._key}-{_digest([name])}{SUFFIX}"


def _inputs(model: Module, jobs: list[Job], options: CalibrationOptions) -> Iterator[Any]:
    """Yields all that the result depends on."""
    yield _VERSION, model, options.record(), options.container
    yield [(m.label, m.recipe, m.asked) for job in jobs for m in job.matrices]
    yield from _contents([options.batches, options.example])
    tables = vars(Module())
    for module in model.modules():
        yield from _contents({k: v for k, v in vars(module).items() if k not in tables})
        for name, tensor in (parameter_table(module) | buffer_table(module)).items():
            yield None if tensor is None else offloading.value_of(module, name)


def _contents(item: Any, holders: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yields all that an object holds, since its text may leave values out, as an array's does."""
    parts: Iterable[Any]
    if isinstance(item, Mapping):
        parts = chain.from_iterable(item.items())
    elif isinstance(item, list | tuple):
        parts = item
    elif isinstance(item, Set):
        parts = sorted(item, key=repr)
    elif hasattr(type(item), "__array_interface__"):
        array = np.asarray(item)
        parts = (
            array.shape,
            array.dtype,
            array.tolist() if array.dtype.hasobject else array.tobytes(),
        )
    elif isinstance(item, Tensor) or callable(item) or ismodule(item):
        yield item
        return
    elif is_dataclass(item):
        parts = [getattr(item, field.name, None) for field in fields(item)]
    elif hasattr(item, "__dict__"):
        parts = [vars(item)]
    else:
        yield item
        return
    yield type(item)
    for part in () if id(item) in holders else parts:
        yield from _contents(part, (*holders, id(item)))
    yield ...


def _digest(items: Any) -> str:
    import xxhash

    digest = xxhash.xxh3_64()
    for item in items:
        if type(getattr(item, "data", None)) is Tensor and item.layout == torch.strided:
            digest.update(repr((item.shape, item.dtype, item.device)).encode())
            if not item.is_meta:
                digest.update(bytes_of(item).data)
        elif isinstance(item, bytes):
            digest.update(item)
        else:
            # An object's address differs in each process.
            digest.update(re.sub(r" at 0x\w+", "", repr(item)).encode(errors="replace"))
    return digest.hexdigest()
