"""Tells the caller what an export changes, and what it can't hold."""

from torchq._models.slots import Slot
from torchq._qtypes import find_qtype


class Notes:
    """Gathers remarks, so that each is made once for all the layers that it applies to."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {}
        self._told: set[str] = set()

    def add(self, remark: str, name: str = "") -> None:
        """The names will take the place of ``{}`` in the remark."""
        self._names.setdefault(remark, {})[name] = None

    def new_lines(self) -> list[str]:
        """Returns the remarks that no earlier call has."""
        told, self._told = self._told, set(self._names)
        return [
            remark.replace("{}", repr(first) + (f" and {len(others)} more" if others else ""))
            for remark, (first, *others) in self._names.items()
            if remark not in told
        ]


def refusal(name: str, form: str, cause: str, advice: str) -> ValueError:
    return ValueError(f"torchq: {form} can't hold {name!r}, since {cause}; {advice}")


def check_exportable(slot: Slot, name: str, form: str, advice: str) -> None:
    if slot.input_order is not None:
        raise refusal(name, form, "GPTQ has reordered its inputs", advice)
    if find_qtype(slot.matrix.qtype).bits > 8:
        raise refusal(name, form, f"it is {slot.matrix.qtype}", advice)
