"""How a tensor lies in the rows of floats that the engine works on.

A *buffer* has any number of rows, each of a fixed number of *features*. A tensor's dimension is
made of *pieces*, of which a `Size` counts rows and an int counts features. Rows keep their order
from one dimension to the next. Features may be in any order, or repeat, since an `Index` says
where each one is. So slicing or transposing them moves no data:

    queries [batch, heads, tokens, width]      (batch,), (8,), (tokens,), (64,)
    index   [1, 8, 1, 64]                      the first 512 of a row's 1,536 features
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from torchq._runtime.lines import ONE, Line, Lines, Size, UnsupportedError, next_order, product

Piece = Size | int
Dims = tuple[tuple[Piece, ...], ...]
Result = TypeVar("Result")

# Positions and indices are held as floats.
MOST_EXACT = 1 << 24
ACROSS_ROWS = "it works along the batch, tokens or pixels, and not along features"


class Memo:
    def __init__(self) -> None:
        self._results: dict[object, Any] = {}

    def __call__(self, key: object, compute: Callable[[], Result]) -> Result:
        if key not in self._results:
            self._results[key] = compute()
        return cast(Result, self._results[key])


class Index:
    """Remembers what is made of it, so that a model's blocks after the first cost little."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self.memo = Memo()

    def apply(self, method: str, *args: Any) -> "Index":
        function = getattr(self.positions, method)
        return self.memo((method, repr(args)), lambda: Index(function(*args)))

    def shaped(self, shape: Sequence[int]) -> "Index":
        return self if self.positions.shape == tuple(shape) else self.apply("reshape", tuple(shape))

    @cached_property
    def flat(self) -> Tensor:
        return self.positions.flatten()

    @cached_property
    def run(self) -> int:
        """Counts the first positions that are adjacent, or all the same."""
        steps = self.flat.diff()
        if not len(steps) or steps[0] not in (0, 1):
            return 1
        breaks = (steps != steps[0]).nonzero()
        return int(breaks[0]) + 1 if len(breaks) else len(self.flat)

    def fit(self, count: int) -> tuple[int, int, bool] | None:
        """Returns the offset and stride of groups of `count`, and whether each is one float."""

        def compute() -> tuple[int, int, bool] | None:
            if len(self.flat) % count:
                return None
            groups, offset = self.flat.view(-1, count), int(self.flat[0])
            stride = int(groups[1, 0]) - offset if len(groups) > 1 else 0
            repeats = count > 1 and int(groups[0, 1]) == offset
            starts = offset + stride * torch.arange(len(groups))[:, None]
            fits = stride >= 0 and torch.equal(groups, starts + torch.arange(count) * (not repeats))
            return (offset, stride, repeats) if fits else None

        return self.memo(count, compute)

    def covers(self, width: int) -> bool:
        return len(self.flat) == width and self.fit(width) == (0, 0, False)


@dataclass(eq=False)
class Buffer:
    """Its rows come from a step, from a line, from its own instructions, or from a constant row."""

    rows: Size
    width: int
    producer: "Step | Line | None" = None
    constant: Tensor | None = None
    instructions: list["Instruction"] = field(default_factory=list)
    bounds: tuple[float, float] | None = None
    order: int = field(default_factory=next_order)

    @property
    def name(self) -> str:
        return f"v{self.order}"


class Operand(NamedTuple):
    """`broadcast` has the divisor and the modulus that give its row from the result's."""

    buffer: Buffer
    offset: int = 0
    stride: int = 0
    repeats: bool = False
    broadcast: tuple[Size, Size] | None = None


class Instruction(NamedTuple):
    """One op of csrc/kernels/cpu/row_ops.h. `place` is the offset and stride of its result."""

    op: str
    groups: int
    count: int  # type: ignore[assignment]
    operands: list[Operand]
    place: tuple[int, int]
    limit: int = 1
    number: float = 0.0
    table: Tensor | None = None


@dataclass(eq=False)
class Step:
    """One of steps.py, with the `rounding` that its first input needs, and its layers' codes."""

    kind: Any
    extent: tuple[Size, Size, Size]
    inputs: list[Operand]
    outputs: list[Buffer] = field(default_factory=list)
    rounding: Any = None
    codes: list[int] = field(default_factory=list)
    order: int = field(default_factory=next_order)
    name = "None"


