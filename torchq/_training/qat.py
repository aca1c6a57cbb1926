"""Prepares a model for quantization-aware training, and converts it afterwards."""

import warnings
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._memory import release_freed_memory
from torchq._migrations.state_dicts import mark_prepared
from torchq._migrations.trainable_layers import expect_quantizers
from torchq._models import batch_norms, offloading
from torchq._models.float_layers import warn_of_large_floating_layers
from torchq._models.listeners import notify_model_changed, notify_model_will_change
from torchq._models.modules import Model, check_model, rollback_on_error
from torchq._models.parent_modules import adjust_parents
from torchq._models.plan import Job, PlannedMatrix, plan
from torchq._models.selection import Overrides, Selection, Selector
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import (
    InputSchemes,
    QuantizedWeight,
    Quantizers,
    adopt_quantized_weights,
    attach_quantizers,
)
from torchq._qtypes import find_qtype
from torchq._quantize_model import check_weight
from torchq._recipes import Recipe
from torchq._rounding.scale_search import (
    choose_parameters,
    max_magnitude,
    scale_dtype_for,
    scheme_of,
)
from torchq._tensor.qtensor import QTensor
from torchq._torch_internals import parameter_table
from torchq.nn._combining import own_class_of
from torchq.nn._fake_quantize import check_tracking
from torchq.nn._layers import PreparedLayer
from torchq.nn._ranges import Group


@torch.inference_mode(False)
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
    """Makes the layers round as `quantize_model`'s would, but keep training. It is in place.

    Make the optimizer afterwards, and call `convert` once training is over.

    Args:
        model: A float module, with any pretrained weights already loaded.
        recipe: A preset's name or a `Recipe`, as for `torchq.quantize_model`.
        skip: Modules to leave, as for `torchq.quantize_model`.
        overrides: Other recipes for some modules, as for `torchq.quantize_model`.
        weight_scales: "data", "average" or "learned", as for ``nn.FakeQuantize``. By default they
            are learned if the recipe searches for them, starting from what it finds, and otherwise
            taken from the data. Tables, heads and block formats always take theirs from the data.
        input_scales: "average" or "learned", for a recipe with static activations.
        momentum: A batch's share of an averaged range.
        fold_batch_norm: Whether `convert` will fold each batch norm that follows a convolution, or
            a dict from the names of convolutions to those of the batch norms to fold.
        synchronize: The process group that agrees on inputs' ranges; True is the default group.

    Examples:
        >>> model = torchq.prepare_qat(torch.nn.Linear(64, 8), "int4")
        >>> model(torch.randn(64)).sum().backward()
        >>> torchq.convert(model).weight.qtype
        'uint4'
    """
    selection = Selection(Recipe.of(recipe), skip, overrides)
    check_model(model)
    check_tracking("weight_scales", weight_scales or "data", momentum)
    if input_scales not in ("average", "learned"):
        raise ValueError(f"torchq: input_scales must be average or learned, not {input_scales!r}")

    def quantizers_for(job: Job) -> dict[Slot, Quantizers]:
        quantizers = {}
        for planned in job.matrices:
            weight, static = planned.slot.weight, planned.recipe._static
            check_weight(planned.label, weight)
            shared = _weight_quantizer(planned, weight_scales, momentum)
            inputs = planned.input_schemes(is_static=static is not None)
            for label, slot in planned.slots.items():
                for_input = None
                if static is not None:
                    is_shifted = slot.kind.has_input_zero_point
                    for_input = nn.FakeQuantize(
                        "uint8" if is_shifted else static.qtype,
                        symmetric=not is_shifted,
                        scales=input_scales,
                        momentum=momentum,
                        synchronize=synchronize,
                    )
                    for_input.range._peers.tag = zlib.crc32(label.encode()) % 2**24  # type: ignore[union-attr]
                    for_input.to(weight.device, weight.dtype).train(slot.layer.training)
                quantizers[slot] = Quantizers(shared, inputs, for_input)
        return quantizers

    notify_model_will_change(model)
    offloading.index(model)
    _make_trainable(model)
    with rollback_on_error(model):
        norms = batch_norms.find_norms(model, fold_batch_norm)
        planned = plan(model, selection, kept={}, is_training=True)
        for job in planned.jobs:
            with offloading.editing(job.layers):
                quantizers = quantizers_for(job)
                for layer in job.layers:
                    attach_quantizers(layer, quantizers)
                mark_prepared(job.layers)
            if len(job.layers) == 1 and job.layers[0] in norms:
                job.layers[0]._pair(norms[job.layers[0]], fold_batch_norm is True)
                offloading.bring_back(batch_norms.with_norm(job.layers[0])[1])
        adjust_parents(model)
    for job in planned.withheld:
        with offloading.reading(job.layers):
            quantizers = quantizers_for(job)
        for layer in job.layers:
            expect_quantizers(layer, quantizers)
    if not planned.jobs:
        warnings.warn(
            "torchq: prepare_qat found no layer to prepare; torchq.report(model) says why",
            stacklevel=3,
        )
    warn_of_large_floating_layers(model, planned.skipped, stacklevel=3, is_training=True)
    return model


def _make_trainable(model: Module) -> None:
    """Turns the tensors that were made in inference mode into normal ones, in place."""
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, Parameter) and tensor.is_inference():
            copy = tensor.detach().clone()
            normal = Parameter(copy, tensor.requires_grad) if type(tensor) is Parameter else copy
            vars(normal).update(vars(tensor))
            torch.utils.swap_tensors(tensor, normal)


