"""Which of torch's layers we cover, and how each becomes ours in place."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import pad, unfold

from torchq import nn
from torchq._recipes import Activations

QUANTIZED = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d
PREPARED: dict[type[Module], type[Module]] = {
    getattr(nn, name): getattr(nn.qat, name) for name in nn.qat.__all__
}
_COUNTERPARTS: dict[type[Module], type[Module]] = {
    torch.nn.Linear: nn.Linear,
    torch.nn.Embedding: nn.Embedding,
    torch.nn.Conv1d: nn.Conv1d,
    torch.nn.Conv2d: nn.Conv2d,
    torch.nn.MultiheadAttention: nn.MultiheadAttention,
}
_TRAINING_ATTRIBUTES = (
    *("weight_quantizer", "input_quantizer", "_by_rows"),
    *("_folds", "_norm_place", "_scripted_norm"),
)
_SEPARATE_PROJECTIONS = ["q_proj_weight", "k_proj_weight", "v_proj_weight"]
_FUSED_PATHS = {
    torch.nn.TransformerEncoder: ("use_nested_tensor", False),
    torch.nn.TransformerEncoderLayer: ("activation_relu_or_gelu", 0),
}


def check_model(model: object, role: str = "model") -> None:
    if not isinstance(model, Module) or isinstance(model, getattr(torch.jit, "ScriptModule", ())):
        raise TypeError(
            f"torchq: {role} must be an eager nn.Module, but got {type(model).__name__}"
        )


def named_layers(model: Module) -> dict[str, Any]:
    """A module that is used in several places has each of its names."""
    return dict(model.named_modules(remove_duplicate=False))


def _counterparts(layer: Module) -> tuple[Any, Any]:
    """The float class that the layer is or extends, and ours."""
    pairs: list[Any] = [*_COUNTERPARTS.items(), (nn.qat.TransposedLinear, nn.TransposedLinear)]
    if utilities := sys.modules.get("transformers.pytorch_utils"):
        pairs.append((utilities.Conv1D, nn.TransposedLinear))
    return next((pair for pair in pairs if isinstance(layer, pair[0])), (None, None))


def kind_of(layer: Module) -> Any:
    """The class that the layer has, or would have, once quantized."""
    return type(layer) if isinstance(layer, QUANTIZED) else _counterparts(layer)[1]


def obstacle(layer: Any) -> str | None:
    """Why the layer can't be quantized."""
    base, ours = _counterparts(layer)
    if isinstance(layer, (*QUANTIZED, nn.MultiheadAttention)):
        return "already quantized"
    if isinstance(layer, tuple(PREPARED.values())):
        return "it is prepared for training"
    if base is None:
        return f"no recipe covers {type(layer).__name__}"
    if getattr(layer.forward, "__func__", None) is not base.forward or (
        getattr(type(layer), "_conv_forward", None) is not getattr(base, "_conv_forward", None)
    ):
        return "it has its own forward"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its weight"
    names = _projection_names(layer) if ours is nn.MultiheadAttention else ["weight"]
    weights = [layer._parameters.get(name) for name in names]
    if any(w is None for w in weights) or torch.nn.utils.parametrize.is_parametrized(layer):
        return "its weight is computed"
    if any(torch.nn.parameter.is_lazy(w) for w in weights):
        return "its weight is not initialized yet"
    if any(hasattr(w, "to_local") for w in weights) or hasattr(layer, "unshard"):
        return "it is sharded"
    if not all(w.is_floating_point() and w.itemsize > 1 for w in weights):
        return f"its weight is {weights[0].dtype}"
    # These would be lost with its class, or taken over by ours.
    subclasses = [kind for kind in type(layer).__mro__ if kind not in base.__mro__]
    added = [name for kind in subclasses for name in vars(kind) if _is_behaviour(kind, name)]
    added += [name for name in ("matrix", "input_scale") if hasattr(layer, name)]
    return f"it has its own {added[0]}" if added else None


def _is_behaviour(kind: type, name: str) -> bool:
    harmless = "__init__", "__repr__", "extra_repr", "reset_parameters", "_reset_parameters"
    return name not in harmless and (not name.startswith("__") or callable(vars(kind)[name]))


def _projection_names(attention: Any) -> list[str]:
    return ["in_proj_weight"] if attention._qkv_same_embed_dim else _SEPARATE_PROJECTIONS


