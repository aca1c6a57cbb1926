"""Gives a model the layers that any format's reader has found, while `from_pretrained` runs."""

import re
import warnings
from collections import Counter
from typing import Any

import torch
from torch.nn import Module

from torchq import nn
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.prequantized import RebuiltLoading, tie_absent_heads
from torchq._memory import release_freed_memory, release_mapped_pages
from torchq._models.modules import joined
from torchq._models.obstacles import obstacle
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import InputSchemes, QuantizedWeight, adopt_quantized_weights
from torchq._qtypes import find_qtype
from torchq._recipes import Recipe, input_scheme_of
from torchq._storage.formats.codes import Codes, stacked
from torchq._storage.formats.source import Encoded, Source, is_wide_float, reading_layer

# These round an input, an output or the cache. The weights mean the same without them.
_STATIC_SCALE = re.compile(
    r"\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale|zero_point)$"
)


class ForeignLoading(RebuiltLoading):
    """Converts one matrix at a time. transformers then loads what is left in the source."""

    def __init__(self, model: Any, source: Source) -> None:
        self._model, self._source = model, source
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._place_of = internals.places_of_stored_names(model)
        # The model is being built on the meta device.
        with torch.device("cpu"):
            floats = self._checked_floats()
            by_layer: dict[str, dict[str, list[Encoded]]] = {}
            for target, pieces in self._pieces_by_parameter().items():
                layer, _, role = target.rpartition(".")
                by_layer.setdefault(layer, {})[role] = pieces
            for name, own in by_layer.items():
                with reading_layer(name):
                    self._install(name, own)
                release_freed_memory()
        tie_absent_heads(model, lambda name: name not in floats)
        super().__init__(model)

    def _matrix_for(self, stand_in: nn.Matrix, *, is_only: bool) -> nn.Matrix:
        return stand_in if is_only else nn.Matrix(stand_in.forward())  # type: ignore[arg-type]

    def _checked_floats(self) -> set[str]:
        """Returns the parameters that the source has as floats."""
        targets, static_scales, known = set(), [], self._model.state_dict()
        for name, tensor in list(self._source.tensors.items()):
            target, position = self._place_of(name)
            # AutoGPTQ gives every layer a bias, and older files give symmetric ones a zero point.
            is_nothing = name.endswith((".bias", ".weight_zero_point")) and target not in known
            if target not in known and _STATIC_SCALE.search(name):
                static_scales.append(name)
                del self._source.tensors[name]
            elif is_nothing and not tensor.float().any():
                del self._source.tensors[name]
            if (parameter := self._parameters.get(target)) is None:
                continue
            with reading_layer(name):
                if parameter.is_floating_point() and not is_wide_float(tensor):
                    raise ValueError(f"it is {tensor.dtype}, but has no scales that torchq knows")
                if position == () and tensor.shape != parameter.shape:
                    raise ValueError(_mismatch(tensor.shape, parameter.shape))
            targets.add(target)
        if static_scales:
            warnings.warn(
                f"torchq: {len(static_scales)} static scales, such as {static_scales[0]!r}, are "
                "not used; the inputs and the cache will be floating, or scaled in each call",
                stacklevel=1,
            )
        return targets

    def _pieces_by_parameter(self) -> dict[str, list[Encoded]]:
        """Checkpoints have a layer for each expert, where the model has one stack for all."""
        found: dict[str, dict[tuple[int, ...], Encoded]] = {}
        for name, encoded in self._source.matrices.items():
            target, position = self._place_of(name)
            # A classifier has no use for a language model's head.
            if name == "lm_head.weight" and self._model.get_output_embeddings() is None:
                continue
            if target not in self._parameters and internals.is_known_to_be_unused(
                self._model, name
            ):
                continue
            with reading_layer(name):
                if target not in self._parameters:
                    raise ValueError(f"a {type(self._model).__name__} has no such weight")
                if position is None:
                    raise ValueError("transformers rearranges it in a way that codes can't follow")
                if found.setdefault(target, {}).setdefault(position, encoded) is not encoded:
                    raise ValueError("it is stored twice, under different names")
        for target, own in found.items():
            experts = Counter(position[0] for position in own if position)
            if experts and (max(experts) >= len(experts) or len(set(experts.values())) > 1):
                raise ValueError(f"torchq: can't load {target!r}: some of its experts are missing")
        return {target: [own[key] for key in sorted(own)] for target, own in found.items()}

    def _install(self, name: str, own: dict[str, list[Encoded]]) -> None:
        layer = self._model.get_submodule(name)
        slots = {slot.name: slot for slot in slots_of(layer)}
        if slots.keys() != own.keys() or obstacle(layer):
            return self._decode(name, layer, own, slots)
        weights = {}
        for role, slot in slots.items():
            codes = _read(own[role], slot.size)
            if codes.order is not None and not slot.kind.reorders_inputs:
                raise ValueError(f"torchq can't reorder the inputs of a {slot.kind.name}")
            dtype = internals.dtype_of_layer(self._model, name, slot.weight.dtype)
            is_head = layer is self._model.get_output_embeddings()
            inputs = InputSchemes() if is_head else _input_schemes(own[role][0].recipe, codes)
            matrix = nn.Matrix(codes.as_qtensor(dtype))
            weights[slot] = QuantizedWeight(matrix, inputs, input_order=codes.order)
            if codes.order is not None:
                self._source.tensors[joined(name, slot.attributes.input_order)] = codes.order
        adopt_quantized_weights(layer, weights)

    def _decode(
        self, name: str, layer: Module, own: dict[str, list[Encoded]], slots: dict[str, Slot]
    ) -> None:
        """Serves a layer that torchq never quantizes, such as a router, or one that is half so."""
        if slots:
            warnings.warn(f"torchq: {name!r} can't hold these codes, and is floating", stacklevel=1)
        for role, pieces in own.items():
            slot, shape = slots.get(role), getattr(layer, role).shape
            codes = _read(pieces, slot.size if slot else tuple(shape))
            values = codes.as_qtensor(torch.float32).dequantize()
            values = values if codes.order is None else values[:, codes.order.argsort()]
            values = slot.kind.as_weight(layer, role, values) if slot else values
            self._source.tensors[joined(name, role)] = values.contiguous()


def _read(pieces: list[Encoded], size: tuple[int, ...]) -> Codes:
    codes = stacked([piece.read() for piece in pieces])
    if codes.codes.shape != size:
        raise ValueError(_mismatch(codes.codes.shape, size))
    for piece in pieces:
        for part in piece.parts:
            release_mapped_pages(part)
    return codes


def _mismatch(stored: tuple[int, ...], expected: tuple[int, ...]) -> str:
    return f"it is {list(stored)} in the file, but the config makes it {list(expected)}"


def _input_schemes(recipe: Recipe, codes: Codes) -> InputSchemes:
    """On the CPU, only weights whose levels are integers have a kernel for a rounded input."""
    qtype = find_qtype(codes.qtype)
    cpu = recipe.cpu_activations if qtype.is_integer or qtype.k_quant else None
    both = cpu, recipe.cuda_activations
    return InputSchemes(*(input_scheme_of(each, is_static=False) for each in both))
