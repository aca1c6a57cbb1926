"""Decides how each of a model's weights will be stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.nn import Module

from torchq._models import adapters
from torchq._models.obstacles import other_quantizer_of
from torchq._models.selection import Choice, Selection
from torchq._models.slots import Slot
from torchq._models.swapping import InputSchemes, fold_weight_norms, open_layers
from torchq._models.ties import Tie, find_ties
from torchq._qtypes import find_qtype
from torchq._recipes import ROTATED_INPUT, Recipe, Weights, plain_form


@dataclass(frozen=True, eq=False)
class PlannedMatrix:
    """One weight, with every place that holds it, by label.

    Attributes:
        recipe: Its `weights` are the ones that apply, and it has activations only if they do.
        is_table: Whether it belongs to an embedding or a head.
        asked: The recipe as it was given, or None if an override has settled the matrix.
    """

    slots: dict[str, Slot]
    recipe: Recipe
    is_table: bool
    float_bytes: int
    asked: Recipe | None

    @property
    def label(self) -> str:
        return next(iter(self.slots))

    @property
    def slot(self) -> Slot:
        return self.slots[self.label]

    @property
    def multiplying_slots(self) -> list[Slot]:
        """The places that multiply it by rows of inputs, unless any does so in another way."""
        slots = [slot for slot in self.slots.values() if not slot.kind.is_table]
        return slots if all(slot.kind.has_input_rows(slot.layer) for slot in slots) else []

    def obstacle_to(self, weights: Weights) -> str | None:
        """Says why it can't have these weights, if it can't."""
        kind = find_qtype(weights.qtype).k_quant
        if not (kind or weights.rotate):
            return None
        name = weights.qtype if kind else "rotated"
        if not all(slot.kind.takes_every_qtype for slot in self.slots.values()):
            return f"{name} weights, which are for linear layers, experts and embedding tables"
        if kind and (columns := self.slot.size[1]) % kind.width:
            return f"{name} weights, since its rows of {columns} are no multiple of {kind.width}"
        return None

    @property
    def wants_hessian(self) -> bool:
        return self.recipe.gptq and bool(self.multiplying_slots)

    @property
    def watched_slots(self) -> list[Slot]:
        """The places whose calls calibration needs to see."""
        if self.recipe._static:
            return list(self.slots.values())
        return self.multiplying_slots if self.recipe.gptq or self.recipe.weights.search else []

    def stored_as(self, weights: Weights, *, exactly: bool = False) -> "PlannedMatrix":
        """Plans it with these weights, or those that its kind prefers, and activations to suit."""
        first = self.slot
        assert self.asked is not None
        if obstacle := self.obstacle_to(weights):
            if exactly:
                raise ValueError(f"torchq: {self.label!r} can't have {obstacle}")
            weights = plain_form(weights)
        if not (exactly or self.is_table):
            weights = first.kind.choose_weights(weights, columns=first.size[1])
        own = replace(self.asked, weights=weights)
        if weights.rotate:
            # Even a head rounds its input, since no other kernel is fast.
            own = replace(
                own._without_static(), cpu_activations=own.cpu_activations and ROTATED_INPUT
            )
        elif self.asked.weights.rotate and own.cpu_activations == ROTATED_INPUT:
            own = replace(own, cpu_activations=replace(ROTATED_INPUT, block_size=32))
        rounding = [slot.kind.rounds_inputs for slot in self.slots.values()]
        if not (any(rounding) if weights.rotate else rounding[0] and not self.is_table):
            own = replace(own, cpu_activations=None, cuda_activations=None)
        if not first.kind.takes_static_scales:
            own = own._without_static()
        for slot in self.slots.values():
            own = slot.kind.choose_activations(slot.layer, own)
        return replace(self, recipe=own)

    def input_schemes(self, *, is_static: bool) -> InputSchemes:
        each = self.recipe.cpu_activations, self.recipe.cuda_activations
        scheme_of = self.slot.kind.input_scheme
        return InputSchemes(*(scheme_of(a, is_static=is_static) if a else None for a in each))


@dataclass(frozen=True, eq=False)
class Job:
    """Layers that change together, because they share weights, and the matrices that they get."""

    layers: list[Any]
    matrices: list[PlannedMatrix]

    @property
    def label(self) -> str:
        return self.matrices[0].label


@dataclass(frozen=True)
class Plan:
    """What is to be done to a model.

    Attributes:
        withheld: The jobs that would be done too, if their layers weren't to be kept floating.
        skipped: The modules that the caller asked to leave.
    """

    jobs: list[Job]
    withheld: list[Job]
    skipped: set[Module]


def plan(
    model: Module,
    selection: Selection,
    kept: Mapping[Module, str],
    *,
    usual: Mapping[str, Weights] | None = None,
    is_training: bool = False,
) -> Plan:
    """Plans the jobs, and opens the layers, such as attention, whose children they need.

    Args:
        kept: Layers that stay floating whatever the selection says, each with the reason.
        usual: For some matrices, by label, the weights that take the place of the recipe's.
        is_training: If not, it also folds weight norms. Training needs them as they are.
    """
    kept = {**adapters.layers_to_keep(model), **kept}
    choices = selection.choices(model, strict=False)
    _check_no_other_quantizer(model, choices)
    selected = [m for m, choice in choices.items() if choice and m not in kept]
    open_layers(selected)
    if not is_training:
        fold_weight_norms(selected)
    # A name may refer to a child that only opening has made.
    choices, heads = selection.choices(model, strict=True), _heads(model)
    result = Plan([], [], skipped={module for module, choice in choices.items() if not choice})
    for tie in find_ties(model):
        chosen = [choices[layer] for layer in tie.layers.values()]
        if all(chosen) and not tie.obstacle(kept={}):
            is_kept = any(layer in kept for layer in tie.layers.values())
            jobs = result.withheld if is_kept else result.jobs
            jobs.append(_job(tie, chosen, selection.recipe, heads, usual or {}))
            for each in jobs[-1].matrices if is_training else ():
                if (weights := each.recipe.weights).rotate or find_qtype(weights.qtype).k_quant:
                    raise ValueError(
                        f"torchq: {'rotated' if weights.rotate else weights.qtype} weights can't "
                        "be trained through their rounding; prepare with a recipe such as 'int4', "
                        "or train adapters beside the quantized model"
                    )
    return result


def _check_no_other_quantizer(model: Module, choices: dict[Module, Choice]) -> None:
    for name, module in model.named_modules():
        if choices[module] and (library := other_quantizer_of(module)):
            raise ValueError(
                f"torchq: {library} has already quantized {name or 'this layer'!r}; start from "
                "the float model, or dequantize this one first"
            )


def _heads(model: Module) -> list[Any]:
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return [adapters.unwrapped(getter()) for getter in getters if getter is not None]


def _job(
    tie: Tie, choices: list[Choice], default: Recipe, heads: list[Any], usual: Mapping[str, Weights]
) -> Job:
    choice = next((choice for choice in choices if choice is not default), default)
    recipe = choice if isinstance(choice, Recipe) else default
    matrices = []
    for slots in tie.weights:
        first = next(iter(slots.values()))
        is_table = any(slot.kind.is_table or slot.layer in heads for slot in slots.values())
        asked = PlannedMatrix(slots, recipe, is_table, first.weight.nbytes, asked=recipe)
        if isinstance(choice, Weights):
            planned = asked.stored_as(choice, exactly=True)
        else:
            weights = recipe.embeddings if is_table else recipe.weights
            planned = asked.stored_as(usual.get(asked.label, weights))
        matrices.append(planned if choice is default else replace(planned, asked=None))
    return Job(list(tie.layers.values()), matrices)
