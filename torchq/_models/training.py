"""Prepares a model for quantization-aware training, and converts it afterwards."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torchq import nn
from torchq._calibration.weights import choose_parameters, reach_of, scale_dtype_for, scheme_of
from torchq._models import folding
from torchq._models.layers import (
    PREPARED,
    avoid_fused_paths,
    become,
    check_model,
    kind_of,
    matrix_of,
    undoing,
)
from torchq._models.plan import Job, Overrides, Selector, plan
from torchq._models.pretrained import tell_transformers
from torchq._models.quantizing import check_weight
from torchq._qtypes import find_qtype
from torchq._recipes import Activations, Recipe
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.qtensor import QTensor
from torchq.nn._fake_quantize import check_tracking
from torchq.nn._linear import plain_activations
from torchq.nn._ranges import Group

Model = TypeVar("Model", bound=Module)


def prepare_qat(
    model: Model,
    recipe: Recipe | str = "int8",
    *,
    skip: Iterable[Selector] | Selector = (),
    overrides: Overrides | None = None,
    weight_scales: str | None = None,
    input_scales: str = "average",
    momentum: float = 0.01,
    fold_batch_norm: bool | Mapping[str, str] = True,
    synchronize: Group = True,
) -> Model:
    """Makes the layers round as :func:`quantize_model`'s would, but keep training. It is in place.

    Make the optimizer afterwards, and call :func:`convert` once training is over.

    Args:
        weight_scales: "data", "average" or "learned", as for ``nn.FakeQuantize``. By default they
            are learned if the recipe searches for them, starting from what it finds, and otherwise
            taken from the data. Tables, heads and block formats always take theirs from the data.
        input_scales: "average" or "learned", for a recipe with static activations.
        fold_batch_norm: Whether `convert` will fold each batch norm that follows a convolution, or
            a dict from the names of convolutions to those of the batch norms to fold.
        synchronize: The process group that agrees on inputs' ranges; True is the default group.

    >>> model = torchq.prepare_qat(torch.nn.Linear(64, 8), "int4")
    >>> model(torch.randn(64)).sum().backward()
    >>> torchq.convert(model).weight.qtype
    'uint4'
    """
    recipe = Recipe.of(recipe)
    check_model(model)
    check_tracking("weight_scales", weight_scales or "data", momentum)
    if input_scales not in ("average", "learned"):
        raise ValueError(f"torchq: input_scales must be average or learned, not {input_scales!r}")
    with undoing(model):
        norms = folding.pairs(model, fold_batch_norm)
        jobs = plan(model, recipe, skip, overrides)
        for job in jobs:
            check_weight(job.name, job.layer.weight)
            quantizer = _weight_quantizer(job, weight_scales, momentum)
            for layer in job.layers.values():
                _prepare(layer, quantizer, job.recipe)
                if job.recipe._static:
                    layer.input_quantizer = nn.FakeQuantize(
                        job.recipe._static.qtype,
                        scales=input_scales,
                        momentum=momentum,
                        synchronize=synchronize,
                    ).to(layer.weight.device, layer.weight.dtype)
                    layer.input_quantizer.train(layer.training)
                if layer in norms and len(job.layers) == 1:
                    layer._folds, layer._norm_place = True, norms[layer]
        avoid_fused_paths(model)
    if not jobs:
        warnings.warn(
            "torchq: prepare_qat found no layer to prepare; torchq.report(model) says why",
            stacklevel=2,
        )
    return model


def _weight_quantizer(job: Job, scales: str | None, momentum: float) -> nn.FakeQuantize:
    weights, matrix = job.recipe.weights, matrix_of(job.layer)
    qtype, scheme = find_qtype(weights.qtype), scheme_of(weights)
    scales = scales or ("learned" if weights.search else "data")
    quantizer = nn.FakeQuantize(
        qtype.name,
        axis=scheme.axis,
        block_size=None if qtype.block else scheme.block_size,
        offsets=weights.offsets,
        scale_dtype=scale_dtype_for(reach_of(matrix), weights),
        scales="data" if job.is_table or qtype.block else scales,
        momentum=momentum,
        example=matrix,
        synchronize=False,
    )
    if quantizer.range is not None and weights.search and not matrix.is_meta:
        scale, _, offset, _ = choose_parameters(matrix.contiguous(), weights)
        scale = scale.to(quantizer.range.low.dtype)
        low = -qtype.top * scale if offset is None else offset + qtype.qmin * scale
        high = qtype.top * scale if offset is None else offset + qtype.qmax * scale
        quantizer._start_from(low, high)
    return quantizer.train(job.layer.training).requires_grad_(job.layer.weight.requires_grad)


def _prepare(layer: Any, quantizer: nn.FakeQuantize, recipe: Recipe) -> None:
    kind = kind_of(layer)
    layer.__class__, layer.weight_quantizer = PREPARED[kind], quantizer
    if issubclass(kind, nn.Linear):
        is_static, layer.input_quantizer = recipe._static is not None, None
        layer._on_cpu = plain_activations(recipe.cpu_activations, is_static)
        layer._on_cuda = plain_activations(recipe.cuda_activations, is_static)
    elif kind is nn.Embedding:
        layer._by_rows = not find_qtype(quantizer.qtype).has_tensor_scale
    else:
        layer._folds = False


def _prepared_layers(model: Module) -> dict[str, Any]:
    kinds = tuple(PREPARED.values())
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def freeze_ranges(model: Module, frozen: bool = True) -> None:
    """Stops every averaged or learned range from moving, or lets them again."""
    check_model(model)
    for module in model.modules():
        if isinstance(module, nn.FakeQuantize):
            module.freeze(frozen)


@torch.no_grad()
def convert(model: Model) -> Model:
    """Turns a prepared model into the one that :func:`quantize_model` builds. It is in place."""
    check_model(model)
    layers = _prepared_layers(model)
    if not layers:
        raise ValueError(
            "torchq: convert takes a model from prepare_qat, but this has no such layer"
        )
    for name, layer in layers.items():
        _check_convertible(name, layer)
    matrices: dict[Module, nn.Matrix] = {}
    unreached = []
    for name, layer in layers.items():
        if layer.weight_quantizer not in matrices:
            matrices[layer.weight_quantizer] = nn.Matrix(_trained_weight(layer))
        matrix, inputs = matrices[layer.weight_quantizer], getattr(layer, "input_quantizer", None)
        scale = None
        if inputs is not None and inputs.range.is_set():
            scale = inputs._stored_for(layer.weight.new_zeros(1)).scale
        elif inputs is not None:
            unreached.append(name)
        if getattr(layer, "_folds", False):
            layer.bias = folding.folded_bias(layer)
            folding.take_out(layer._norm_place[0], layer._norm())
        plain = (getattr(layer, each, ("",)) for each in ("_on_cpu", "_on_cuda"))
        on_cpu, on_cuda = (Activations(*each) if each[0] else None for each in plain)
        become(layer, matrix, on_cpu, on_cuda, scale)
    tell_transformers(model)
    if unreached:
        warnings.warn(
            f"torchq: training gave no nonzero input to {len(unreached)} of the layers, such as "
            f"{unreached[0]!r}, so they have no static scale",
            stacklevel=3,
        )
    return model


def _check_convertible(name: str, layer: Any) -> None:
    if type(layer) not in PREPARED.values() or hasattr(layer.weight, "to_local"):
        raise ValueError(
            f"torchq: can't convert {name!r}, which is sharded or wrapped; load its full "
            "state_dict into a plain prepared model, and convert that"
        )
    if "weight" not in layer._parameters:
        raise ValueError(f"torchq: can't convert {name!r}, whose weight is now computed")
    parts = [layer, layer._norm()] if getattr(layer, "_folds", False) else [layer]
    if parts[1:] and not folding.can_fold(*parts):
        raise ValueError(f"torchq: the batch norm of {name!r} has been replaced, or has a hook")
    for tensor in (t for part in parts for t in (*part.parameters(), *part.buffers())):
        if tensor.is_meta:
            raise ValueError(f"torchq: can't convert {name!r}, which is on the meta device")
        if tensor.is_floating_point():
            check_weight(name, tensor)


def _trained_weight(layer: Any) -> QTensor:
    quantizer, matrix = layer.weight_quantizer.eval(), matrix_of(layer).contiguous()
    if not getattr(layer, "_folds", False):
        return quantizer.quantize(matrix)  # type: ignore[no-any-return]
    early = layer._early_factor()
    matrix, late = matrix * early, layer._factor() / early
    parameters, scheme = quantizer._stored_for(matrix), quantizer._scheme(matrix)
    if not find_qtype(scheme.qtype).block:
        parameters = folding.scaled(parameters, scheme.qtype, late)
    values = quantizer(matrix) * late
    stored = encoding.encode(values, parameters, scheme, check=False)
    return QTensor(Cell(replace(stored, dtype=layer.weight.dtype)))
