"""The loop over time: on stored weights for inference, and on float ones for calibration."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchq._linear_op import InputScheme, fields_of
from torchq.nn._matrix import Operands


def scheme_of_state(scheme: InputScheme | None) -> InputScheme | None:
    """A hidden state has no outliers to keep apart, so each row has one scale, which is faster."""
    return None if scheme is None else InputScheme(scheme.qtype, -1, scheme.min_rows)


def recur(
    from_input: Tensor,
    batch_sizes: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    mode: str,
    reverse: bool,
    weights: Operands,
    bias: Tensor | None,
    scheme: InputScheme | None,
    projection: Operands | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs one direction of one layer. csrc/torch/ops/recurrence.h describes the arguments."""
    given = from_input, batch_sizes, hidden, cell, mode, reverse
    rounding = fields_of(scheme_of_state(scheme))
    if projection is None:
        return torch.ops.torchq._recur(*given, *weights, bias, *rounding)  # type: ignore[no-any-return]
    return torch.ops.torchq._recur(*given, *weights, bias, *rounding, *projection)  # type: ignore[no-any-return]


def inputs_of_weights(
    layer: Any, suffix: str, steps: Sequence[Tensor], initial: list[Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Runs one direction of a float layer. Returns its outputs, and the rows that each weight met.

    Args:
        suffix: Ends the names of this direction's parameters.
        steps: The inputs in the order that they are taken. Each has the state's first few rows.
        initial: The hidden and any cell state, or nothing for zeros.
    """
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
    *operands, projection = (getattr(layer, name + suffix, None) for name in names)
    like: Any = operands[1]
    batch = max(map(len, steps))
    hidden, cell = like.new_zeros(batch, like.shape[1]), like.new_zeros(batch, layer.hidden_size)
    for state, given in zip((hidden, cell), initial, strict=False):
        state.copy_(given)
    outputs, previous, unprojected = [], [], []
    for x in steps:
        previous.append(hidden[: len(x)].clone())
        if layer.mode == "LSTM":
            # torch's own cell refuses a state that a projection has narrowed.
            gates = linear(x, *operands[::2]) + linear(previous[-1], *operands[1::2])  # type: ignore[arg-type]
            entry, keep, candidate, release = gates.chunk(4, 1)
            cell[: len(x)] = keep.sigmoid() * cell[: len(x)] + entry.sigmoid() * candidate.tanh()
            unprojected.append(release.sigmoid() * cell[: len(x)].tanh())
        else:
            unprojected.append(
                getattr(torch, f"{layer.mode.lower()}_cell")(x, previous[-1], *operands)
            )
        outputs.append(unprojected[-1] if projection is None else unprojected[-1] @ projection.T)
        hidden[: len(x)] = outputs[-1]
    met = {"weight_ih": list(steps), "weight_hh": previous, "weight_hr": unprojected}
    return outputs, {name + suffix: torch.cat(rows) for name, rows in met.items()}
