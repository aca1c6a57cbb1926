"""Lets torchq work with other libraries as soon as it is imported, without importing them."""

from torch.nn.modules.module import register_module_module_registration_hook

from torchq._integrations import peft, transformers
from torchq._models.listeners import LISTENERS
from torchq.nn._kinds import KINDS

KINDS.append(transformers.TransposedLinearKind())
LISTENERS.extend([transformers.TransformersListener(), peft.PeftListener()])
register_module_module_registration_hook(peft.on_submodule_added)  # type: ignore[arg-type]
