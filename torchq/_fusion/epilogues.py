"""Moves the ops that follow a product into its epilogue."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from torchq._fusion.nodes import (
    Constants,
    NotConstantError,
    are_equal,
    arguments_of,
    is_copy,
    is_plain_float,
    only_user,
    shape_of,
)
from torchq._fusion.steps import Activation, Layer

aten = torch.ops.aten

_BATCH_NORMS = aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default
_FIXED_CLAMPS = {aten.relu.default: (0.0, math.inf), aten.relu6.default: (0.0, 6.0)}
_ACTIVATIONS = {aten.silu.default: Activation.SILU, aten.hardswish.default: Activation.HARDSWISH}


def extend(layer: Layer, constants: Constants, taken: set[fx.Node]) -> None:
    """Gives the layer as many of the next ops as fit an epilogue, which has a fixed order."""
    for absorb, repeats in (
        (_absorb_affine, True),
        (_absorb_residual, False),
        (_absorb_clamp, False),
        (_absorb_activation, False),
    ):
        while (user := only_user(layer.result)) is not None and user not in taken:
            if is_copy(user):
                layer.nodes.append(user)
                continue
            try:
                if not absorb(layer, user, constants):
                    break
            except NotConstantError:
                break
            if not repeats:
                break


def _absorb_affine(layer: Layer, node: Any, constants: Constants) -> bool:
    """Takes a batch norm, or a product or sum with a constant for each channel."""
    if node.target in _BATCH_NORMS:
        return _absorb_batch_norm(layer, node, constants)
    if (
        node.target not in (aten.mul.Tensor, aten.add.Tensor)
        or node.kwargs
        or not is_plain_float(node)
    ):
        return False
    other = constants.of(node.args[node.args[0] is layer.result])
    values = torch.as_tensor(other, dtype=torch.float64)
    rank = len(shape_of(layer.result))
    sizes = [1] * (rank - values.ndim) + list(values.shape)
    is_for_channels = sizes[1 if layer.is_image else -1] == values.numel()
    if values.ndim > rank or not is_for_channels or values.numel() not in (1, layer.step.outputs):
        return False
    values = values.flatten()
    _apply(layer, *((values, 0.0) if node.target is aten.mul.Tensor else (1.0, values)))
    layer.nodes.append(node)
    return True


def _absorb_batch_norm(layer: Layer, node: Any, constants: Constants) -> bool:
    call, nodes = arguments_of(node), [node]
    if node.target is not aten.batch_norm.default:
        # This form returns its statistics too.
        nodes.append(first := only_user(node))
        if first is None or first.target is not operator.getitem or first.args[1] != 0:
            return False
    has_channels_second = layer.is_image or len(shape_of(layer.result)) == 2
    if (
        call.input is not layer.result
        or getattr(call, "training", False)
        or not has_channels_second
    ):
        return False
    weight, bias, mean, variance = constants.of(
        [call.weight, call.bias, call.running_mean, call.running_var]
    )
    factor = (variance.double() + call.eps).rsqrt() * (1 if weight is None else weight)
    _apply(layer, factor, (0 if bias is None else bias) - mean * factor)
    layer.nodes += nodes
    return True


def _apply(layer: Layer, factor: Tensor | float, shift: Tensor | float) -> None:
    """Makes the layer give its result * factor + shift."""
    step = layer.step
    ones = torch.ones(step.outputs, dtype=torch.float64)
    gain = ones * factor * (1 if step.gain is None else step.gain)
    bias = ones * factor * (0 if step.bias is None else step.bias) + shift
    layer.step = replace(step, gain=gain.float(), bias=bias.float())


def _absorb_residual(layer: Layer, node: Any, constants: Constants) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    other = node.args[node.args[0] is layer.result]
    if (
        other is layer.result
        or not is_plain_float(other)
        or not are_equal(shape_of(other), shape_of(layer.result))
    ):
        return False
    layer.residual = other
    layer.nodes.append(node)
    return True


def _absorb_clamp(layer: Layer, node: Any, constants: Constants) -> bool:
    if node.target in _FIXED_CLAMPS:
        low, high = _FIXED_CLAMPS[node.target]
    elif node.target in (aten.hardtanh.default, aten.clamp.default):
        _, low, high = vars(arguments_of(node)).values()
        low, high = constants.of(
            [-math.inf if low is None else low, math.inf if high is None else high]
        )
    else:
        return False
    if not low <= high:
        return False
    layer.step = replace(layer.step, low=low, high=high)
    layer.nodes.append(node)
    return True


def _absorb_activation(layer: Layer, node: Any, constants: Constants) -> bool:
    activation = _ACTIVATIONS.get(node.target)
    if node.target is aten.gelu.default:
        is_exact = arguments_of(node).approximate == "none"
        activation = Activation.GELU if is_exact else Activation.GELU_TANH
    if activation is None:
        return False
    layer.step = replace(layer.step, activation=activation)
    layer.nodes.append(node)
    return True
