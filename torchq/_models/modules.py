"""Small tools for any tree of modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torchq._torch_internals import member_tables

Model = TypeVar("Model", bound=Module)
BATCH_NORMS = (
    torch.nn.BatchNorm1d,
    torch.nn.BatchNorm2d,
    torch.nn.BatchNorm3d,
    torch.nn.SyncBatchNorm,
)


def check_model(model: object, role: str = "model") -> None:
    if not isinstance(model, Module) or isinstance(model, getattr(torch.jit, "ScriptModule", ())):
        raise TypeError(
            f"torchq: {role} must be an eager nn.Module, but got {type(model).__name__}"
        )


def named_layers(model: Module) -> dict[str, Any]:
    """Returns every module by name. One that is used in several places has each of its names."""
    return dict(model.named_modules(remove_duplicate=False))


def joined(*names: str) -> str:
    """Joins the parts of a dotted name, of which the model's own is empty."""
    return ".".join(filter(None, names))


@contextmanager
def rollback_on_error(model: Module, *, always: bool = False) -> Iterator[None]:
    """After an error, puts back each module's class and attributes, but no tensor's values.

    It keeps every tensor that the model has now alive until the block ends.
    """
    classes = {module: type(module) for module in model.modules()}
    tables = [table for module in classes for table in (vars(module), *member_tables(module))]
    copies = [table.copy() for table in tables]
    rolls_back = True
    try:
        yield
        rolls_back = always
    finally:
        if rolls_back:
            for module, module_class in classes.items():
                module.__class__ = module_class
            for table, copy in zip(tables, copies, strict=True):
                table.clear()
                table.update(copy)
