"""Describes what the manual offers a program: functions, classes, op schemas and flags."""

import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

import torch

MODULES = ["", ".nn", ".nn.qat", ".mxnet", ".onnx", ".onnxifi", ".transformers", ".distributed"]
MODULES += [".diffusers"]
COMMANDS = "quantize", "convert", "inspect", "chat", "serve"
# No exported program or TorchScript file can hold these, since only quantizing calls them.
UNSTORED_OPS = [
    f"torchq::_{name}"
    for name in ("search", "search_trellis", "round_columns", "transpose_on_cpu", "resident_copy")
]


def describe():
    pages = (Path(__file__).parents[1] / "docs").rglob("*.md")
    mentioned = set(re.findall(r"[.`](\w+)", "".join(page.read_text() for page in pages)))
    names = {}
    for module in (importlib.import_module(f"torchq{name}") for name in MODULES):
        for name in module.__all__:
            names |= _entries(f"{module.__name__}.{name}", getattr(module, name), mentioned)
    schemas = (str(s) for s in torch._C._jit_get_all_schemas() if s.name not in UNSTORED_OPS)
    return {
        "names": names,
        "schemas": sorted(schema for schema in schemas if schema.startswith("torchq::")),
        "flags": {command: _flags(command) for command in COMMANDS},
    }


def _entries(name, value, mentioned):
    """A member counts if the manual names it, or if the reference shows its docstring."""
    entries = {name: _parameters(value)}
    bases = value.__mro__ if inspect.isclass(value) else ()
    for base in (base for base in bases if base.__module__.startswith("torchq")):
        for member, own in vars(base).items():
            is_described = (callable(own) or isinstance(own, property)) and own.__doc__
            if not member.startswith("_") and (member in mentioned or is_described):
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
