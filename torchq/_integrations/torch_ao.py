"""`from_torch`, which converts the tensors and the models that PyTorch itself has quantized."""

import warnings
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models import torch_ao_layers
from torchq._models.listeners import notify_model_changed, notify_model_will_change
from torchq._models.modules import Model, check_model
from torchq._models.parent_modules import adjust_parents
from torchq._models.slots import slots_of
from torchq._models.swapping import InputSchemes, QuantizedWeight, adopt_quantized_weights
from torchq._recipes import PRESETS, input_scheme_of
from torchq._tensor.functional import from_codes
from torchq._tensor.qtensor import QTensor
from torchq._tensor.torch_api import from_torch_tensor

_STACK = "input_size", "hidden_size", "num_layers", "batch_first", "dropout", "bidirectional"
_CELL = "input_size", "hidden_size"
_TABLE = "num_embeddings", "embedding_dim"
# For each class that can be converted, the attributes from which the float layer is built.
_ARGUMENTS = {
    "Linear": ("in_features", "out_features"),
    "LinearReLU": ("in_features", "out_features"),
    "LSTM": _STACK,
    "GRU": _STACK,
    "LSTMCell": _CELL,
    "GRUCell": _CELL,
    "RNNCell": (*_CELL, "nonlinearity"),
    "Embedding": _TABLE,
    "EmbeddingBag": (*_TABLE, "include_last_offset"),
}
_ROUTE = (
    "Start again from the float model: torchq.quantize_model(model, 'int8-static', "
    "calibration=batches) takes the place of static quantization, and torchq.prepare_qat that of "
    "training"
)


@overload
def from_torch(tensor: Tensor) -> QTensor: ...
@overload
def from_torch(tensor: Model) -> Model: ...
def from_torch(tensor: Any) -> Any:
    """Converts one of torch's own quantized tensors, or a model that torch.ao has quantized.

    The codes stay as they are. A tensor is copied into a QTensor. A model changes in place, and
    then needs nothing of torch.ao to be saved or run. Its layers must be dynamic or weight-only:
    linear, recurrent, embedding and bag layers. Any other is an error, which changes nothing.

    Args:
        tensor: The quantized tensor, or the model.

    Examples:
        >>> float_model = torch.nn.Sequential(torch.nn.Linear(16, 4))
        >>> torchq.from_torch(torch.ao.quantization.quantize_dynamic(float_model))[0].weight.qtype
        'int8'
    """
    return _convert_model(tensor) if isinstance(tensor, Module) else from_torch_tensor(tensor)


@torch.inference_mode(False)
def _convert_model(model: Module) -> Module:
    check_model(model)
    layers = {
        name: m for name, m in model.named_modules() if torch_ao_layers.is_quantized_by_torch(m)
    }
    for name, module in model.named_modules():
        if reason := _obstacle(module):
            raise ValueError(
                f"torchq: from_torch takes dynamic and weight-only layers, but "
                f"{repr(name) if name else 'the model'} {reason}. {_ROUTE}"
            )
    if not layers:
        raise ValueError(
            "torchq: from_torch found no layer that torch.ao has quantized; give a float model to "
            "torchq.quantize_model instead"
        )
    notify_model_will_change(model)
    converted = {layer: _converted(name, layer) for name, layer in layers.items()}
    for layer, new in converted.items():
        _take_over(layer, new.train(layer.training))
    adjust_parents(model)
    notify_model_changed(model)
    return model


def _obstacle(module: Module) -> str | None:
    source, name = type(module).__module__, type(module).__name__
    if torch_ao_layers.is_quantized_by_torch(module):
        is_dynamic = ".dynamic." in source or source.endswith("modules.embedding_ops")
        is_known = source.startswith("torch.ao.") and is_dynamic and name in _ARGUMENTS
        return (
            None if is_known else f"is a {'dynamic' if is_dynamic else 'static or custom'} {name}"
        )
    if source.startswith(("torch.ao.quantization.observer", "torch.ao.quantization.fake_quantize")):
        return f"is a {name}, which belongs to a model that is still to be converted"
    calls = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    for target in (node.target for node in calls if node.op == "call_function"):
        is_builtin = getattr(target, "__name__", "").startswith("quantize_per_")
        if is_builtin or str(target).startswith(("quantized.", "quantized_decomposed.")):
            return f"is a graph that calls {getattr(target, '__name__', target)}"
    return None


def _converted(name: str, layer: Any) -> Module:
    """Builds the float layer without its weights, and gives it the codes."""
    kind = type(layer).__name__
    weights, biases = torch_ao_layers.weights_of(layer), torch_ao_layers.biases_of(layer)
    arguments = {argument: getattr(layer, argument) for argument in _ARGUMENTS[kind]}
    if not kind.startswith("Embedding"):
        arguments["bias"] = bool(biases)
    elif kind == "EmbeddingBag":
        arguments["mode"] = "sum"
        if layer.mode != "sum":
            warnings.warn(
                f"torchq: torch.ao sums the bags of {name or 'this layer'!r} although its mode is "
                f"{layer.mode!r}, and so does the converted layer until you set its `mode`",
                stacklevel=6,
            )
    new: Module = getattr(torch.nn, kind.removesuffix("ReLU"))(**arguments, device="meta")
    floats = biases | {key: value for key, value in weights.items() if not value.is_quantized}
    for key, values in floats.items():
        setattr(new, key, Parameter(values.detach().clone(), requires_grad=False))
    if not floats.keys() & weights.keys():
        inputs = InputSchemes(input_scheme_of(PRESETS["int8"].cpu_activations, is_static=False))
        stored = {s: QuantizedWeight(_matrix_of(weights[s.name]), inputs) for s in slots_of(new)}
        adopt_quantized_weights(new, stored)
    return torch.nn.Sequential(new, torch.nn.ReLU()) if kind == "LinearReLU" else new


def _matrix_of(weight: Tensor) -> nn.Matrix:
    """Leaves out zero points that are all 0, since the kernels are faster without them."""
    qt = from_torch_tensor(weight)
    if qt.offset is None and not qt.zero_point.any():
        qt = from_codes(qt.int_repr(), qt.scale, qtype=qt.qtype, axis=qt._stored.scheme.axis)
    return nn.Matrix(qt)


def _take_over(layer: Module, new: Module) -> None:
    """Makes the layer into the new one, so that its hooks and all references to it carry over."""
    hooks = {name: value for name, value in vars(layer).items() if "hook" in name}
    layer.__class__ = type(new)
    vars(layer).clear()
    vars(layer).update(vars(new) | hooks)
