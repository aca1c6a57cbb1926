"""What became of each of a model's layers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from html import escape
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import _text
from torchq._calibration.batches import Batch, listed
from torchq._linear_op import InputScheme, describe_blocks
from torchq._models import offloading, torch_ao_layers
from torchq._models.dtype_anchor import Anchor
from torchq._models.float_layers import float_bytes, floating_reasons, own_parameters
from torchq._models.modules import check_model, rollback_on_error
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import InputSchemes
from torchq._qtypes import find_qtype
from torchq._report import error_metrics, fusion
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme
from torchq.nn._layers import QuantizedLayer

_ERRORS = "weight_error", "output_error"
_MOST_NAMES = 8


@dataclass(frozen=True)
class Row:
    """A layer has a `scheme`, or the `reason` that it has none. Tied bytes count once."""

    name: str
    kind: str
    scheme: str | None
    reason: str | None
    tied_to: str | None
    bytes_before: int
    bytes_after: int
    weight_error: float | None = None
    output_error: float | None = None
    fused: bool | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """What `torchq.report` returns. It prints as a table.

    An error is the norm of a difference, divided by the norm of the reference. A quantized layer
    that the inputs never call has no `output_error`, and each printed form names those layers.

    Attributes:
        rows: A record for each layer, with `name`, `kind`, `scheme`, `reason`, `tied_to`,
            `bytes_before`, `bytes_after`, `weight_error`, `output_error` and `fused`.
            ``pandas.DataFrame`` takes them. In a fused model, `fused` says whether any call so far
            has run a quantized layer in the engine.
        output_error: The error of the model's first floating result, other than a loss.
        divergence: For logits, the mean KL divergence of the predictions from the reference's.
        agreement: For logits, the share of predictions whose likeliest class is the reference's.
        left_to_torch: In a fused model, a line for each module that runs its own code and for each
            kind of op that torch runs, with the reason. It is None if the model isn't fused.

    Examples:
        >>> found = torchq.report(torchq.quantize_model(torch.nn.Linear(256, 64, bias=False)))
        >>> found.bytes_before, found.bytes_after, found.rows[0].kind
        (65536, 16640, 'Linear')
    """

    rows: tuple[Row, ...]
    output_error: float | None = None
    divergence: float | None = None
    agreement: float | None = None
    left_to_torch: tuple[str, ...] | None = None

    @property
    def bytes_before(self) -> int:
        """The bytes that the layers' weights take in floating point."""
        return sum(row.bytes_before for row in self.rows)

    @property
    def bytes_after(self) -> int:
        """The bytes that the layers' weights take now."""
        return sum(row.bytes_after for row in self.rows)

    def worst(self, count: int = 10) -> list[Row]:
        """Lists the layers with the greatest error of output, or without inputs of weight."""
        field = self._error_field()
        known = [row for row in self.rows if getattr(row, field) is not None]
        return sorted(
            known, key=lambda row: (getattr(row, field) <= torch.inf, -getattr(row, field))
        )[:count]

    def plot(self, count: int = 20, axes: Any = None) -> Any:
        """Draws the worst layers as bars, and returns matplotlib's Axes."""
        field, rows = self._error_field(), self.worst(count)[::-1]
        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots(figsize=(8, 1 + len(rows) / 4), layout="constrained")[1]
        axes.barh(range(len(rows)), [100 * getattr(row, field) for row in rows])
        axes.set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
        axes.set_xlabel(f"{field.replace('_', ' ')}, %")
        if missed := self._not_run():
            axes.set_title(f"The inputs didn't run {len(missed)} of the quantized layers")
        return axes

    def brief(self, count: int = 5) -> str:
        """Returns the summary, below a table of just the worst layers if errors are known."""
        if not self._measured():
            return self._summary()
        return f"{_text.as_text(self._cells(self.worst(count)), 3)}\n{self._summary()}"

    def __repr__(self) -> str:
        return f"{_text.as_text(self._cells(self.rows), 3)}\n{self._summary()}"

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{escape(line)}</p>" for line in self._summary().splitlines())
        return _text.as_html(self._cells(self.rows), 3) + lines

    def _measured(self) -> list[str]:
        return [f for f in _ERRORS if any(getattr(row, f) is not None for row in self.rows)]

    def _error_field(self) -> str:
        if not self._measured():
            raise ValueError("torchq: this report has no errors; they need a reference")
        return self._measured()[-1]

    def _not_run(self) -> dict[str, float]:
        """If there were inputs, gives the weight error of each quantized layer that they missed."""
        if self.output_error is None and "output_error" not in self._measured():
            return {}
        missed = (row for row in self.rows if row.output_error is None)
        return {row.name: row.weight_error for row in missed if row.weight_error is not None}

    def _cells(self, rows: Iterable[Row]) -> list[list[str]]:
        missed = self._not_run()
        measured = _ERRORS if missed else self._measured()
        cells = [["layer", "kind", "scheme", "before", "after"]]
        cells[0] += [field.replace("_", " ") for field in measured]
        for row in rows:
            scheme = row.scheme or f"skipped: {row.reason}"
            scheme += "" if row.tied_to is None else f"; tied to {row.tied_to}"
            sizes = map(_text.size_text, (row.bytes_before, row.bytes_after))
            blank = "not run" if row.name in missed else ""
            shares = (blank if (e := getattr(row, f)) is None else f"{e:.2%}" for f in measured)
            cells.append([row.name or "(model)", row.kind, scheme, *sizes, *shares])
        return cells

    def _summary(self) -> str:
        done = sum(row.scheme is not None for row in self.rows)
        sizes = " to ".join(map(_text.size_text, (self.bytes_before, self.bytes_after)))
        summary = ", ".join([f"{done} of {len(self.rows)} layers quantized", sizes, *figures(self)])
        if missed := self._not_run():
            others = [row.name for row in self.rows if row.output_error is not None]
            summary += (
                f"\nThe inputs didn't run {len(missed)} of the quantized layers, whose weights are "
                f"up to {max(missed.values()):.2%} off: {_shortest_names(missed, others)}"
            )
        return "\n".join([summary, *self._fusion_lines()])

    def _fusion_lines(self) -> list[str]:
        if self.left_to_torch is None:
            return []
        fused = [row.name for row in self.rows if row.fused]
        others = [row.name for row in self.rows if row.fused is False]
        if not fused and not self.left_to_torch:
            return ["The model is fused, but nothing has been captured yet: call it first"]
        count = f"{len(fused)} of {len(fused) + len(others)} quantized layers are fused"
        lines = [f"{count}, but not {_shortest_names(others, fused)}" if others else count]
        lines += [f"Left to torch: {line}" for line in self.left_to_torch[:_MOST_NAMES]]
        if (rest := len(self.left_to_torch) - _MOST_NAMES) > 0:
            lines.append(f"`left_to_torch` has {rest} more")
        return lines