def matrix_of(layer: Any, weight: Tensor | None = None) -> Tensor:
    """The weight, with a row for each output."""
    if isinstance(layer, QUANTIZED):
        return layer.matrix.forward()
    weight = (layer.weight if weight is None else weight).detach()
    return weight.T if kind_of(layer) is nn.TransposedLinear else weight.flatten(1)


def input_rows(layer: Any, x: Tensor) -> Iterator[Tensor]:
    """What the matrix's rows are multiplied by, a part at a time."""
    if not isinstance(layer, torch.nn.Conv1d | torch.nn.Conv2d):
        yield x.reshape(-1, x.shape[-1])
        return
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    missing = (1,) * (2 - len(layer.kernel_size))
    for image in x if x.ndim == len(layer.kernel_size) + 2 else [x]:
        padded = pad(image, layer._reversed_padding_repeated_twice, mode)
        patches = unfold(
            padded[:, None] if missing else padded,
            missing + layer.kernel_size,
            missing + layer.dilation,
            stride=missing + layer.stride,
        )
        yield patches.T


def become(
    layer: Any,
    matrix: nn.Matrix,
    cpu_activations: Activations | None = None,
    cuda_activations: Activations | None = None,
    input_scale: Tensor | float | None = None,
) -> None:
    """The object stays the same, so its hooks and every reference to it carry over."""
    kind = kind_of(layer)
    if issubclass(kind, nn.Linear):
        linear = nn.Linear(
            matrix,
            cpu_activations=cpu_activations,
            cuda_activations=cuda_activations,
            input_scale=input_scale,
        )
        machinery = vars(Module())
        vars(layer).update({k: v for k, v in vars(linear).items() if k not in machinery})
        layer._buffers.update(linear._buffers)
    layer._parameters.pop("weight", None)
    if type(layer) in PREPARED.values():
        for name in _TRAINING_ATTRIBUTES:
            layer._modules.pop(name, None)
            vars(layer).pop(name, None)
    layer.__class__ = kind
    layer.matrix = matrix.train(layer.training)


def is_closed_attention(layer: Module) -> bool:
    return kind_of(layer) is nn.MultiheadAttention and obstacle(layer) is None


def open_attention(layers: list[Any]) -> None:
    """Gives each float projection a layer of its own. The results stay the same."""
    for layer in dict.fromkeys(layers):
        weights = [layer._parameters[name] for name in _projection_names(layer)]
        weights = _thirds(weights[0]) if len(weights) == 1 else weights
        biases = [None] * 3 if layer.in_proj_bias is None else _thirds(layer.in_proj_bias, True)
        for name in ("in_proj_weight", "in_proj_bias", *_SEPARATE_PROJECTIONS):
            del layer._parameters[name]
        for name, weight, bias in zip(("q_proj", "k_proj", "v_proj"), weights, biases, strict=True):
            linear: Any = torch.nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            linear.weight, linear.bias, linear.training = weight, bias, layer.training
            setattr(layer, name, linear)
        layer._modules["out_proj"] = layer._modules.pop("out_proj")
        layer.__class__ = nn.MultiheadAttention
        # Fused paths read the joined projection only if this is set.
        layer._qkv_same_embed_dim = False


def avoid_fused_paths(model: Module) -> None:
    """In eval mode, torch's encoders would bypass our layers, or give them nested tensors."""
    ours = *QUANTIZED, *PREPARED.values(), nn.MultiheadAttention
    for module in model.modules():
        for kind, (switch, off) in _FUSED_PATHS.items():
            if isinstance(module, kind) and any(isinstance(m, ours) for m in module.modules()):
                setattr(module, switch, off)


def _thirds(whole: Tensor, copies: bool = False) -> list[Any]:
    parts = whole.detach().chunk(3)
    return [Parameter(part.clone() if copies else part, whole.requires_grad) for part in parts]


@contextmanager
def undoing(model: Module, *, always: bool = False) -> Iterator[None]:
    """After an error, puts back each module's class and attributes, but no tensor's values."""
    tables = "_parameters", "_buffers", "_modules"
    before = [
        (module, type(module), vars(module) | {name: vars(module)[name].copy() for name in tables})
        for module in model.modules()
    ]
    undoes = True
    try:
        yield
        undoes = always
    finally:
        for module, kind, attributes in before if undoes else ():
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
