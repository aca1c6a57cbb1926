"""Gathers what calibration needs to know of each layer's inputs."""

from collections.abc import Iterable, Iterator
from typing import Literal

import torch
from torch import Tensor

from torchq._calibration.input_means import InputMeans
from torchq._calibration.sensitivity import Sensitivity
from torchq._models.plan import PlannedMatrix
from torchq._models.slots import Slot
from torchq._rounding.corrections import Statistics
from torchq._rounding.products import add_products, mirror
from torchq._rounding.static_ranges import Histogram
from torchq._torch_internals import outside_dispatch_modes
from torchq.nn._kinds.kind import Call

Modality = Literal["images", "text", "rows"]

# The guess that inputs are unrelated counts for this many rows of data for each column.
_PRIOR_ROWS = 0.6
# For text it has this share more, however long the sample is, since other subjects differ.
_TEXT_PRIOR = 1.2
# Floors the Hessian's diagonal at this share of its mean, since a few images miss some channels.
_IMAGE_FLOOR = 0.3
# Products are taken of a quarter as many rows as there are columns, within these bounds.
_FEWEST_ROWS, _MOST_ROWS = 256, 512
# A row may differ from the float model's by this share of its norm.
_MOST_DRIFT = 0.7
# A token counts as if it had at most this many times the median norm. Later norms make light of a
# massive one's error, and fitting that would cost all other tokens dearly.
_LOUDEST = 100


