"""Cuts a lowered graph into programs, with the lines that torch runs between them.

A program takes steps until some line needs one of its results. A line that doesn't is written at
once, and so runs before the program that it stood within. An elementwise op waits until a step
needs it, and then joins the chain that computes that step's input.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from torchq._graph.arguments import Code
from torchq._runtime import steps
from torchq._runtime.lines import ONE, Line, Lines
from torchq._runtime.programs import Placed, ProgramPlan
from torchq._runtime.rewrites import needs_of, rewrite
from torchq._runtime.views import Buffer, Operand, Step

_MOST_IN_CHAIN = 96


class Statement(NamedTuple):
    text: str
    assigned: list[str]
    read: list[str]


class Run(NamedTuple):
    """The call of a program, which is the statement at `position`, with what it is `given`."""

    position: int
    program: Any
    given: tuple[list[Any], ...]
    outputs: list[Buffer]


class Schedule:
    """Writes the statements of a graph's function.

    Attributes:
        programs: The steps of each.
        codes: The identity of the codes of each layer that the engine runs.
        left: The ops that torch runs, each with its place and the reason.
        is_guarded_late: Whether the graph may be found not to hold after a state has been written.
    """

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        items, self.readers = rewrite(lines)
        self.statements: list[Statement] = []
        self.runs: list[Run] = []
        self.programs: list[list[steps.NumberedStep]] = []
        self.codes: set[int] = set()
        self.left: list[tuple[str, str, str]] = []
        self.writes_state = self.is_guarded_late = False
        self._done: set[Any] = set()
        # Of the program that has yet to end.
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
        self.statements.append(
            Statement(text, names, [x.name for x in line.uses if type(x) is not Step])
        )
        self.left += [line.left] if line.left else []
        self.is_guarded_late |= self.writes_state and text.endswith("return MISS")
        self._done.add(line)

    def _assign(self, buffers: list[Buffer], template: str, *values: Any) -> None:
        uses: list[Any] = []
        text = self._lines.text_of(Code(template, values), uses)
        names = [each.name for each in buffers]
        text = f"[{', '.join(names)}] = {text}"
        self.statements.append(Statement(text, names, [each.name for each in uses]))

    def _add_step(self, step: Step) -> None:
        if isinstance(step.kind, steps.Linear) or type(step.rounding) is steps.RoundBlocks:
            return self._add_layers(step)
        self._compute([each.buffer for each in step.inputs])
        if isinstance(step.kind, steps.Mean) and self._gates_of(step.inputs[0].buffer, [step]):
            # The mean needs every row, so it would keep the program from leaving out padding.
            self._end_program()
        if isinstance(step.kind, steps.FirstTokens):
            self._end_program()
            given = _variable(step.inputs[0].buffer), *step.extent[:2]
            self._assign(step.outputs, "[{}.reshape({}, {}, -1)[:, 0].contiguous()]", *given)
        elif step.inputs or step.outputs:
            self._place(Placed(step))
        self._done.add(step)
        self.codes.update(step.codes)

    def _add_layers(self, first: Step) -> None:
        """Adds all the layers that round one input in one way, so that it is done once."""
        source, *residuals = (each.buffer for each in first.inputs)
        others = [
            other
            for other in self.readers[source]
            if type(other) is Step and other is not first and other not in self._done
            if (type(other.kind), other.rounding) == (type(first.kind), first.rounding)
            if len(other.inputs) == 1
        ]
        layers = [first, *sorted(others, key=lambda step: step.order)]
        self._compute(residuals)
        if first.rounding is None:
            kind = steps.Linear([each for layer in layers for each in layer.kind.layers])
            joined = Step(kind, first.extent, first.inputs, [each.outputs[0] for each in layers])
            self._place_with_chain(joined, [source], layers)
        else:
            blocks = Buffer(source.rows, source.width)
            rounding = Step(first.rounding, first.extent, first.inputs[:1], [blocks])
            self._place_with_chain(rounding, [source], layers)
            for layer in layers:
                self._place(Placed(replace(layer, inputs=[Operand(blocks), *layer.inputs[1:]])))
        self._done.update(layers)
        self.codes.update(codes for layer in layers for codes in layer.codes)

    def _is_waiting(self, buffer: Buffer) -> bool:
        return bool(buffer.instructions) and buffer not in self._done

    def _compute(self, buffers: list[Buffer]) -> None:
        """Makes sure that the buffers are in memory, by a step for those of each count of rows."""
        while waiting := list(filter(self._is_waiting, buffers)):
            rows = self._lines.known(waiting[0].rows)
            alike = [each for each in waiting if self._lines.known(each.rows) == rows]
            self._place_with_chain(Step(steps.Rows(), (waiting[0].rows, ONE, ONE), []), alike)

    def _chain_for(self, wanted: list[Buffer]) -> list[Buffer]:
        """Lists what must be computed for these buffers, once all that has other rows has been."""
        while True:
            chain, broadcast = list(dict.fromkeys(filter(self._is_waiting, wanted))), []
            for buffer in chain:
                for operand in (x for each in buffer.instructions for x in each.operands):
                    if self._is_waiting(operand.buffer) and operand.broadcast:
                        broadcast.append(operand.buffer)
                    elif self._is_waiting(operand.buffer) and operand.buffer not in chain:
                        chain.append(operand.buffer)
            chain.sort(key=lambda buffer: buffer.order)
            if not broadcast and len(chain) <= _MOST_IN_CHAIN:
                return chain
            self._compute(broadcast or chain[:_MOST_IN_CHAIN])

    def _place_with_chain(
        self, step: Step, wanted: list[Buffer], served: Collection[Step] = ()
    ) -> None:
        """The `served` steps take their input from the chain, and need it in no memory."""
        chain = self._chain_for(wanted)
        inside = {*chain, *served}
        published = [each for each in chain if not inside.issuperset(self.readers[each])]
        if chain or step.inputs:
            self._place(Placed(step, chain, published))
        self._done.update(chain)

    def _place(self, placed: Placed) -> None:
        needed = [each.producer for each in placed.reads()]
        items: list[Step | Buffer] = [placed.step, *placed.computed]
        needed += [each for item in items for each in needs_of(item)]
        for line in needed:
            if type(line) is Line and line not in self._done:
                self._write(line)
        self._placed.append(placed)
        self._made |= dict.fromkeys((*placed.published, *placed.step.outputs))

    def _end_program(self) -> None:
        if not self._placed:
            return
        later = {
            buffer: [each for each in self.readers.get(buffer, ()) if each not in self._done]
            for buffer in self._made
        }
        outputs = [buffer for buffer, readers in later.items() if readers]
        plan = ProgramPlan(self._placed, outputs)
        gates = [self._gates_of(buffer, later[buffer]) for buffer in outputs]
        program = plan.build(None if None in gates else [x for each in gates for x in each or ()])
        self._placed, self._made = [], {}
        self.programs.append(plan.steps)
        self.writes_state |= bool(plan.slots["state"])
        given = list(map(_variable, plan.inputs)), *map(list, plan.slots.values())
        self.runs.append(Run(len(self.statements), program, given, outputs))
        self._assign(outputs, "{}({}, {}, {}, {}, {})", program.run, *given)

    def _gates_of(self, output: Buffer, readers: list[Any]) -> list[Buffer] | None:
        """Returns the inputs that are zero wherever a token's output isn't needed, or None.

        It needs none if only first tokens are read, and has one if it is a product with a mask.
        """
        known = self._lines.known
        attentions = (x.step for x in self._placed if isinstance(x.step.kind, steps.Attention))
        tokens = {known(step.extent[1]) for step in attentions}
        firsts = [x for x in readers if type(x) is Step and isinstance(x.kind, steps.FirstTokens)]
        if len(firsts) == len(readers) and {known(x.extent[1]) for x in firsts} == tokens:
            return []
        if not tokens or [op.op for op in output.instructions] != ["Mul"]:
            return None
        factors = (x for x in output.instructions[0].operands if not x.broadcast)
        return [x.buffer for x in factors if type(x.buffer.producer) is Line][:1] or None


def _variable(buffer: Buffer) -> Line | Buffer:
    return buffer.producer if type(buffer.producer) is Line else buffer
