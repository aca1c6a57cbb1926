"""Builds elementwise ops and reductions on views, as instructions that compute buffers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._runtime.lines import ONE, Line, Lines, Size, UnsupportedError, product
from torchq._runtime.views import (
    MOST_EXACT,
    Buffer,
    Dims,
    Index,
    Instruction,
    Memo,
    Operand,
    Piece,
    View,
    features,
    features_in,
    has_rows,
    pieces_of,
    rows_in,
)

# Shorter groups are gathered, which is quicker than an op for each.
_LEAST_GROUP = 4


class External(NamedTuple):
    """A tensor that is outside the engine, and takes whatever layout is asked of it."""

    source: Line | Tensor
    shape: list[Size]

    @staticmethod
    def of(constant: Tensor) -> "External":
        return External(constant, list(map(Size, constant.shape)))


class Builder:
    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self._once = Memo()

    def identity(self, width: int) -> Index:
        if not 0 < width <= MOST_EXACT:
            raise UnsupportedError(f"it has rows of {width} features")
        return self._once(width, lambda: Index(torch.arange(width)))

    def whole(self, buffer: Buffer, dims: Dims) -> View:
        return View.of(buffer, self.identity(buffer.width), dims)

    def new(self, dims: Dims, instructions: Sequence[Instruction] = ()) -> View:
        pieces = pieces_of(dims)
        buffer = Buffer(rows_in(pieces), features_in(pieces), instructions=[*instructions])
        return self.whole(buffer, dims)

    def _constant(self, values: Tensor, dims: Dims) -> View:
        floats = values.detach().float().flatten().contiguous()
        return self.whole(Buffer(ONE, len(floats), constant=floats), dims)

    def external(self, view: View) -> External:
        """Takes a view out of the engine, as float32."""
        pieces = pieces_of(view.dims)
        order = _rows_first(pieces)
        buffer: Buffer | Line = self.dense(view).buffer
        if type(source := getattr(buffer, "producer", None)) is Line:
            buffer = self.lines.add("{}.float().contiguous()", source)
        if order == sorted(order):
            return External(self.lines.add("{}.view({})", buffer, view.shape), view.shape)
        template = "{}.view({}).permute({}).reshape({})"
        back = sorted(range(len(order)), key=order.__getitem__)
        line = self.lines.add(template, buffer, [pieces[i] for i in order], back, view.shape)
        return External(line, view.shape)

    def adopt(self, given: External, dims: Dims) -> View:
        """Brings a tensor into the engine. Its sizes must be known to be those of `dims`."""
        pieces, source = pieces_of(dims), given.source
        rows, width = rows_in(pieces), features_in(pieces)
        if isinstance(source, Tensor) and not has_rows(pieces):
            return self._constant(source, dims)
        if not self.lines.is_at_least(rows, ONE):
            raise UnsupportedError("it is empty")
        order = _rows_first(pieces)
        if order == sorted(order):
            line = source if isinstance(source, Line) else self.lines.add("{}", source)
        else:
            line = self.lines.add("{}.reshape({}).permute({})", source, pieces, order)
        buffer = self._once((line, width), lambda: Buffer(rows, width, line))
        return self.whole(buffer, dims)

    def as_kinds(self, given: View | External, kinds: str) -> View:
        """Returns a view whose dimensions are each all rows, "r", or all features, "f"."""
        if isinstance(given, View):
            pairs = list(zip(kinds, given.dims, strict=True))
            if all(features_in(pieces) == 1 for kind, pieces in pairs if kind == "r") and all(
                self.lines.are_equal(rows_in(pieces), 1) for kind, pieces in pairs if kind == "f"
            ):
                for d in (d for d, kind in enumerate(kinds) if kind == "f"):
                    given = given.without_rows(d, self.lines)
                return given
            given = self.external(given)
        dims = tuple(
            features(self.lines.pin(size)) if kind == "f" else (size,)
            for kind, size in zip(kinds, given.shape, strict=True)
        )
        return self.adopt(given, dims)

    def dense(self, view: View, *, copies: bool = False) -> View:
        """Returns a view that is the whole of its buffer, in order."""
        is_constant = view.buffer.constant is not None
        if view.index.covers(view.buffer.width) and not (copies or view.broadcast or is_constant):
            return view
        if view.broadcast or is_constant:
            return self.compute("Copy", [view], view.dims)
        copy = self._once(
            (view.buffer, view.index), lambda: self.compute("Copy", [view], view.dims)
        )
        return self.whole(copy.buffer, view.dims)

    def operand(self, view: View, count: int, *, may_repeat: bool = True) -> Operand:
        """Finds the view's features as groups of `count`, and gathers them first if it must."""
        fit = view.index.fit(count)
        if fit is not None and (may_repeat or not fit[2]):
            return Operand(view.buffer, *fit, view.broadcast)
        positions = view.index.flat
        if view.buffer.constant is not None:
            return Operand(
                Buffer(ONE, len(positions), constant=view.buffer.constant[positions]), 0, count
            )
        if view.index.run >= _LEAST_GROUP and view.index.fit(view.index.run):
            return Operand(self.compute("Copy", [view], view.dims).buffer, 0, count)
        operands = [Operand(view.buffer, broadcast=view.broadcast), self._positions(view.index)]
        gather = Instruction("Gather", 1, len(positions), operands, (0, 0), view.buffer.width)
        return Operand(self.new(view.dims, [gather]).buffer, 0, count)

    def _positions(self, index: Index) -> Operand:
        floats = index.memo("floats", index.flat.float)
        return Operand(Buffer(ONE, len(floats), constant=floats))

    def instruction(self, op: str, views: Sequence[View], place: Index) -> Instruction:
        """Computes some features of a result, which lie at `place`."""
        width = len(place.flat)
        runs = [view.index.run for view in views if view.index.fit(view.index.run)]
        count = min([place.run, *(run for run in runs if run >= min(_LEAST_GROUP, width))])
        if (fit := place.fit(count)) is None or count < min(_LEAST_GROUP, width):
            whole = self.operand(self.compute(op, views, views[0].dims), width)
            limit = int(place.flat.max()) + 1
            return Instruction("Scatter", 1, width, [whole, self._positions(place)], (0, 0), limit)
        operands = [self.operand(view, count) for view in views]
        return Instruction(op, width // count, count, operands, fit[:2])

    def compute(self, op: str, views: Sequence[View], dims: Dims) -> View:
        """Takes views that `align` has given."""
        place = self.identity(features_in(pieces_of(dims)))
        return self.new(dims, [self.instruction(op, views, place)])

    def map(self, op: str, *operands: View | External | float) -> View:
        views = self.align(operands)
        return self.compute(op, views, views[0].dims)

    def align(
        self, operands: Sequence[View | External | float], dims: Dims | None = None
    ) -> list[View]:
        """Broadcasts the operands to one shape, and gives them one layout."""
        given = [self._scalar(each) if isinstance(each, int | float) else each for each in operands]
        common = self._common_dims(given) if dims is None else dims
        return [self._broadcast(each, common, is_open=dims is None) for each in given]

    def _scalar(self, number: float) -> View:
        return self._once(
            repr(float(number)),
            lambda: self._constant(torch.tensor(float(number), dtype=torch.float64), ()),
        )

    def variable(self, number: Any) -> External:
        """Takes a number that each call computes."""
        return External(self.lines.add("torch.scalar_tensor({}, dtype=torch.float32)", number), [])

    def _common_dims(self, given: Sequence[View | External]) -> Dims:
        """Follows a view's layout where there is one. Elsewhere, fixed sizes become features."""
        views = [each for each in given if isinstance(each, View) and each.buffer.constant is None]
        dims: list[tuple[Piece, ...]] = []
        for d in range(-max(len(each.shape) for each in given), 0):
            sizes = [(each, each.shape[d]) for each in given if len(each.shape) >= -d]
            wanted = max(size.hint for _, size in sizes)
            if any(size.hint == 0 for _, size in sizes):
                raise UnsupportedError("it is empty")
            full = [(each, size) for each, size in sizes if size.hint == wanted and size != ONE]
            if found := [each.dims[d] for each, _ in full if isinstance(each, View)]:
                dims.append(found[0])
            elif not full or (views and wanted == 1):
                dims.append(())
            elif (d == -1 and not any(len(view.index.flat) > 1 for view in views)) or (
                views and not self.lines.known(full[0][1]).factors
            ):
                dims.append(features(self.lines.pin(full[0][1])))
            else:
                dims.append((full[0][1],))
        return tuple(dims)

    def _own_dims(self, given: View | External, dims: Dims, *, is_open: bool) -> Dims:
        """Returns the result's dimensions, with no pieces in those that the operand repeats along.

        Args:
            is_open: Whether a size that equals the result's may be 1 in other calls.
        """
        lines, missing = self.lines, len(dims) - len(given.shape)
        if missing < 0:
            raise UnsupportedError("an operand has more dimensions than its result")
        own: list[tuple[Piece, ...]] = [()] * missing
        for size, pieces in zip(map(lines.known, given.shape), dims[missing:], strict=True):
            wanted = lines.known(product(pieces))
            is_outermost = is_open and isinstance(given, External) and not has_rows(pieces_of(own))
            if size == ONE:
                own.append(())
            elif is_outermost and size.hint == wanted.hint == 1 and wanted not in (size, ONE):
                # A batch of 1 doesn't show whether all samples share this. A modulus serves both.
                lines.guard("{} in (1, {})", size, wanted)
                own.append((size,))
            elif lines.are_equal(size, wanted):
                own.append(pieces)
            elif lines.are_equal(size, 1):
                own.append(())
            else:
                raise UnsupportedError("its operands don't broadcast")
        return tuple(own)

    def _broadcast(self, given: View | External, dims: Dims, *, is_open: bool) -> View:
        lines, missing = self.lines, len(dims) - len(given.shape)
        own = self._own_dims(given, dims, is_open=is_open)
        if isinstance(given, View) and not all(map(self._are_alike, given.dims, own[missing:])):
            if given.buffer.constant is not None:
                given = External.of(given.buffer.constant[given.index.positions])
            else:
                given = self.external(given)
        view = given if isinstance(given, View) else self.adopt(given, own)
        index = view.index.shaped(list(map(features_in, own)))
        index = index.apply("expand", list(map(features_in, dims)))

        counts = [
            (lines.known(rows_in(a)), lines.known(rows_in(b)))
            for a, b in zip(dims, own, strict=True)
        ]
        counts = [(wanted, count) for wanted, count in counts if wanted != ONE]
        if view.buffer.constant is not None or all(wanted == count for wanted, count in counts):
            return View(view.buffer, index, dims)
        held = [d for d, (_, count) in enumerate(counts) if count != ONE]
        if held and held[-1] - held[0] >= len(held):
            raise UnsupportedError("an operand repeats along a middle dimension of variable size")
        divisor = product(wanted for wanted, _ in counts[held[-1] + 1 if held else 0 :])
        return View(view.buffer, index, dims, (divisor, view.buffer.rows))

    def _are_alike(self, first: tuple[Piece, ...], second: tuple[Piece, ...]) -> bool:
        """Takes the pieces of two dimensions that are known to be of one size."""
        if features_in(first) != features_in(second):
            return False
        if features_in(first) == 1 or not (has_rows(first) or has_rows(second)):
            return True
        first, second = (
            tuple(piece for piece in pieces if self.lines.known(product([piece])) != ONE)
            for pieces in (first, second)
        )
        return len(first) == len(second) and all(
            isinstance(a, Size) == isinstance(b, Size) and self.lines.are_equal(a, b)
            for a, b in zip(first, second, strict=True)
        )

    def grouped(self, view: View, dims: Sequence[int]) -> tuple[View, int]:
        """Orders the features so that those along `dims` are groups, and counts those of one."""
        for d in dims:
            view = view.without_rows(d, self.lines)
        order = [d for d in range(view.rank) if d not in dims] + list(dims)
        count = features_in(pieces_of(view.dims[d] for d in dims))
        return replace(view, index=view.index.apply("permute", order)), count

    def along(self, op: str, views: Sequence[View], dim: int, size: int, **fields: Any) -> View:
        """Applies an op to groups along one dimension, and gives `size` features for each."""
        operands = []
        for view in views:
            view, count = self.grouped(view, [dim])
            operands.append(self.operand(view, count))
        dims = (*view.dims[:dim], *view.dims[dim + 1 :], features(size))
        groups = len(view.index.flat) // count
        result = self.new(dims, [Instruction(op, groups, count, operands, (0, size), **fields)])
        return result.permute([*range(dim), len(dims) - 1, *range(dim, len(dims) - 1)], self.lines)

    def reduce(self, op: str, view: View, dims: Sequence[int], number: float = 1.0) -> View:
        """Keeps the dimensions, with a size of 1."""
        ordered, count = self.grouped(view, dims)
        if op == "Sum" and len(dims) == 1 and 1 < count <= 16 and not ordered.index.fit(count):
            view = view.without_rows(dims[0], self.lines)
            total, *others = (view.narrow(dims[0], slice(i, i + 1)) for i in range(count))
            for other in others:
                total = self.map("Add", total, other)
            return total if number == 1 else self.map("Mul", total, number)
        groups, operands = len(ordered.index.flat) // count, [self.operand(ordered, count)]
        kept = tuple(() if d in dims else pieces for d, pieces in enumerate(ordered.dims))
        return self.new(kept, [Instruction(op, groups, count, operands, (0, 1), number=number)])


def _rows_first(pieces: list[Piece]) -> list[int]:
    return sorted(range(len(pieces)), key=lambda i: not isinstance(pieces[i], Size))
