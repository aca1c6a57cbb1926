"""Cuts a lowered graph into programs, with the lines that torch runs between them.

A program takes steps until some line needs one of its results. A line that doesn't is written at
once, and so runs before the program that it stood within. An elementwise op waits until a step
needs it, and then joins the chain that computes that step's input.
"""

from dataclasses import replace
from typing import Any

from torchq._graph.arguments import Code
from torchq._runtime import steps
from torchq._runtime.lines import ONE, Line, Lines
from torchq._runtime.programs import Placed, ProgramPlan
from torchq._runtime.rewrites import needs_of, rewrite
from torchq._runtime.views import Buffer, Operand, Step

_MOST_IN_CHAIN = 96


class Schedule:
    """Writes the statements of a graph's function.

    Attributes:
        statements: Each has its text, the names that it assigns, and those that it reads.
        programs: The steps of each.
        codes: The identity of the codes of each layer that the engine runs.
        left: The ops that torch runs, each with its place and the reason.
        is_guarded_late: Whether the graph may be found not to hold after a state has been written.
    """

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        items, self._readers = rewrite(lines.items)
        self.statements: list[tuple[str, list[str], list[str]]] = []
        self.programs: list[list[steps.NumberedStep]] = []
        self.codes: set[int] = set()
        self.left: list[tuple[str, str, str]] = []
        self.writes_state = self.is_guarded_late = False
        self._done: set[Any] = set()
        self._placed: list[Placed] = []
        self._made: dict[Buffer, None] = {}
        for item in items:
            if item not in self._done:
                (self._write if type(item) is Line else self._add_step)(item)

    def _write(self, line: Line) -> None:
        for used in line.uses:
            if type(used) is Buffer:
                self._compute([used])
            elif type(used) is Line and used not in self._done:
                self._write(used)
        if any(type(used) is Step or used in self._made for used in line.uses):
            self._end_program()
        text = line.text if line.name is None else f"{line.name} = {line.text}"
        names = [line.name] if line.name else []
        self.statements.append((text, names, [used.name for used in line.uses]))
        self.left += [line.left] if line.left else []
        self.is_guarded_late |= self.writes_state and text.endswith("return MISS")
        self._done.add(line)

    def _add_step(self, step: Step) -> None:
        self._done.add(step)
        self.codes.update(step.codes)
        if not (step.inputs or step.outputs):
            return
        if isinstance(step.kind, steps.Linear) or type(step.rounding) is steps.RoundBlocks:
            self._add_layers(step)
        else:
            self._compute([each.buffer for each in step.inputs])
            self._place(Placed(step))

    def _add_layers(self, first: Step) -> None:
        """Adds all the layers that round one input in one way, so that it is done once."""
        source = first.inputs[0].buffer
        layers = [first] + sorted(
            (
                other
                for other in self._readers[source]
                if type(other) is Step
                and other not in self._done
                and (type(other.kind), other.rounding, len(other.inputs))
                == (type(first.kind), first.rounding, 1)
            ),
            key=lambda step: step.order,
        )
        self._done.update(layers)
        self.codes.update(codes for layer in layers for codes in layer.codes)
        self._compute([each.buffer for each in first.inputs[1:]])
        if first.rounding is None:
            kind = steps.Linear([each for layer in layers for each in layer.kind.layers])
            outputs = [layer.outputs[0] for layer in layers]
            return self._place_with_chain(Step(kind, first.extent, first.inputs, outputs), [source])
        blocks = Buffer(source.rows, source.width)
        self._readers[blocks] = dict.fromkeys(layers)
        self._place_with_chain(
            Step(first.rounding, first.extent, first.inputs[:1], [blocks]), [source]
        )
        for layer in layers:
            self._place(Placed(replace(layer, inputs=[Operand(blocks), *layer.inputs[1:]])))

    def _is_waiting(self, buffer: Buffer) -> bool:
        return bool(buffer.instructions) and buffer not in self._done

    def _compute(self, buffers: list[Buffer]) -> None:
        """Makes sure that the buffers are in memory, by a step for those of each count of rows."""
        while waiting := list(filter(self._is_waiting, buffers)):
            rows = self._lines.known(waiting[0].rows)
            alike = [each for each in waiting if self._lines.known(each.rows) == rows]
            self._place_with_chain(Step(steps.Rows(), (waiting[0].rows, ONE, ONE), []), alike)

    def _chain_for(self, wanted: list[Buffer]) -> list[Buffer]:
        while True:
            found, broadcast = dict.fromkeys(filter(self._is_waiting, wanted)), []
            waiting = list(found)
            while waiting:
                for instruction in waiting.pop().instructions:
                    for buffer, *_, is_broadcast in instruction.operands:
                        if self._is_waiting(buffer) and is_broadcast:
                            broadcast.append(buffer)
                        elif self._is_waiting(buffer) and buffer not in found:
                            found[buffer] = None
                            waiting.append(buffer)
            chain = sorted(found, key=lambda buffer: buffer.order)
            if not broadcast and len(chain) <= _MOST_IN_CHAIN:
                return chain
            self._compute(broadcast or chain[:_MOST_IN_CHAIN])

    def _place_with_chain(self, step: Step, wanted: list[Buffer]) -> None:
        chain = self._chain_for(wanted)
        self._done.update(chain)
        is_result = bool(step.inputs)
        published = [
            buffer
            for buffer in chain
            if not self._done.issuperset(self._readers[buffer])
            or (buffer in wanted and not is_result)
            or any(
                type(reader) is Step
                and buffer in (x.buffer for x in reader.inputs[is_result and buffer in wanted :])
                for reader in self._readers[buffer]
            )
        ]
        if chain or step.inputs:
            self._place(Placed(step, chain, published))

    def _place(self, placed: Placed) -> None:
        for buffer in placed.reads():
            if type(buffer.producer) is Line and buffer.producer not in self._done:
                self._write(buffer.producer)
        for item in (placed.step, *placed.computed):
            for line in needs_of(item):
                if type(line) is Line and line not in self._done:
                    self._write(line)
        self._placed.append(placed)
        self._made |= dict.fromkeys((*placed.step.outputs, *placed.published))

    def _end_program(self) -> None:
        if not self._placed:
            return
        outputs = [b for b in self._made if not self._done.issuperset(self._readers.get(b, ()))]
        plan = ProgramPlan(self._placed, outputs)
        self._placed, self._made = [], {}
        self.programs.append(plan.steps)
        self.writes_state |= bool(plan.slots["state"])
        inputs = [each.producer if type(each.producer) is Line else each for each in plan.inputs]
        uses: list[Any] = []
        given = plan.build().run, inputs, *map(list, plan.slots.values())
        call = self._lines.text_of(Code("{}({}, {}, {}, {}, {})", given), uses)
        names = [each.name for each in outputs]
        self.statements.append(
            (f"[{', '.join(names)}] = {call}", names, [each.name for each in uses])
        )
