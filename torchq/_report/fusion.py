"""What the graphs of a fused model run in the engine, and what they leave to torch."""

from collections import Counter, defaultdict

from torch.nn import Module

from torchq._models.slots import slots_of
from torchq._runtime.fused import forwards_in
from torchq.nn._layers import QuantizedLayer

_MOST_OPS = 6


def fused_layers(model: Module) -> dict[str, bool]:
    """Tells, for each quantized layer, whether the engine runs all its matrices."""
    graphs = [graph for forward in forwards_in(model) for graph in forward.graphs]
    matrices = {matrix for graph in graphs for matrix in graph.matrices}
    return {
        name: all(id(slot.matrix) in matrices for slot in slots_of(layer))
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLayer)
    }


def left_to_torch(model: Module) -> tuple[str, ...] | None:
    """Lists the modules that run their own code, and then ops, with the most frequent first."""
    if not (forwards := forwards_in(model)):
        return None
    modules: dict[str, None] = {}
    counts = Counter[tuple[str, str, str]]()
    for forward in forwards:
        if forward.cause is not None:
            modules[f"the code of {type(forward.module).__name__}, because {forward.cause}"] = None
        # A call runs only one of a module's graphs.
        most = Counter[tuple[str, str, str]]()
        for graph in forward.graphs:
            most |= Counter(graph.left)
        counts += most
    ops = defaultdict[tuple[str, str], dict[str, int]](dict)
    for (op, place, reason), count in counts.most_common():
        ops[place, reason][op] = count
    return *modules, *(_describe(*key, found) for key, found in ops.items())


def _describe(place: str, reason: str, counts: dict[str, int]) -> str:
    ops = [op if count == 1 else f"{op} x{count}" for op, count in counts.items()]
    rest = f" and {len(ops) - _MOST_OPS} more" if len(ops) > _MOST_OPS else ""
    return f"{', '.join(ops[:_MOST_OPS])}{rest}{place and ' in '}{place}, because {reason}"
