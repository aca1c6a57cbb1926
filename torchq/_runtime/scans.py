"""The layers that carry a state from token to token, as one op that a graph can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from torchq._runtime import steps


def plan_scan(
    name: str, shapes: Sequence[Sequence[int]], constant: Any, kept: int, state: steps.Slot
) -> tuple[Any, Sequence[int], list[int]]:
    """Returns the step, its result's heads and width, and the shape of one sequence's state."""
    if name == "short_convolution":
        filters = constant.t().contiguous()
        kind = steps.ShortConvolution(
            filters, len(filters), kept or len(filters) - 1, state if kept else None
        )
        return kind, shapes[0][2:], []
    if name == "delta_rule":
        (key_heads, key_width), (heads, width) = shapes[1][2:], shapes[2][2:]
        rule = steps.DeltaRule(key_heads, key_width, width, shapes[3][3] == 1, state)
        return rule, (heads, width), [heads, key_width, width]
    (heads, width), (groups, size) = shapes[0][2:], shapes[2][2:]
    space = steps.StateSpace(constant, heads, groups, size, constant.ndim == 1, state)
    return space, (heads, width), [heads, width, size]


def own_state(state: Tensor, dtype: torch.dtype, is_spent: bool) -> Tensor:
    """Returns a state that the engine can write to, which is the same one if that is spent."""
    return state.to(dtype, memory_format=torch.contiguous_format, copy=not is_spent).contiguous()


def scan(
    name: str, inputs: list[Tensor], constant: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Any]:
    """Returns float32 results and the new state. csrc/kernels/cpu/scans.h has the formulas.

    Args:
        name: "short_convolution", "delta_rule" or "state_space".
        inputs: Each is [sequences, tokens, heads, width], in the order of csrc/engine/scans.h.
        constant: A convolution's filters as [channels, taps], or a state space's rates.
        state: None for zeros. A convolution then keeps none, and gives None for it.
    """
    if state is not None and name != "short_convolution" and inputs[0].shape[1] == 0:
        # A model that checks a draft scans the tokens before it, of which there may be none.
        return inputs[2 if name == "delta_rule" else 0].float(), state.float()
    if has_torch_function(inputs):
        result, state = handle_torch_function(scan, inputs, name, inputs, constant, state)
        return result, state
    sequences, tokens = inputs[0].shape[:2]
    floats = None if constant is None else constant.dequantize().float().contiguous()
    kept = 0 if state is None else state.shape[-1]
    kind, (heads, width), shape = plan_scan(name, [x.shape for x in inputs], floats, kept, 0)
    if state is not None:
        state = own_state(state, torch.float32 if shape else state.dtype, False)
    elif shape:
        state = torch.zeros(sequences, *shape, dtype=torch.float32)
    (result,) = steps.run_alone(kind, (sequences, tokens), inputs, [heads * width], state=state)
    return result.view(sequences, tokens, heads, width), state
