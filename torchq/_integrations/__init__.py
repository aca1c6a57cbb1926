"""Lets torchq work with other libraries, without importing them or touching them until it must."""

import functools

from torch.nn.modules.module import register_module_module_registration_hook

from torchq._calibration.synthetic_batches import BATCH_MAKERS
from torchq._integrations import peft
from torchq._integrations.transformers import listener
from torchq._models.listeners import LISTENERS
from torchq.nn._kinds import KINDS
from torchq.nn._matrix import ON_NEW_MATRIX


@functools.cache
def _watch_submodules() -> None:
    """Notices when PEFT or transformers is handed a quantized layer, which neither announces."""
    register_module_module_registration_hook(peft.on_submodule_added)  # type: ignore[arg-type]
    register_module_module_registration_hook(listener.on_submodule_added)


BATCH_MAKERS.append(listener.make_batches)
KINDS.append(listener.TransposedLinearKind())
LISTENERS.extend([listener.TransformersListener(), peft.PeftListener()])
ON_NEW_MATRIX.append(_watch_submodules)
