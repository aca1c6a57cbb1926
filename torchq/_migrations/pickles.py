"""Opens the pickles of earlier releases: the paths that they name, and their attributes."""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch

from torchq import nn
from torchq._linear_op import InputScheme
from torchq._migrations.state_dicts import PLANAR_CONVOLUTIONS, keep_input_floating
from torchq._tensor.qtensor import Quantizer
from torchq._torch_internals import buffer_table, unsaved_buffer_names

# For each module that has gone, where each of the names that pickles take from it is now.
MOVED = {
    "torchq._models.earlier_states": {
        "prepare_if_given_ranges": "torchq._migrations.trainable_layers",
        "quantize_if_given_codes": "torchq._migrations.trainable_layers",
    },
    "torchq._models.parents": {"ParametersOrMarker": "torchq._models.parent_modules"},
    "torchq._models.pretrained": {"Anchor": "torchq._models.dtype_anchor"},
    "torchq._models.report": {"Report": "torchq._report.report", "Row": "torchq._report.report"},
    "torchq._models.rewriting": {
        "InputSchemes": "torchq._models.swapping",
        "QuantizedWeight": "torchq._models.swapping",
        "Quantizers": "torchq._models.swapping",
    },
    "torchq._tensor.quantizer": {"Quantizer": "torchq"},
}


def register_old_paths() -> None:
    """Gives each old module a stand-in, which imports nothing until a pickle asks for a name."""
    for path, names in MOVED.items():
        sys.modules[path] = module = ModuleType(path)
        vars(module)["__getattr__"] = partial(_resolve, names)
    # A caller who lets `weights_only` load the class does so by today's path alone.
    torch.serialization.add_safe_globals([(Quantizer, "torchq._tensor.quantizer.Quantizer")])


def _resolve(names: dict[str, str], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"{names[name]}:{name}")


def upgrade_module(module: Any) -> None:
    """Gives a module that has just been unpickled the attributes that today's has."""
    attributes, buffers = vars(module), buffer_table(module)
    attributes.pop("_is_newly_covered", None)
    for old, new in (("_on_cpu", "_cpu_input"), ("_on_cuda", "_cuda_input")):
        if fields := attributes.pop(old, None):
            attributes[new] = InputScheme(*fields) if fields[0] else None
    if isinstance(module, PLANAR_CONVOLUTIONS) and "_cpu_input" not in attributes:
        keep_input_floating(module)
    elif isinstance(module, nn.Matrix) and "decoded" in buffers:
        unsaved_buffer_names(module).discard("decoded")
        module.register_buffer("dtype_marker", buffers.pop("decoded"), persistent=False)
    elif isinstance(module, nn.Range) and "started" not in buffers:
        module.frozen = module.low.new_full((), module.is_frozen)
        started = (module.is_set() | module._has_started).to(module.low.dtype)
        module.register_buffer("started", started if module.low.numel() == 1 else None)