def figures(found: Report) -> list[str]:
    """Words those of the whole model's errors that are known."""
    known = [] if found.output_error is None else [f"output error {found.output_error:.2%}"]
    if found.divergence is not None:
        known += [f"KL {found.divergence:.2g}", f"top-1 agreement {found.agreement:.1%}"]
    return known


def _shortest_names(names: Iterable[str], others: Iterable[str]) -> str:
    """Names the layers by the outermost modules that hold none of the others."""

    def holders(name: str) -> Iterable[str]:
        return accumulate(name.split("."), "{}.{}".format)

    mixed = {holder for name in others for holder in holders(name)}
    found = list({next((h for h in holders(n) if h not in mixed), n): None for n in names})
    rest = f" and {len(found) - _MOST_NAMES} more" if len(found) > _MOST_NAMES else ""
    return _text.printable(", ".join(name or "(model)" for name in found[:_MOST_NAMES])) + rest


def report(
    model: Module,
    reference: Module | None = None,
    inputs: Batch | Iterable[Batch] | None = None,
    *,
    logits: bool = False,
) -> Report:
    """Lists every layer with weights: its scheme or why it has none, its bytes and its error.

    For a fused model it also says which layers are fused, and what is left to torch and why.

    Args:
        model: Any module, quantized or not.
        reference: The float model, to measure each weight's error against.
        inputs: A batch, or a list or other iterable of them, to measure outputs' errors too.
        logits: Whether the model's first result is logits, though it has no field of that name.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.PReLU())
        >>> torchq.report(torchq.quantize_model(model, "nf4"))
        layer  kind    scheme                            before    after
        0      Linear  nf4 in blocks of 32              65.8 kB  9.47 kB
        1      PReLU   skipped: no recipe covers PReLU      4 B      4 B
        1 of 2 layers quantized, 65.8 kB to 9.48 kB
    """
    check_model(model)
    offloading.index(model)
    rows = _rows(model)
    if reference is None:
        if inputs is not None:
            raise ValueError("torchq: inputs need a reference, the float model to compare with")
        return _with_fusion(Report(tuple(rows.values())), model)

    check_model(reference, "reference")
    offloading.index(reference)
    with rollback_on_error(reference, always=True):
        sources, overall = error_metrics.counterparts(model, reference), None
        predictions = error_metrics.Predictions()
        for name, source in sources.items():
            layer = model.get_submodule(name)
            with offloading.reading([layer, source]):
                rows[name] = replace(
                    rows[name], weight_error=error_metrics.weight_error(layer, source)
                )
        if inputs is not None:
            many: Any = [inputs] if isinstance(inputs, Tensor | tuple | Mapping) else inputs
            each, overall, predictions = error_metrics.output_errors(
                model, reference, sources, listed(many, "inputs"), are_logits=logits
            )
            rows |= {name: replace(rows[name], output_error=error) for name, error in each.items()}
    return _with_fusion(Report(tuple(rows.values()), overall, *predictions.means), model)