def rows_in(pieces: Iterable[Piece]) -> Size:
    return product(piece for piece in pieces if isinstance(piece, Size))


def features_in(pieces: Iterable[Piece]) -> int:
    return math.prod(piece for piece in pieces if not isinstance(piece, Size))


def pieces_of(dims: Iterable[tuple[Piece, ...]]) -> list[Piece]:
    return [piece for pieces in dims for piece in pieces]


def has_rows(pieces: Iterable[Piece]) -> bool:
    return any(isinstance(piece, Size) for piece in pieces)


def features(count: int) -> tuple[Piece, ...]:
    return () if count == 1 else (count,)


@dataclass(frozen=True, eq=False)
class View:
    buffer: Buffer
    index: Index
    dims: Dims
    broadcast: tuple[Size, Size] | None = None

    @staticmethod
    def of(buffer: Buffer, index: Index, dims: Dims) -> "View":
        return View(buffer, index.shaped([features_in(pieces) for pieces in dims]), dims)

    @cached_property
    def shape(self) -> list[Size]:
        return [product(pieces) for pieces in self.dims]

    @property
    def rank(self) -> int:
        return len(self.dims)

    def permute(self, order: Sequence[int], lines: Lines) -> "View":
        order = [d % self.rank for d in order]
        dims = list(self.dims)
        moved = [d for d in order if has_rows(dims[d])]
        # Only a dimension of one row can pass another. The batch is the last to be fixed at 1.
        many = [d for d in moved if rows_in(dims[d]).hint != 1]
        if many != sorted(many):
            raise UnsupportedError("it swaps two dimensions of variable size")
        for d in sorted(set(moved) - set(many), reverse=True):
            if set(moved[: moved.index(d)]) != {other for other in moved if other < d}:
                dims[d] = self.without_rows(d, lines).dims[d]
                moved.remove(d)
        return View(self.buffer, self.index.apply("permute", order), tuple(dims[d] for d in order))

    def without_rows(self, dim: int, lines: Lines) -> "View":
        """Makes sure that a dimension has features alone."""
        if not has_rows(self.dims[dim]):
            return self
        if not lines.are_equal(rows_in(self.dims[dim]), 1):
            raise UnsupportedError(ACROSS_ROWS)
        return self.with_features(dim, self.index)

    def with_features(self, dim: int, index: Index) -> "View":
        dims = list(self.dims)
        dims[dim] = features(index.positions.shape[dim])
        return View(self.buffer, index, tuple(dims))

    def narrow(self, dim: int, part: slice) -> "View":
        index = self.index.apply("__getitem__", (slice(None),) * (dim % self.rank) + (part,))
        return self.with_features(dim, index)

    def reshape(self, sizes: Sequence[Size], lines: Lines) -> "View":
        left: list[Piece] = []
        for piece in pieces_of(self.dims):
            if left and isinstance(left[-1], Size) == isinstance(piece, Size):
                joined = product([left.pop(), piece])
                left.append(joined if isinstance(piece, Size) else joined.coefficient)
            else:
                left.append(piece)
        dims = tuple(_take(size, left, lines) for size in sizes)
        if not all(lines.are_equal(piece, 1) for piece in left):
            raise UnsupportedError("its sizes don't fit")
        return View.of(self.buffer, self.index, dims)


def _take(size: Size, left: list[Piece], lines: Lines) -> tuple[Piece, ...]:
    """Takes one dimension's pieces from the start of those that are left."""
    taken: list[Piece] = []
    while (size := lines.known(size)) != ONE:
        if not left:
            if not lines.are_equal(size, 1):
                raise UnsupportedError("its sizes don't fit")
            break
        piece = left[0]
        if isinstance(piece, Size):
            piece = lines.known(piece)
            if piece == ONE or (not size.factors and lines.are_equal(piece, 1)):
                del left[0]
                continue
            is_part = lines.exact_quotient(piece, size) is not None or (
                lines.exact_quotient(size, piece) is None and piece.hint % size.hint == 0
            )
            if is_part:
                left[0] = lines.quotient(piece, size)
                return (*taken, size)
        elif size.hint % piece:
            if piece % (count := lines.pin(size)):
                raise UnsupportedError("it mixes features with the batch, tokens or pixels")
            left[0] = piece // count
            return (*taken, *features(count))
        taken.append(left.pop(0))
        size = lines.quotient(size, product([piece]))
    return tuple(taken)
