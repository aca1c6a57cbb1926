"""Finds the classes and functions that stored pickles name, wherever they now live."""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

# For each module that has gone, where each of its names is now.
MOVED = {
    "torchq._models.earlier_states": {
        "prepare_if_given_ranges": "torchq._migrations.state_dicts",
        "quantize_if_given_codes": "torchq._migrations.state_dicts",
    },
    "torchq._models.parents": {"ParametersOrMarker": "torchq._models.parent_modules"},
    "torchq._models.pretrained": {"Anchor": "torchq._models.dtype_anchor"},
    "torchq._models.report": dict.fromkeys(["Report", "Row"], "torchq._report.report"),
    "torchq._models.rewriting": dict.fromkeys(
        ["InputSchemes", "QuantizedWeight", "Quantizers"], "torchq._models.swapping"
    ),
}


def register_old_paths() -> None:
    """Gives each old module a stand-in, which imports nothing until a pickle asks for a name."""
    for path, names in MOVED.items():
        sys.modules[path] = module = ModuleType(path)
        vars(module)["__getattr__"] = partial(_resolve, names)


def _resolve(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{names[name]}:{name}")
