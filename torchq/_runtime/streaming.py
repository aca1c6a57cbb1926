"""Lets the engine take a call's tokens one at a time, as csrc/engine/stream.h describes.

That is right only if one program does all that depends on the tokens. The graph then gets a second
function, which makes that program's inputs and doesn't run it.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torchq._graph.arguments import Code
from torchq._graph.extensions import TOKEN_COUNTS
from torchq._runtime import steps
from torchq._runtime.lines import Line, Lines, UnsupportedError
from torchq._runtime.rewrites import Readers
from torchq._runtime.rules.tokens import REARRANGING
from torchq._runtime.scheduling import Run, Schedule, Statement
from torchq._runtime.views import Buffer, Step

_SIZE = re.compile(r"\w+\.shape\[\d+\]")
_READS_NO_VALUES = re.compile(r"\w+_like|new_\w+")
_SAME_VALUES = re.compile(r"\w+ = \w+(\.view\(\[[^]]*\]\)|\.to\(\w+\)|\.contiguous\(\))")
_SAME_TENSOR = re.compile(r"\w+ = \w+(\.contiguous\(\))?")
_UPDATE = re.compile(r"(del )?\w+\[.*")
_COUNT = re.compile(r"(\w+)\['(\w+)'\] = (\w+)")
# A cache's lengths are set by a call, which has `UNREAD` taken from any that the tokens add to.
_COMMIT = re.compile(r"\w+\(.*")


class Planned(NamedTuple):
    """A stream that is ready to run.

    Attributes:
        commits: These tell its caches' owners how many tokens it has left unread.
        is_current: Tells whether the model is still as the graph found it.
    """

    stream: Any
    commits: list[Callable[[int], None]]
    is_current: Callable[[], bool] = bool

    def end(self) -> None:
        for commit in self.commits:
            commit(self.stream.unread)


def _planned(program: Any, places: list[int], tokens: Any, given: Any, commits: Any) -> Any:
    place = next((place for place in places if given[0][place] is tokens), None)
    if place is None:
        return "torch reads its tokens"
    stream = program.stream(*tokens.shape, place, *given)
    return Planned(stream, commits) if stream else "one of its steps takes all the tokens at once"


def planning_statements(schedule: Schedule, lines: Lines) -> list[str]:
    """Returns a body that takes `tokens`, and gives a `Planned` or else the reason why not."""
    if len(schedule.runs) != 1:
        raise UnsupportedError("torch runs some ops between its layers")
    (run,) = schedule.runs
    places = [
        place
        for place, line in enumerate(run.given[0])
        if type(line) is Line
        and line.text.isidentifier()
        and _only_tables_read(line, schedule.readers)
    ]
    if not places:
        raise UnsupportedError("torch reads its tokens")
    if any(op in ("max", "amax") for op, _, _ in schedule.left):
        raise UnsupportedError("what it does with one position may depend on the last")
    if any(state.text.startswith("torch.zeros") for state in run.given[-1]):
        raise UnsupportedError("its states start afresh when it is given several tokens")
    before, after = schedule.statements[: run.position], schedule.statements[run.position + 1 :]
    ending = Code(
        "return {}({}, {}, tokens, {}, commits)", (_planned, run.program, places, run.given)
    )
    if any(_UPDATE.fullmatch(each.text) for each in before):
        raise UnsupportedError("it keeps more than keys, values and states in its cache")
    return [
        *(each.text for each in before),
        "commits = []",
        *_without_logits(after, run),
        lines.text_of(ending, []),
    ]


def _only_tables_read(item: Any, readers: Readers) -> bool:
    """Returns whether nothing else that depends on it needs its values."""
    for reader in readers[item]:
        if type(reader) is Step:
            is_harmless = type(reader.kind) is steps.LookUp
        elif type(reader) is Buffer:
            is_harmless = reader.producer is item and _only_tables_read(reader, readers)
        elif (op := reader.left[0] if reader.left else "") in REARRANGING:
            is_harmless = _only_tables_read(reader, readers)
        else:
            is_harmless = bool(_SIZE.fullmatch(reader.text) or _READS_NO_VALUES.fullmatch(op))
        if not is_harmless:
            return False
    return True


def _without_logits(statements: list[Statement], run: Run) -> list[str]:
    """Keeps what follows the program, but for the result. The states will change in place."""
    logits = {each.name for each in run.outputs}
    states = {each.name for each in run.given[-1]}
    kept = []
    for text, made, read in statements:
        if text == "pass" or text.startswith("return "):
            continue
        if logits.intersection(read):
            if not _SAME_VALUES.fullmatch(text):
                raise UnsupportedError("torch works on its last layer's results")
            logits.update(made)
        elif _COMMIT.fullmatch(text):
            kept.append(f"commits.append(lambda UNREAD: {text})")
        elif (count := _COUNT.fullmatch(text)) and count[2] in TOKEN_COUNTS:
            change = f"{count[1]}.update({count[2]}={count[3]} - UNREAD)"
            kept.append(f"commits.append(lambda UNREAD: {change})")
        elif _UPDATE.fullmatch(text) or states.intersection(read):
            if not states.issuperset(read) or (made and not _SAME_TENSOR.fullmatch(text)):
                raise UnsupportedError("it keeps more than keys, values and states in its cache")
            states.update(made)
            kept.append(text)
        else:
            kept.append(text)
    return kept
