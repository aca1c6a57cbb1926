"""A stand-in parameter, for a model that quantizing has left with none."""

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

ANCHOR = "_torchq_anchor"


class Anchor(Module):
    """Holds an empty parameter, from which a model with no other tells its device and dtype."""

    def __init__(self, empty: Tensor) -> None:
        super().__init__()
        self.empty = Parameter(empty, requires_grad=False)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        """Saves nothing, since the parameter is not part of the model's state."""

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """Loads nothing, so that the parameter is not reported as a missing key."""
