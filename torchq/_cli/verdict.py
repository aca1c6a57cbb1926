"""Scores a model's results, alone or against a reference's, and words them with standard errors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchq._text import printable

# Neighbouring tokens err alike, so the bootstrap draws runs of this many.
_RUN, _DRAWS = 16, 200


class Result(NamedTuple):
    """What a model gave for a batch: a row for each prediction, and any token that came next."""

    rows: Tensor
    are_logits: bool
    tokens: Tensor | None
    has_media: bool


class Verdict(NamedTuple):
    """Each table has a title, and figures by their names."""

    tables: dict[str, dict[str, str]]
    meaning: str | None

    def __str__(self) -> str:
        lines = []
        for title, figures in self.tables.items():
            width = max(map(len, figures))
            lines += [title, *(f"  {name:<{width}}  {text}" for name, text in figures.items())]
        return "\n".join([*lines, *filter(None, [self.meaning])])


def verdict_of(
    ours: Iterable[Result], theirs: Iterable[Result | None], subject: str, bits: float
) -> Verdict:
    """Keeps text apart, since it would water down the error of a tower that it doesn't meet."""
    on_text, on_media = Scores(), Scores()
    for own, other in zip(ours, theirs, strict=True):
        (on_media if own.has_media else on_text).add(own, other)
    subjects = subject, "inputs with images or sound" if on_text.count else subject
    tables = {
        scores.title(inputs): scores.figures()
        for scores, inputs in zip((on_text, on_media), subjects, strict=True)
        if scores.count
    }
    if not tables:
        raise ValueError("the text is too short to score; give it at least a few tokens")
    next(iter(tables.values()))["bits a weight"] = f"{bits:.2f}"
    return Verdict(tables, on_text.meaning())


@dataclass
class Scores:
    """Each list has a tensor for each batch, with an entry for each token or other prediction."""

    surprises: list[Tensor] = field(default_factory=list)
    reference_surprises: list[Tensor] = field(default_factory=list)
    divergences: list[Tensor] = field(default_factory=list)
    agreements: list[Tensor] = field(default_factory=list)
    squares: list[Tensor] = field(default_factory=list)

    def add(self, own: Result, other: Result | None) -> None:
        if other is not None and other.rows.shape != own.rows.shape:
            shapes = list(own.rows.shape), list(other.rows.shape)
            raise ValueError(
                f"the model's results are {shapes[0]}, but the reference's {shapes[1]}"
            )
        if own.are_logits:
            self._add_logits(own.rows, None if other is None else other.rows, own.tokens)
        elif other is not None:
            both = own.rows.double() - other.rows, other.rows.double()
            self.squares.append(torch.stack([each.square().sum(1) for each in both], 1))

    def _add_logits(self, ours: Tensor, theirs: Tensor | None, tokens: Tensor | None) -> None:
        for first in range(0, len(ours), 64):
            part = slice(first, first + 64)
            q = ours[part].double().log_softmax(1)
            if tokens is not None:
                self.surprises.append(-q.gather(1, tokens[part, None])[:, 0])
            if theirs is None:
                continue
            p = theirs[part].double().log_softmax(1)
            self.divergences.append((p.exp() * (p - q)).where(p != -math.inf, 0).sum(1))
            self.agreements.append((p.argmax(1) == q.argmax(1)).double())
            if tokens is not None:
                self.reference_surprises.append(-p.gather(1, tokens[part, None])[:, 0])

    @property
    def count(self) -> int:
        return sum(map(len, self.divergences or self.surprises or self.squares))

    def title(self, subject: str) -> str:
        unit = "tokens" if self.surprises else "predictions" if self.divergences else "vectors"
        return f"On {self.count:,} {unit} of {printable(subject)}, with standard errors:"

    def figures(self) -> dict[str, str]:
        """Returns each figure that is known, by its name."""

        def perplexity(surprises: Tensor) -> Tensor:
            return surprises.mean().exp()

        def percent(values: Tensor) -> Tensor:
            return 100 * values.mean()

        def relative_error(squares: Tensor) -> Tensor:
            return 100 * squares[:, 0].sum().div(squares[:, 1].sum()).sqrt()

        rows: dict[str, tuple[list[Tensor], Callable[[Tensor], Tensor], str]] = {
            "perplexity": (self.surprises, perplexity, ""),
            "perplexity of the reference": (self.reference_surprises, perplexity, ""),
            "KL, mean": (self.divergences, torch.mean, ""),
            "KL, 99th percentile": (self.divergences, lambda x: x.quantile(0.99), ""),
            "top-1 agreement": (self.agreements, percent, "%"),
            "output error": (self.squares, relative_error, "%"),
        }
        return {
            name: _with_error(*_estimate(torch.cat(parts), statistic), unit)
            for name, (parts, statistic, unit) in rows.items()
            if parts
        }

    def meaning(self) -> str | None:
        """Says in plain words what such a KL means for a language model."""
        if not (self.divergences and self.surprises):
            return None
        divergence = float(torch.cat(self.divergences).mean())
        if not divergence < 5:
            return "The model's predictions have nothing to do with the reference's."
        usual = ((0.01, "8"), (0.1, "4 or 5"), (0.3, "3"), (math.inf, "2"))
        bits = next(bits for most, bits in usual if divergence < most)
        return (
            f"On the reference's own text, that KL would add {math.expm1(abs(divergence)):.1%} to "
            f"the perplexity. Good models of {bits} bits are about that far off."
        )


def _estimate(values: Tensor, statistic: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """Returns the statistic and its standard error, which one value can't show."""
    run = _RUN if len(values) >= 16 * _RUN else 1
    random = torch.Generator().manual_seed(0)
    starts = torch.randint(len(values), (_DRAWS, -(-len(values) // run), 1), generator=random)
    samples = (values[(own + torch.arange(run)).flatten() % len(values)] for own in starts)
    error = float(torch.stack(list(map(statistic, samples))).std())
    return float(statistic(values)), error if len(values) > 1 else math.nan


def _with_error(value: float, error: float, unit: str) -> str:
    """Shows two digits of the error."""
    if not (math.isfinite(value) and 1e-9 < error < math.inf):
        return f"{value:.4g}{unit}"
    places = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:.{places}f}{unit} ± {error:.{places}f}{unit}"