def _with_fusion(found: Report, model: Module) -> Report:
    left = fusion.left_to_torch(model)
    if left is None:
        return found
    fused = fusion.fused_layers(model)
    rows = tuple(replace(row, fused=fused.get(row.name)) for row in found.rows)
    return replace(found, rows=rows, left_to_torch=left)


def _rows(model: Module) -> dict[str, Row]:
    reasons = floating_reasons(model)
    owners: dict[int, str] = {}
    rows = {}
    for name, layer in model.named_modules():
        if weights := torch_ao_layers.weights_of(layer):
            rows[name] = _row_of_torchs_layer(name, layer, list(weights.values()))
        slots = slots_of(layer) if isinstance(layer, QuantizedLayer) else []
        held: list[Any] = [*(slot.matrix for slot in slots), *own_parameters(layer)]
        if not held or isinstance(layer, Anchor):
            continue
        own = [_sizes(each) for each in held if owners.setdefault(id(each), name) == name]
        owner = owners[id(held[0])]
        rows[name] = Row(
            name=name,
            kind=type(layer).__name__,
            scheme="; ".join(dict.fromkeys(map(_describe, slots))) or None,
            reason=None if slots else reasons[layer],
            tied_to=None if owner == name else owner,
            bytes_before=sum(before for before, _ in own),
            bytes_after=sum(after for _, after in own),
        )
    return rows


def _row_of_torchs_layer(name: str, layer: Module, weights: list[Tensor]) -> Row:
    """Counts the codes and their parameters, without the padding that torch's packed form adds."""
    biases = sum(bias.nbytes for bias in torch_ao_layers.biases_of(layer).values())
    count, first = sum(weight.numel() for weight in weights), weights[0]
    scheme, stored = "float16", 2 * count
    if first.is_quantized:
        is_one = first.qscheme() == torch.per_tensor_affine
        scheme = (
            f"{str(first.dtype).removeprefix('torch.')} per {'tensor' if is_one else 'channel'}"
        )
        scales = sum(1 if is_one else len(weight) for weight in weights)
        stored = count * find_qtype(first.dtype).bits // 8 + 8 * scales
    return Row(
        name=name,
        kind=type(layer).__name__,
        scheme=f"{scheme}, by torch.ao",
        reason=None,
        tied_to=None,
        bytes_before=4 * count + biases,
        bytes_after=stored + biases,
    )


def _sizes(held: Any) -> tuple[int, int]:
    """Returns the bytes of a matrix or a parameter as floats, and as it is stored."""
    # The class's own method describes an offloaded matrix without loading it.
    tensor = type(held).forward(held) if isinstance(held, Module) else held
    return float_bytes(tensor), tensor.nbytes if isinstance(tensor, QTensor) else float_bytes(
        tensor
    )


def _describe(slot: Slot) -> str:
    matrix, inputs = slot.matrix, InputSchemes.of(slot.layer)
    return scheme_text(
        Scheme.of(matrix.qtype, matrix.axis, matrix.block_size),
        inputs.cuda if matrix.dtype_marker.is_cuda else inputs.cpu,
        is_static=slot.input_scale is not None,
    )


def scheme_text(scheme: Scheme, inputs: InputScheme | None, *, is_static: bool) -> str:
    if scheme.block_size:
        text = f"{scheme.qtype} in blocks of {'x'.join(map(str, scheme.block_size))}"
    else:
        text = f"{scheme.qtype} per {'tensor' if scheme.axis is None else 'channel'}"
    if inputs is None:
        return text
    return f"{text}, input {inputs.qtype} {'static' if is_static else describe_blocks(inputs)}"
