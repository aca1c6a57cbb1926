"""Lets torchq work with other libraries as soon as it is imported, without importing them."""

from torch.nn.modules.module import register_module_module_registration_hook

from torchq._calibration.synthetic_batches import BATCH_MAKERS
from torchq._integrations import peft
from torchq._integrations.transformers import listener
from torchq._models.listeners import LISTENERS
from torchq.nn._kinds import KINDS

BATCH_MAKERS.append(listener.make_batches)
KINDS.append(listener.TransposedLinearKind())
LISTENERS.extend([listener.TransformersListener(), peft.PeftListener()])
register_module_module_registration_hook(peft.on_submodule_added)  # type: ignore[arg-type]
