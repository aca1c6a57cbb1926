"""Describes everything that a program can call: functions, classes, op schemas and flags."""

import contextlib
import importlib
import inspect
import io
import re

import torch

MODULES = ["", ".nn", ".nn.qat", ".mxnet", ".onnx", ".onnxifi", ".transformers", ".distributed"]


def describe():
    names = {}
    for module in (importlib.import_module(f"torchq{name}") for name in MODULES):
        own = [name for name, value in vars(module).items() if _is_defined_in(module, value)]
        for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
            names |= _entries(f"{module.__name__}.{name}", getattr(module, name))
    schemas = map(str, torch._C._jit_get_all_schemas())
    return {
        "names": names,
        "schemas": sorted(schema for schema in schemas if schema.startswith("torchq::")),
        "flags": {command: _flags(command) for command in ("quantize", "inspect")},
    }


def _is_defined_in(module, value):
    return getattr(value, "__module__", None) == module.__name__


def _entries(name, value):
    entries = {name: _parameters(value)}
    bases = value.__mro__ if inspect.isclass(value) else ()
    for base in (base for base in bases if base.__module__.startswith("torchq")):
        for member in (m for m in vars(base) if not m.startswith("_")):
            entries[f"{name}.{member}"] = _parameters(getattr(value, member))
    return entries


def _parameters(value):
    """Gives each parameter's name, kind and default, or None for what has no signature."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def _flags(command):
    """Gives the options and their choices."""
    from torchq._cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([command, "--help"])
    choices = ",".join(re.findall(r"\{(.*?)\}", text.getvalue())).split(",")
    return sorted({*re.findall(r"--[\w-]+", text.getvalue()), *choices} - {""})