class Observer:
    """Sums up the input rows that one matrix meets, in every layer that holds it.

    Attributes:
        moments: For each band of the matrix's rows, the Hessian if GPTQ needs it. That is the sum
            of products of each pair of inputs. Otherwise its diagonal, if a search needs that.
        histograms: The magnitudes of each layer's inputs, if they are to have a static scale.
        summaries: Whatever else each such layer's kind gathers.
    """

    def __init__(self, planned: PlannedMatrix, modality: Modality = "rows") -> None:
        self.planned, self.was_reached, self._modality = planned, False, modality
        self.wants_hessian = planned.wants_hessian
        self.wants_squares = planned.recipe.weights.search and bool(planned.multiplying_slots)
        self.moments: dict[int, Tensor] = {}
        # For each band, its count of rows, the sum of their squared norms and of those squared.
        self._counts: dict[int, Tensor] = {}
        self._drift: Tensor | None = None
        self._waiting: dict[int, list[tuple[Tensor, Tensor | None]]] = {}
        self._means = InputMeans()
        static = planned.slots.values() if planned.recipe._static else ()
        self.histograms = {slot: Histogram() for slot in static}
        self.summaries: dict[Slot, Tensor | None] = {}

    def watch(self, slot: Slot, call: Call, exact: Call | None = None) -> None:
        """Adds a call. `exact` is the same one in the float model, if that is known."""
        if self.histograms:
            for values in self._checked(slot.kind.rounded_values(slot.layer, slot.name, call)):
                self.histograms[slot].add(values)
                self.summaries[slot] = slot.kind.summarize_call(
                    slot.layer, call, self.summaries.get(slot)
                )
        if not (self.wants_hessian or self.wants_squares):
            return
        has_reference = (
            exact is not None and self._has_one_input and _shape_of(exact) == _shape_of(call)
        )
        references = (
            slot.kind.input_rows(slot.layer, slot.name, exact) if exact and has_reference else None
        )
        for band, given in slot.kind.rows_by_band(slot.layer, slot.name, call):
            reference = None if references is None else next(references)
            for rows in self._checked([given]):
                # The model's products may be watched, which would slow each small step here.
                with outside_dispatch_modes():
                    self._add(band, rows, reference)

    @property
    def _has_one_input(self) -> bool:
        """Whether the matrix has one set of inputs, so that it can be moved to suit them."""
        slot = self.planned.slot
        is_single = len(self.planned.slots) == 1 and slot.kind.bands(slot.layer) == 1
        return is_single and self.wants_hessian

    @property
    def prior_for_other_subjects(self) -> float:
        """The prior's further share for text. Rotated weights lose by it, on any subject."""
        return _TEXT_PRIOR * (self._modality == "text" and not self.planned.recipe.weights.rotate)

    def _checked(self, inputs: Iterable[Tensor]) -> Iterator[Tensor]:
        for values in filter(Tensor.numel, inputs):
            check_input(self.planned.label, values)
            self.was_reached = True
            yield values.float()

    def _add(self, band: int, rows: Tensor, reference: Tensor | None) -> None:
        norms = torch.linalg.vector_norm(rows, dim=1)
        gaps = None if reference is None else reference.float() - rows
        if gaps is not None:
            # A row that is so far off is another token's, in a model that chooses among them.
            gaps[torch.linalg.vector_norm(gaps, dim=1) > _MOST_DRIFT * norms] = 0
        if self._has_one_input:
            self._means.add(rows, norms, gaps)
        if self._modality == "text" and norms.max() > (most := _LOUDEST * norms.median()) > 0:
            gains = (most / norms[:, None]).clamp(max=1)
            rows, gaps = rows * gains, None if gaps is None else gaps * gains
        counts = torch.stack([norms.cpu().double().pow(power).sum() for power in (0, 2, 4)])
        self._counts[band] = counts + self._counts.get(band, 0)
        sums = self.moments.get(band)
        if not self.wants_hessian:
            self.moments[band] = rows.square().sum(0) + (0 if sums is None else sums)
            return
        self._waiting.setdefault(band, []).append((rows.clone(), gaps))
        enough = min(max(rows.shape[1] // 4, _FEWEST_ROWS), _MOST_ROWS)
        if sum(len(each) for each, _ in self._waiting[band]) >= enough:
            self._multiply_waiting(band)

    def _multiply_waiting(self, band: int) -> None:
        """Adds many rows' products at once, since each addition reads the whole Hessian."""
        waiting = self._waiting.pop(band)
        rows = torch.cat([each for each, _ in waiting])
        self.moments[band] = add_products(self.moments.get(band), rows)
        if any(gaps is not None for _, gaps in waiting):
            gaps = torch.cat([0 * each if gaps is None else gaps for each, gaps in waiting])
            self._drift = add_products(self._drift, rows, gaps)

    @property
    def row_count(self) -> int:
        return int(sum(counts[0] for counts in self._counts.values()))

    @property
    def mean_rows(self) -> Tensor | None:
        """The mean input and the float model's, as two rows, if the output can be corrected."""
        return self._means.estimate()

    def take_moments(self) -> list[Tensor]:
        """Returns the moments of every band, or none if calibration gathered none.

        Bands share the rows out, so some get few. One that got none has zeros, which mean no data.
        """
        for band in list(self._waiting):
            self._multiply_waiting(band)
        seen, self.moments = self.moments, {}
        for each in seen.values() if self.wants_hessian else ():
            mirror(each)
        if not seen:
            return []
        bands = self.planned.slot.kind.bands(self.planned.slot.layer)
        for band, (count, total, of_squares) in self._counts.items():
            if total > 0 and (bands > 1 or self.wants_hessian):
                # Rows that a router has scaled unequally tell as much as fewer equal ones.
                rows = float(total**2 / of_squares if bands > 1 else count)
                _add_prior(seen[band], rows, self.prior_for_other_subjects)
            if self._modality == "images" and self.wants_hessian:
                seen[band].diagonal().add_(_IMAGE_FLOOR * seen[band].diagonal().mean())
        nothing = torch.zeros_like(next(iter(seen.values())))
        return [seen.get(band, nothing) for band in range(bands)]

    def take_statistics(self, sensitivities: dict[Slot, Sensitivity]) -> Statistics:
        """Returns all that is known of the matrix, given how the model's result depends on it."""
        planned, moments, drift = self.planned, self.take_moments(), self._drift
        self._drift = None
        if not planned.is_table:
            own = sensitivities.get(planned.slot) if self._has_one_input else None
            return Statistics(moments, drift, own.pairs if own else None)
        looking_up = [slot for slot in planned.slots.values() if slot.kind.is_table]
        if not looking_up:
            return Statistics(moments, drift)
        # A row's error reaches the result once as a looked-up row, and once more through a head.
        parts = [sensitivities.get(slot) for slot in looking_up]
        costs = [each.pairs.clone() for each in parts if each and each.pairs is not None]
        if not costs:
            return Statistics()
        _add_prior(total := sum(costs[1:], costs[0]), sum(each.rows for each in parts if each))
        heads = [sensitivities.get(slot) for slot in planned.multiplying_slots]
        if moments and moments[0].ndim == 2:
            weight = sum(each.total for each in heads if each) / self.row_count
            total.add_(moments[0].to(total.device), alpha=weight)
        return Statistics([total])


def check_input(label: str, values: Tensor) -> None:
    if values.numel() and not torch.stack(values.detach().aminmax()).abs().max() < 2.0**48:
        raise ValueError(
            f"torchq: during calibration, {label!r} got an input that is not finite, or too large "
            "to square"
        )


def _shape_of(call: Call) -> torch.Size:
    """A packed sequence has its rows as `data`, and so has a tensor."""
    return call.input.data.shape  # type: ignore[no-any-return]


def _add_prior(moments: Tensor, rows: float, more: float = 0) -> None:
    """Makes moments that come from few rows trust them less, in place.

    GPTQ would otherwise fit those rows alone, and do worse on others than with no data at all.
    """
    squares = moments.diagonal() if moments.ndim == 2 else moments
    squares += (_PRIOR_ROWS * len(squares) / rows + more) * (squares + squares.median()) / 2
