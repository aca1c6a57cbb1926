"""Lets torchq work with other libraries, without importing them or touching them until it must."""

from functools import cache, partial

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
from torchq.nn._kinds import KINDS
from torchq.nn._matrix import ON_NEW_MATRIX


@cache
def _watch_submodules() -> None:
    """Notices when PEFT or transformers is handed a quantized layer, which neither announces."""
    register_module_module_registration_hook(peft.on_submodule_added)  # type: ignore[arg-type]
    register_module_module_registration_hook(listener.on_submodule_added)


BATCH_MAKERS.append(listener.make_batches)
KINDS.append(listener.TransposedLinearKind())
notify_model_will_change.listeners.append(partial(listener.forward_to, "refuse_other_methods"))
notify_model_changed.listeners.append(partial(listener.forward_to, "update_marks"))
notify_model_changed.listeners.append(peft.update_adapters)
notify_model_quantized.listeners.append(partial(listener.forward_to, "keep_record"))
notify_capture.listeners.append(listener.prepare_for_fusing)
ON_NEW_MATRIX.append(_watch_submodules)
