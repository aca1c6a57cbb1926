"""Lets torchq work with other libraries, without importing them or touching them until it must."""

import sys
import warnings
from functools import cache, partial
from importlib import import_module

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from torchq._calibration.synthetic_batches import BATCH_MAKERS
from torchq._integrations import peft
from torchq._integrations.transformers import listener
from torchq._models.listeners import (
    notify_capture,
    notify_model_changed,
    notify_model_quantized,
    notify_model_will_change,
)
from torchq._models.slots import quantized_layers
from torchq.nn._kinds import KINDS
from torchq.nn._matrix import ON_NEW_MATRIX

# Once the first of each pair is in use, the second is needed, or it would save unusable files.
_SAVERS = {
    "diffusers.models.modeling_utils": f"{__name__}.diffusers.wrapping",
    "sentence_transformers.base.modules": f"{__name__}.sentence_transformers",
}


def _notice_libraries(
    parent: Module | None = None, name: str = "", child: Module | None = None
) -> None:
    """Is called for each new matrix, and with arguments for each new submodule."""
    for theirs, ours in _SAVERS.items():
        is_pending = theirs in sys.modules and ours not in sys.modules
        if is_pending and (parent is None or (child is not None and quantized_layers(child))):
            _try_import(ours, theirs.partition(".")[0])


@cache
def _try_import(ours: str, library: str) -> None:
    """An old release of that library mustn't keep any other model from being quantized."""
    try:
        import_module(ours)
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"torchq: this release of {library} can't save quantized models; upgrade it: {error}",
            stacklevel=1,
        )


@cache
def _watch_submodules() -> None:
    """Notices when another library is handed a quantized layer, which none announces."""
    register_module_module_registration_hook(peft.on_submodule_added)  # type: ignore[arg-type]
    register_module_module_registration_hook(listener.on_submodule_added)
    register_module_module_registration_hook(_notice_libraries)


BATCH_MAKERS.append(listener.make_batches)
KINDS.append(listener.TransposedLinearKind())
notify_model_will_change.listeners.append(partial(listener.forward_to, "refuse_other_methods"))
notify_model_changed.listeners.append(partial(listener.forward_to, "update_marks"))
notify_model_changed.listeners.append(peft.update_adapters)
notify_model_quantized.listeners.append(partial(listener.forward_to, "keep_record"))
notify_capture.listeners.append(listener.prepare_for_fusing)
ON_NEW_MATRIX.extend([_watch_submodules, _notice_libraries])
