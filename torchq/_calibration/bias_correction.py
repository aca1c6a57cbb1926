"""Corrects the mean of a quantized layer's output, in its bias or in the batch norm after it."""

import torch
from torch import Tensor
from torch.nn import Parameter

from torchq._calibration.layer_usage import LayerUsage
from torchq._linear_op import linear
from torchq._models.slots import Slot
from torchq._tensor.qtensor import QTensor


def mean_error(source: Tensor, matrix: QTensor, mean_rows: Tensor) -> Tensor:
    """Returns what each output lacks on average, given the mean input and the float model's."""
    (ours, exact), stored = mean_rows.to(source.device), matrix._stored
    with torch.autocast(source.device.type, enabled=False):
        wanted = torch.cat([rows.float() @ exact for rows in source.split(1024)])
        return wanted - linear(ours, stored.all_parts, stored.size[1], *stored.scheme)


def correct_mean(slot: Slot, missing: Tensor, usage: LayerUsage, *, is_offloaded: bool) -> None:
    """The new values get new memory, so that a state dict that was taken earlier keeps the old."""
    layer, dim = slot.layer, slot.kind.channel_dim(slot.layer)
    bias = dict(layer.named_parameters(recurse=False)).get("bias")
    if dim is None:
        return
    if bias is not None and bias not in usage.shared:
        corrected = (bias.detach() + missing).to(bias.dtype)
        if is_offloaded:
            layer.bias = Parameter(corrected, bias.requires_grad)
        else:
            bias.data = corrected
    elif (norm := usage.norm_after(layer, dim)) is not None:
        mean = norm.running_mean
        mean.data = (mean - missing.to(mean.device)).to(mean.dtype)
