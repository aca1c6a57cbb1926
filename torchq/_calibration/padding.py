"""Keeps a batch's padding out of the statistics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import Batch, named_arguments, position_masks
from torchq._torch_internals import tree_map_only
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call


def with_distinct_lengths(model: Module, batch: Batch) -> Batch:
    """Drops a decoder's last position if its padding couldn't else be told from the encoder's."""
    masks = position_masks(model, batch)
    if len(masks) < 2 or masks[0].shape != masks[1].shape or torch.equal(*masks):
        return batch
    named = named_arguments(model, batch)
    for name, value in named.items():
        is_decoders = name.startswith("decoder_") or name == "labels"
        if is_decoders and isinstance(value, Tensor) and value.shape[:2] == masks[1].shape:
            named[name] = value[:, :-1].contiguous()
    return named if isinstance(batch, Mapping) else (*named.values(), *batch[len(named) :])


def without_padding(layer: Module, call: Call, masks: list[Tensor]) -> list[Call]:
    """Returns the parts of a call that matter to positions that are not padding.

    Args:
        masks: The batch's `position_masks`. An input belongs to the one whose shape it has.
    """
    kind, x = kind_of(layer), call.input
    masks = [mask for mask in masks if not mask.all()]
    if not masks or kind is None or not isinstance(x, Tensor):
        return [call]
    if kind.is_positionwise:
        for mask in (*masks, *(mask.T for mask in masks)):
            if x.shape[:-1] in (mask.shape, (mask.numel(),)):
                return [_kept_rows(call, mask.to(x.device))]
    elif x.ndim == 3 and isinstance(layer, torch.nn.RNNBase) and not layer.bidirectional:
        for mask in masks:
            if (x if layer.batch_first else x.transpose(0, 1)).shape[:2] == mask.shape:
                return [_sequence(layer, call, *end) for end in _ends(mask)]
    elif x.ndim == 3 and isinstance(layer, torch.nn.Conv1d) and layer.stride == (1,):
        for mask in masks:
            if (len(x), x.shape[2]) == mask.shape and layer.padding_mode == "zeros":
                return [_windows(layer, call, index, mask[index]) for index, _ in _ends(mask)]
    return [call]


def _kept_rows(call: Call, mask: Tensor) -> Call:
    def cut(values: Tensor) -> Tensor:
        has_positions = values.shape[:-1] in (mask.shape, (mask.numel(),))
        return values.flatten(0, -2)[mask.flatten()] if has_positions else values

    return Call(*tree_map_only(Tensor, cut, (call.args, call.kwargs, call.output)))


def _ends(mask: Tensor) -> list[tuple[int, int]]:
    """Lists each sequence that has a kept position, with its length up to the last of them."""
    return [(index, int(row.nonzero()[-1]) + 1) for index, row in enumerate(mask) if row.any()]


def _sequence(layer: Any, call: Call, index: int, length: int) -> Call:
    """Padding that comes before a kept position changes the state, so it counts as data."""
    one = slice(index, index + 1)
    x = call.input[one, :length] if layer.batch_first else call.input[:length, one]
    state = tree_map_only(Tensor, lambda each: each[:, one], call.argument(1, "hx"))
    return Call((x, state), {}, output=None)


def _windows(layer: Any, call: Call, index: int, kept: Tensor) -> Call:
    """Padding that shares a window with a kept position counts as data."""
    reach, places = layer.dilation[0] * (layer.kernel_size[0] - 1), kept.nonzero()
    span = slice(max(int(places[0]) - reach, 0), int(places[-1]) + 1 + reach)
    return Call((call.input[index, None, :, span],), {}, call.output[index, None, :, span])
