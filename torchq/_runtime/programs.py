"""Makes one program for the engine out of steps that follow one another."""

from dataclasses import dataclass, field, replace
from typing import Any

from torchq._library import native
from torchq._runtime import steps
from torchq._runtime.lines import ONE, Line, Size
from torchq._runtime.steps import Register, RegisterKind
from torchq._runtime.views import Buffer, Operand, Step

_SLOTS = "mask", "cache", "state"


@dataclass
class Placed:
    """A step with the buffers that its chain computes, and those that it writes out."""

    step: Step
    computed: list[Buffer] = field(default_factory=list)
    published: list[Buffer] = field(default_factory=list)

    @property
    def result(self) -> Buffer | None:
        """The chain's last buffer is the step's input, if it has one."""
        return self.step.inputs[0].buffer if self.computed and self.step.inputs else None

    def reads(self) -> list[Buffer]:
        operands = [o for b in self.computed for each in b.instructions for o in each.operands]
        found = (operand.buffer for operand in operands or self.step.inputs)
        return [each for each in found if each.constant is None and each not in self.computed]


class ProgramPlan:
    """Numbers a program's values, and decides where floats are rounded and where codes pass on.

    Attributes:
        inputs: The buffers that it reads from outside.
        slots: The sizes, masks, caches and states that each run is given.
    """

    def __init__(self, placed: list[Placed], outputs: list[Buffer]) -> None:
        self._outputs = outputs
        self._readers: dict[Buffer, list[Placed]] = {}
        made = {buffer for each in placed for buffer in (*each.step.outputs, *each.published)}
        for each in placed:
            for buffer in each.reads():
                self._readers.setdefault(buffer, []).append(each)
        self.inputs = [buffer for buffer in self._readers if buffer not in made]
        self.slots: dict[str, dict[Any, int]] = {name: {} for name in ("size", *_SLOTS)}
        self.steps: list[steps.NumberedStep] = []
        self._channels: list[int] = []
        self._numbers: dict[object, int] = {}
        self._codes: set[Buffer] = set()
        for buffer in self.inputs:
            self._number(buffer)
        for each in placed:
            self._add(each)

    def build(self, gates: list[Buffer] | None) -> Any:
        """csrc/engine/padding.h says what the gates are."""
        planes = list(map(self._takes_planes, self.inputs))
        outputs = list(map(self._number, self._outputs))
        numbers = None if gates is None else list(map(self._number, gates))
        return native.Program(self._channels, planes, self.steps, outputs, numbers)

    def _takes_planes(self, buffer: Buffer) -> bool:
        """Only the rounding of an image can read it with its channels first."""
        return all(
            type(step.rounding) is steps.Round
            and _residual_of(step) is not buffer
            and step.kind.input_extent[1:] != (ONE, ONE)
            for step in (each.step for each in self._readers[buffer])
        )

    def _number(self, key: Any, width: int | None = None) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._channels)
            self._channels.append(width or key.width)
        return self._numbers[key]

    def _slot(self, value: Any, name: str = "size") -> Any:
        if type(value) is tuple:
            return tuple(map(self._slot, value))
        if type(value) is not (Size if name == "size" else Line):
            return value
        return self.slots[name].setdefault(value, len(self.slots[name]))

    def _add(self, placed: Placed) -> None:
        step = placed.step
        fields = {
            name: self._slot(value, name if name in _SLOTS else "size")
            for name, value in vars(step.kind).items()
        }
        slices = [] if placed.computed else step.inputs
        inputs = [(self._number(each.buffer), each.offset, each.stride) for each in slices]
        if isinstance(step.kind, steps.Windowed):
            source = step.inputs[0].buffer
            if type(step.rounding) is steps.Round and source not in self._codes:
                inputs[0] = self._rounded(source, step.rounding, fields["input_extent"]), 0, 0
            fields |= self._form_of_result(step)
        chain = self._chain(placed) if placed.computed else None
        outputs = list(map(self._number, step.outputs))
        kind = replace(step.kind, **fields)
        self.steps.append(steps.NumberedStep(kind, self._slot(step.extent), inputs, outputs, chain))

    def _rounded(self, buffer: Buffer, rounding: steps.Round, extent: steps.Extent) -> int:
        """Layers that round one value in the same way share the result."""
        if (key := (buffer, rounding, extent)) not in self._numbers:
            inputs, outputs = [(self._number(buffer), 0, 0)], [self._number(key, buffer.width)]
            self.steps.append(steps.NumberedStep(rounding, extent, inputs, outputs))
        return self._numbers[key]

    def _form_of_result(self, step: Step) -> dict[str, Any]:
        (result,), calibrated = step.outputs, None
        if isinstance(step.kind, steps.MaxPool):
            calibrated = self._wanted_codes(step) if step.inputs[0].buffer in self._codes else None
        elif type(step.rounding) is steps.Round or isinstance(step.kind, steps.Depthwise):
            calibrated = self._wanted_codes(step)
        if calibrated is None:
            return {}
        self._codes.add(result)
        return {"calibrated": calibrated, "keeps_floats": self._is_residual(result)}

    def _is_residual(self, buffer: Buffer) -> bool:
        return any(_residual_of(each.step) is buffer for each in self._readers[buffer])

    def _wanted_codes(self, step: Step) -> steps.Affine | None:
        """Returns the one calibration by which all the readers of a result can take it, if any."""
        (result,) = step.outputs
        wanted: set[steps.Affine | None] = {None} if result in self._outputs else set()
        for reader in (each.step for each in self._readers.get(result, ())):
            if not isinstance(reader.kind, steps.Windowed):
                return None
            if reader.inputs[0].buffer is result:
                # Rounding and taking the greatest can change places. That is not worth narrowing
                # a residual for.
                is_pool = isinstance(reader.kind, steps.MaxPool)
                if is_pool and self._is_residual(result):
                    return None
                own = getattr(reader.rounding, "calibrated", None)
                wanted.add(self._wanted_codes(reader) if is_pool else own)
                wanted |= {None} if reader.kind.input_extent != step.extent else set()
            # Only an image's residual is large enough to be worth 16 bits.
            is_image = reader.extent == step.extent and step.extent[2] != ONE
            has_wide_form = is_image and not isinstance(step.kind, steps.MaxPool)
            if _residual_of(reader) is result and not has_wide_form:
                return None
        return wanted.pop() if len(wanted) == 1 else None

    def _chain(self, placed: Placed) -> steps.Chain:
        registers: dict[object, Register] = {}
        numbers: dict[object, int] = {}

        def place(operand: Operand) -> tuple[int, int, int, bool]:
            buffer, key = operand.buffer, (operand.buffer, operand.broadcast)
            if key not in numbers:
                numbers[key] = len(numbers)
                registers[key] = self._register(buffer, operand.broadcast, placed)
            return numbers[key], operand.offset, operand.stride, operand.repeats

        instructions = [
            (steps.ROW_OPS[each.op], each.groups, each.count, each.limit, each.number, each.table,
             list(map(place, [Operand(buffer, *each.place), *each.operands])))
            for buffer in placed.computed
            for each in buffer.instructions
        ]  # fmt: skip
        return steps.Chain(
            list(registers.values()), instructions, numbers.get((placed.result, None), -1)
        )

    def _register(self, buffer: Buffer, broadcast: Any, placed: Placed) -> Register:
        if buffer.constant is not None:
            return Register(RegisterKind.CONSTANT, buffer.width, buffer.constant)
        if buffer in placed.published:
            return Register(RegisterKind.OUTPUT, buffer.width, value=self._number(buffer))
        if buffer in placed.computed:
            return Register(RegisterKind.TEMPORARY, buffer.width)
        return Register(
            RegisterKind.INPUT, buffer.width, None, self._number(buffer), self._slot(broadcast)
        )


def _residual_of(step: Step) -> Buffer | None:
    has_one = isinstance(step.kind, steps.Windowed) and len(step.inputs) == 2
    return step.inputs[1].buffer if has_one else None
