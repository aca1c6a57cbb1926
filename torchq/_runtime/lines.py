"""The lines of Python that run a graph, and the arithmetic of the sizes that they compute.

A decision that depends on a size is made for its *hint*, which is its value in the traced call.
A guard then ends any call that it would be wrong for.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchq._graph.arguments import Code, Opaque

MISS: Any = object()
next_order = itertools.count().__next__


class UnsupportedError(Exception):
    """Says why an op is left to torch."""


@dataclass(eq=False)
class Line:
    """Assigns its text to its name, or without a name is a statement.

    Attributes:
        uses: The lines, buffers and steps that must come first.
        left: If it is an op that the engine lacks, that op, its place and the reason.
    """

    name: str | None
    text: str
    uses: list[Any]
    is_kept: bool = False
    hint: int = 0
    left: tuple[str, str, str] | None = None
    order: int = field(default_factory=next_order)


class Size(NamedTuple):
    """A product of a constant and some lines."""

    coefficient: int
    factors: tuple[Line, ...] = ()

    @staticmethod
    def of(coefficient: int, factors: Iterable[Line]) -> "Size":
        return Size(coefficient, tuple(sorted(factors, key=_order)) if coefficient else ())

    @property
    def hint(self) -> int:
        return self.coefficient * math.prod(factor.hint for factor in self.factors)


ONE = Size(1)


def _order(line: Line) -> int:
    return line.order


def product(sizes: Iterable[Size | int]) -> Size:
    coefficient = 1
    factors: tuple[Line, ...] = ()
    for each in sizes:
        if isinstance(each, Size):
            coefficient, factors = coefficient * each.coefficient, factors + each.factors
        else:
            coefficient *= each
    return Size.of(coefficient, factors)


class Lines:
    """Collects lines, among the engine's steps, in an order that they could run in."""

    def __init__(self, resolve: Callable[[Any], Any]) -> None:
        self.items: list[Any] = []
        self.namespace: dict[str, Any] = {"MISS": MISS, "UNREAD": 0, "torch": torch}
        self._resolve = resolve
        self._by_text: dict[str, Line] = {}
        self._names: dict[int, str] = {}
        self._equal: dict[Line, Size] = {}

    def text_of(self, value: Any, uses: list[Any]) -> str:
        """Writes a value as Python, and notes what that reads."""
        value = self._resolve(value)
        kind = type(value)
        if kind is Size:
            uses += value.factors
            terms = [each.name for each in value.factors]
            terms += [str(value.coefficient)] * (value.coefficient != 1 or not terms)
            return terms[0] if len(terms) == 1 else f"({' * '.join(terms)})"
        if hasattr(kind, "__dataclass_fields__") and hasattr(value, "order"):
            uses.append(value)
            return str(value.name)
        if kind is Code:
            return str(value.template).format(*(self.text_of(each, uses) for each in value.values))
        if kind in (tuple, list):
            items = "".join(f"{self.text_of(each, uses)}, " for each in value)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            pairs = (f"{self.text_of(k, uses)}: {self.text_of(v, uses)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is slice:
            return f"slice{self.text_of((value.start, value.stop, value.step), uses)}"
        if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
            return f"({value})" if repr(value)[0] == "-" else repr(value)
        if kind is str and value.isidentifier():
            return repr(value)
        value = value.value if kind is Opaque else value
        name = self._names.setdefault(id(value), f"held{len(self._names)}")
        self.namespace[name] = value
        return name

    def add(self, template: str, *values: Any, is_unique: bool = False, **fields: Any) -> Line:
        """Returns a line for the expression, which is an earlier one if that has the same text."""
        uses: list[Any] = []
        text = self.text_of(Code(template, values), uses)
        if is_unique or (line := self._by_text.get(text)) is None:
            line = Line(None, text, uses, **fields)
            line.name = f"v{line.order}"
            self.items.append(line)
            if not is_unique:
                self._by_text[text] = line
        return line

    def statement(self, template: str, *values: Any) -> None:
        self.add(template, *values, is_kept=True).name = None

    def guard(self, condition: str, *values: Any) -> None:
        self.statement(f"if not ({condition}): return MISS", *values)

    def size(self, hint: int, template: str, *values: Any) -> Size:
        values = tuple(self.known(each) if type(each) is Size else each for each in values)
        return self.known(Size(1, (self.add(template, *values, hint=hint),)))

    def known(self, size: Size) -> Size:
        """Puts in all that the guards so far have settled."""
        while not self._equal.keys().isdisjoint(size.factors):
            size = product(
                [size.coefficient, *(self._equal.get(f, Size(1, (f,))) for f in size.factors)]
            )
        return size

    def are_equal(self, first: Size | int, second: Size | int) -> bool:
        """Returns whether the hints are equal, and if so guards that the sizes are."""
        first, second = self.known(product([first])), self.known(product([second]))
        if first == second or first.hint != second.hint:
            return first == second
        self.guard("{} == {}", first, second)
        self._substitute(first, second)
        return True

    def _substitute(self, first: Size, second: Size) -> None:
        """If one of two equal sizes is the newest line alone, the other stands for it from now."""
        common = math.gcd(first.coefficient, second.coefficient)
        older, newer = sorted(
            (Size(each.coefficient // common, each.factors) for each in (first, second)),
            key=_newest,
        )
        if newer.coefficient == 1 == len(newer.factors) and _newest(older) < _newest(newer):
            self._equal[newer.factors[0]] = older

    def pin(self, size: Size) -> int:
        self.are_equal(size, size.hint)
        return size.hint

    def is_at_least(self, first: Size, second: Size) -> bool:
        first, second = self.known(first), self.known(second)
        if first.hint >= second.hint and first != second and (first.factors or second.factors):
            self.guard("{} >= {}", first, second)
        return first.hint >= second.hint

    def exact_quotient(self, whole: Size, part: Size) -> Size | None:
        """Divides where no guard is needed."""
        whole, part = self.known(whole), self.known(part)
        left = Counter(whole.factors)
        left.subtract(part.factors)
        if not part.coefficient or whole.coefficient % part.coefficient or -left:
            return None
        return Size.of(whole.coefficient // part.coefficient, left.elements())

    def quotient(self, whole: Size, part: Size) -> Size:
        """Divides, and guards that nothing remains."""
        if (exact := self.exact_quotient(whole, part)) is not None:
            return exact
        if part.hint == 0 or whole.hint % part.hint:
            raise UnsupportedError("its sizes don't divide")
        whole, part = self.known(whole), self.known(part)
        # A constant that stays outside can still be seen to be some features.
        outside = whole.coefficient // math.gcd(whole.coefficient, part.coefficient)
        if whole.hint // outside % part.hint == 0:
            whole = Size(whole.coefficient // outside, whole.factors)
        else:
            outside = 1
        self.guard("{} and {} % {} == 0", part, whole, part)
        return product([outside, self.size(whole.hint // part.hint, "{} // {}", whole, part)])


def _newest(size: Size) -> int:
    return max(map(_order, size.factors), default=-1)