def _weight_quantizer(
    planned: PlannedMatrix, scales: str | None, momentum: float
) -> nn.FakeQuantize:
    slot, weights = planned.slot, planned.recipe.weights
    matrix = slot.as_matrix()
    qtype, scheme = find_qtype(weights.qtype), scheme_of(weights)
    scales = scales or ("learned" if weights.search else "data")
    quantizer = nn.FakeQuantize(
        qtype.name,
        axis=scheme.axis,
        block_size=None if qtype.block else scheme.block_size,
        offsets=weights.offsets,
        scale_dtype=scale_dtype_for(max_magnitude(matrix), weights),
        scales="data" if planned.is_table or qtype.block else scales,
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
    return quantizer.train(slot.layer.training).requires_grad_(slot.weight.requires_grad)


def freeze_ranges(model: Module, frozen: bool = True) -> None:
    """Stops every averaged or learned range from moving, or lets them again.

    Args:
        model: A prepared model, or any module that holds a `FakeQuantize`.
        frozen: False lets the ranges move again.

    Examples:
        >>> rounding = torchq.nn.FakeQuantize("int4", scales="average", momentum=0.5)
        >>> _ = rounding(torch.tensor([7.0]))
        >>> torchq.freeze_ranges(rounding)
        >>> rounding(torch.tensor([21.0]))
        tensor([7.])
    """
    check_model(model)
    quantizers = [module for module in model.modules() if isinstance(module, nn.FakeQuantize)]
    offloading.index(model)
    if any(map(offloading.holds, quantizers)):
        raise ValueError("torchq: can't freeze ranges that accelerate has offloaded")
    for module in quantizers:
        module.freeze(frozen)


@torch.inference_mode(False)
@torch.no_grad()
def convert(model: Model) -> Model:
    """Turns a prepared model into the one that `quantize_model` builds. It is in place.

    Args:
        model: A model that `torchq.prepare_qat` has prepared.

    Examples:
        >>> prepared = torchq.prepare_qat(torch.nn.Linear(64, 8), "int8")
        >>> torchq.convert(prepared).matrix
        Matrix(8x64, qtype=int8, axis=0)
    """
    check_model(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, PreparedLayer)}
    if not layers:
        raise ValueError(
            "torchq: convert takes a model from prepare_qat, but this has no such layer"
        )
    offloading.index(model)
    for name, layer in layers.items():
        with offloading.reading(batch_norms.with_norm(layer)):
            _check_convertible(name, layer)
    # Tied layers share a quantizer, and so come to share a matrix.
    matrices: dict[Module, nn.Matrix] = {}
    unreached = []
    for name, layer in layers.items():
        with offloading.editing(batch_norms.with_norm(layer)):
            weights = {}
            for slot in slots_of(layer):
                quantizer = getattr(layer, slot.attributes.weight_quantizer).eval()
                if quantizer not in matrices:
                    matrices[quantizer] = nn.Matrix(_trained_weight(slot, quantizer))
                for_input = getattr(layer, slot.attributes.input_quantizer, None)
                static: tuple[Any, ...] = ()
                if for_input is not None and not (static := _trained_input(slot, for_input)):
                    unreached.append(slot.label(name))
                weights[slot] = QuantizedWeight(
                    matrices[quantizer], InputSchemes.of(layer), *static
                )
            batch_norms.fold_bias_and_remove_norm(layer)
            adopt_quantized_weights(layer, weights)
        release_freed_memory()
    adjust_parents(model)
    notify_model_changed(model)
    if unreached:
        warnings.warn(
            f"torchq: training gave no nonzero input to {len(unreached)} of the layers, such as "
            f"{unreached[0]!r}, so they have no static scale",
            stacklevel=4,
        )
    return model


def _check_convertible(name: str, layer: Any) -> None:
    for slot in slots_of(layer):
        is_plain = type(layer) is slot.kind.prepared_class or own_class_of(layer)
        if not is_plain or hasattr(slot.weight, "to_local"):
            raise ValueError(
                f"torchq: can't convert {name!r}, which is sharded or wrapped; load its full "
                "state_dict into a plain prepared model, and convert that"
            )
        if slot.name not in parameter_table(layer):
            raise ValueError(f"torchq: can't convert {name!r}, whose weight is now computed")
    parts = batch_norms.with_norm(layer)
    if parts[1:] and not batch_norms.can_fold(*parts):
        raise ValueError(f"torchq: the batch norm of {name!r} has been replaced, or has a hook")
    for tensor in (t for part in parts for t in (*part.parameters(), *part.buffers())):
        if tensor.is_meta:
            raise ValueError(f"torchq: can't convert {name!r}, which is on the meta device")
        if tensor.is_floating_point():
            check_weight(name, tensor)


def _trained_weight(slot: Slot, quantizer: nn.FakeQuantize) -> QTensor:
    matrix = slot.as_matrix().contiguous()
    if batch_norms.is_paired(slot.layer):
        return batch_norms.folded_weight(slot.layer, matrix, quantizer)
    return quantizer.quantize(matrix)


def _trained_input(slot: Slot, quantizer: Any) -> tuple[Tensor, ...]:
    """Returns an input's static scale and any zero point, or nothing if it never had a range."""
    if not quantizer.range.is_set():
        return ()
    scale, zero_point, *_ = quantizer._stored_for(slot.weight.new_zeros(1))
    return (scale,) if zero_point is None else (scale, zero_point.round().clamp(0, 255))
