"""Goes through a graph, and gives each node to a rule of the engine's or else to torch."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchq._graph.arguments import Code, Returned
from torchq._graph.capture import Graph
from torchq._graph.memory import share_memory
from torchq._graph.nodes import Node, TensorInfo, leaves_of, map_leaves
from torchq._runtime.chains import Builder, External
from torchq._runtime.lines import ONE, Line, Lines, Size, UnsupportedError, product
from torchq._runtime.views import Buffer, Dims, Operand, Step, View, features_in, pieces_of, rows_in
from torchq._tensor.qtensor import QTensor

Rule = Callable[["Lowering", Node], Any]
RULES: dict[str, list[Rule]] = {}
FLOATS = torch.float32, torch.bfloat16, torch.float16

# What is folded is compared with its copy in each call, so it must be small.
_MOST_FOLDED = 1 << 18
_SAME_SHAPE = {"clone", "contiguous", "detach", "to", "float", "type", "type_as", "copy", "setitem"}
# torch's ops whose result may share the memory of their first argument.
_VIEWING = re.compile(
    r"view\w*|reshape\w*|(un)?flatten|ravel|(un)?squeeze|permute|transpose|swap\w+|move\w+|m?[tTH]"
    r"|expand\w*|broadcast_to|getitem|item_of|select|narrow|\w*split\w*|chunk|unbind|unfold"
    r"|diagonal|as_strided|contiguous|to|detach|data|real|imag"
)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x2": "other"}
_NUMPY_KEYWORDS |= dict.fromkeys(["x", "x1", "a"], "input")
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/"}
_SYMBOLS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_logger = logging.getLogger("torchq")


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Registers a function that lowers a node, or raises `UnsupportedError`, or returns None."""

    def register(function: Rule) -> Rule:
        for op in ops:
            RULES.setdefault(op, []).append(function)
        return function

    return register


@dataclass(frozen=True, eq=False)
class Constant:
    """A value that follows from the model's own tensors, which are its `sources`."""

    value: Any
    sources: tuple[Tensor, ...]


@dataclass(frozen=True)
class Deferred:
    """A tensor that is written as a line only where torch needs it."""

    shape: list[Size]
    write: Callable[[], Line]


class Lowering:
    """Holds each node's value: a number, a size, a constant, a line, a view, or a rule's record.

    Attributes:
        shared, copied: The model's tensors that the result points into, and that it has copies of.
        generates: Whether the call carries keys or states from token to token.
        seeds: The nodes that a layer needs, which are worth bringing into the engine, each with
            the width of that layer's input.
    """

    def __init__(self, graph: Graph, pack: Callable[..., Any] | None) -> None:
        self.graph, self.pack = graph, pack
        self.lines = Lines(self._resolve)
        self.rows = Builder(self.lines)
        self.values: dict[Node, Any] = {}
        self.memo: dict[object, Any] = {}
        self.shared: dict[int, Tensor] = {}
        self.copied: dict[int, Tensor] = {}
        self.seeds: dict[Node, int] = {}
        self.users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        self.generates = any(node.op in ("pages", "scan") for node in graph.nodes)
        self.last_linear: Node | None = None
        self.product_dtypes = {torch.float32}
        self._replays: dict[Node, Line] = {}
        self._shapes: dict[Node, list[Size]] = {}
        self._returned: dict[Returned, Any] = {}
        self._viewed: dict[Node, Node] = {}
        self._handed_out: set[object] = set()
        for node in reversed(graph.nodes):
            self._survey(node)

    def _survey(self, node: Node) -> None:
        if node.op in RULES and "." not in node.op:
            _standardize(node)
        inputs = list(node.inputs())
        for each in inputs:
            self.users[each].append(node)
        if node.op in ("torchq.linear", "torchq.convolution") and node.example.dtype in FLOATS:
            self.product_dtypes.add(node.example.dtype)
        if node.op == "torchq.linear":
            self.last_linear = self.last_linear or node
            self.seeds[inputs[0]] = node.argument(0, "x").example.shape[-1]
        elif node in self.seeds and node.op in RULES:
            # Any other width might vary, and the engine would need a graph for each.
            width, rows = self.seeds[node], node.example.shape[:-1]
            for each in inputs:
                shape = each.example.shape if type(each.example) is TensorInfo else None
                if shape in ((*rows, width), (*rows, 1)):
                    self.seeds[each] = width

    def run(self) -> None:
        for node in self.graph.nodes:
            self.values[node] = self._lower(node)
        first, count = self._barrier(), len(self.lines.items)
        uses: list[Any] = []
        self.lines.text_of([self.graph.updates, self.graph.result], uses)
        # One program computes all the results, before any of them is reshaped.
        first.uses += [
            x for line in self.lines.items[count:] for x in line.uses if type(x) is Buffer
        ]
        # No argument changes until nothing more can fail.
        self._barrier().uses += uses
        for update in self.graph.updates:
            self.lines.statement("{}", update)
        self.lines.statement("return {}", self.graph.result)

    def _barrier(self) -> Line:
        """Returns a line that does nothing, once all that it uses is done."""
        line = self.lines.add("pass", is_kept=True, is_unique=True)
        line.name = None
        return line

    def forget(self) -> None:
        """Breaks the cycles that would keep weights alive until Python next collects garbage."""
        for step in self.lines.items:
            if type(step) is Step:
                step.outputs, step.kind = [], None
        for holder in (self.lines, self.rows, self):
            vars(holder).clear()

    def _lower(self, node: Node) -> Any:
        if node.op == "constant":
            return Constant(node.args[0], _parts_of(node.args[0]))
        if node.op == "input":
            line = self.lines.add(
                node.args[0], hint=node.example if type(node.example) is int else 0
            )
            return Size(1, (line,)) if type(node.example) is int else line
        if node.op == "guard":
            return self._guard(*node.args)
        if node.op == "size":
            return self.shape(node.args[0])[node.args[1]]
        if type(node.example) in (int, float, bool):
            return self._number(node)
        if (folded := self._fold(node)) is not None:
            return folded
        reason = "torch computes its inputs" if node.op in RULES else "the engine has no such op"
        is_empty = type(node.example) is TensorInfo and 0 in node.example.shape
        if is_empty and node.op in RULES and node.op not in ("getitem", "item_of"):
            self.values[node] = self.replay(node, "it is empty")
            if node.follows_product:
                # Or else a graph that leaves all to torch would serve the later calls too.
                self.lines.pin(product(self.shape(node)))
            return self.values[node]
        for each in RULES.get(node.op, ()):
            try:
                if (value := each(self, node)) is not None:
                    return value
            except UnsupportedError as error:
                reason = str(error)
            except (LookupError, TypeError, AttributeError):
                # torch has more ways to spell a call than any rule knows.
                _logger.debug("torchq: a rule for %s failed", node.op, exc_info=True)
                reason = "its arguments have a form that the engine doesn't know"
        if node.args and (node.op in _SAME_SHAPE or node.op.endswith("_like")):
            self._shapes[node] = self.shape(node.args[0])
        return self.replay(node, reason)

    def _guard(self, node: Node, expected: Any) -> None:
        value = self.values[node]
        if type(value) is Size:
            self.lines.pin(value)
        elif node.op in ("eq", "ne") and (node.op == "eq") == expected and self._are_sizes(node):
            self.lines.are_equal(*map(self.size, node.args))
        elif type(value) is Line:
            self.lines.guard("{} == {}", value, expected)
            self.values[node] = expected
        elif type(value) is Constant:
            self._note(value, copies=True)

    def _are_sizes(self, node: Node) -> bool:
        return all(type(self.value(each)) in (int, Size) for each in node.args)

    def _number(self, node: Node) -> Any:
        given = [self.value(each) for each in node.args]
        if node.op in ("len", "rank") and isinstance(given[0], list | View):
            return node.example
        if all(type(self.value(each)) in (int, float, bool) for each in node.inputs()):
            return node.example
        if (folded := self._fold(node)) is not None:
            self._note(folded, copies=True)
            return node.example
        if self._are_sizes(node) and len(given) == 2:
            first, second = map(self.size, node.args)
            if node.op == "mul":
                return product([first, second])
            if node.op in ("add", "sub") and second == Size(0):
                return first
            if node.op == "add" and first == Size(0):
                return second
            if node.op == "floordiv" and (exact := self.lines.exact_quotient(first, second)):
                return exact
            if node.op in ("eq", "ne", "le", "lt", "ge", "gt") and first == second:
                return node.example
        if node.op in _SYMBOLS and len(given) == 2:
            code = Code(f"{{}} {_SYMBOLS[node.op]} {{}}", node.args)
        else:
            code = self._call(node)
        if type(node.example) is int:
            return self.lines.size(node.example, "{}", code)
        return self.lines.add("{}", code)

    def _fold(self, node: Node) -> Constant | None:
        given = [self.value(each) for each in node.inputs()]
        constants = [each for each in given if type(each) is Constant]
        if node.has_effect or node.follows_product:
            return None
        if not all(type(each) in (Constant, int, float, bool) for each in given):
            return None
        sources = {id(source): source for each in constants for source in each.sources}
        if sum(each.numel() for each in sources.values()) > _MOST_FOLDED or not all(
            type(each) in (Tensor, torch.nn.Parameter) and each.layout == torch.strided
            for each in sources.values()
        ):
            return None

        def real(leaf: Any) -> Any:
            value = self.value(leaf)
            return value.value if type(value) is Constant else value

        args, kwargs = map_leaves(real, (node.args, node.kwargs))
        return Constant(node.function(*args, **kwargs), tuple(sources.values()))

    def _call(self, node: Node) -> Code:
        keywords = "".join(f", {name}={{}}" for name in node.kwargs)
        template = f"{{}}({', '.join('{}' for _ in node.args)}{keywords})".replace("(, ", "(")
        return Code(template, (node.function, *node.args, *node.kwargs.values()))

    def replay(self, node: Node, reason: str) -> Line:
        """Returns the line that calls torch's own function for the node."""
        if node not in self._replays:
            if _VIEWING.fullmatch(node.op):
                self._viewed[node] = next(node.inputs())
            if node.function in (torch.view_as_complex, Tensor.view) and node.args:
                # A tensor from the engine may have other strides than the model's.
                node.args = Code("{}.contiguous()", node.args[:1]), *node.args[1:]
            elif node.op == "as_strided" or "." in node.op:
                # These may rely on the strides that they were traced with.
                node.args = map_leaves(self._as_traced, node.args)
            is_op = type(node.example) is not int and node.op != "item_of"
            self._replays[node] = self.lines.add(
                "{}",
                self._call(node),
                is_unique=node.has_effect,
                is_kept=node.has_effect,
                left=(node.op, node.place, reason) if is_op else None,
            )
        return self._replays[node]

    def _as_traced(self, leaf: Any) -> Any:
        is_dense = type(leaf) is Node and getattr(leaf.example, "is_contiguous", False)
        if is_dense and type(self.value(leaf)) is not Constant:
            return Code("{}.contiguous()", (leaf,))
        return leaf

    def _resolve(self, leaf: Any) -> Any:
        """Gives what stands for a node in a line."""
        if type(leaf) is Returned:
            return self._result(leaf)
        if type(leaf) is not Node:
            return leaf
        value = self.value(leaf)
        if type(value) is Constant:
            return self._note(value)
        if type(value) is View:
            line = self.rows.external(value).source
            dtype = leaf.example.dtype
            return line if dtype == torch.float32 else self.lines.add("{}.to({})", line, dtype)
        if type(value) is Deferred:
            return value.write()
        if type(value) in (Line, Size, int, float, bool):
            return value
        return self.replay(leaf, "its result is needed outside the engine")

    def _result(self, returned: Returned) -> Any:
        if returned not in self._returned:
            node = returned.node
            found = self._resolve(node)
            if self._needs_copy(returned):
                found = self.lines.add("{}.clone()", found, is_unique=True)
            if node.example.is_contiguous and node.op not in ("input", "constant"):
                found = self.lines.add("{}.contiguous()", found)
            self._returned[returned] = found
        return self._returned[returned]

    def _needs_copy(self, returned: Returned) -> bool:
        """The graph may have made one tensor of what the model made twice, or one for all calls."""
        node = returned.node
        while node in self._viewed and type(self.value(node)) is Line:
            node = self._viewed[node]
        value = self.value(node)
        if type(value) is Constant:
            return returned.is_fresh or not any(_shares(value, each) for each in value.sources)
        if node.op == "input":
            return returned.is_fresh
        memory = self.rows.dense(value).buffer if type(value) is View else value
        if type(memory) is Buffer and type(memory.producer) is Line:
            return True
        key = memory if type(memory) in (Buffer, Line) else node
        is_taken = key in self._handed_out
        self._handed_out.add(key)
        return is_taken

    # The rest is for rules.

    def call(self, op: str, function: Any, args: tuple[Any, ...], example: TensorInfo) -> Node:
        """Lowers a call that the model didn't make, as a part of one that it did."""
        node = Node(op, function, args, example=example)
        node.follows_product = any(each.follows_product for each in node.inputs())
        self.users[node], self.values[node] = [], self._lower(node)
        return node

    def value(self, argument: Any) -> Any:
        """Returns a node's value, with a size that is the same in every call as an int."""
        value = self.values[argument] if type(argument) is Node else argument
        if type(value) is Size and not (value := self.lines.known(value)).factors:
            return value.coefficient
        return value

    def view(self, argument: Any) -> View | None:
        value = self.value(argument)
        return value if type(value) is View else None

    def size(self, argument: Any) -> Size:
        if type(value := self.value(argument)) not in (int, Size):
            raise UnsupportedError("one of its sizes is a tensor")
        return product([value])

    def number(self, argument: Any) -> Any:
        """Returns plain numbers, and pins the graph to any that are variables."""

        def one(leaf: Any) -> Any:
            if type(leaf) is not Node:
                return leaf
            if type(leaf.example) is TensorInfo:
                if leaf.example.shape not in ((), (1,)):
                    raise UnsupportedError("it takes a tensor where a number is usual")
                return self.constant(leaf).item()
            self._guard(leaf, leaf.example)
            return leaf.example

        return map_leaves(one, argument)

    def shape(self, node: Node) -> list[Size]:
        value = self.values[node]
        if type(value) is Constant:
            return list(map(Size, node.example.shape))
        if type(value) is not Line:
            return list(value.shape)
        if node not in self._shapes:
            self._shapes[node] = [
                self.lines.size(hint, f"{{}}.shape[{d}]", value)
                for d, hint in enumerate(node.example.shape)
            ]
        return self._shapes[node]

    def _note(self, constant: Constant, *, copies: bool = False) -> Any:
        for source in constant.sources:
            if source.layout == torch.strided and type(source) in (Tensor, torch.nn.Parameter):
                is_shared = not copies and _shares(constant, source)
                (self.shared if is_shared else self.copied)[id(source)] = source
        return constant.value

    def constant(self, argument: Any, *, copies: bool = True) -> Any:
        """Returns a tensor that is the same in every call. Without `copies`, it is pointed into."""
        if argument is None:
            return None
        if type(value := self.value(argument)) is not Constant:
            raise UnsupportedError("its weights are computed in each call")
        if copies and sum(each.numel() for each in value.sources) > 4 * _MOST_FOLDED:
            raise UnsupportedError("it would need a copy of a large tensor")
        if type(value.value) in (Tensor, torch.nn.Parameter):
            return self._note(value, copies=copies)
        if not copies:
            raise UnsupportedError(f"its weights are a {type(value.value).__name__}")
        tensor = self._note(value, copies=True)
        return tensor.dequantize() if isinstance(tensor, QTensor) else tensor.clone()

    def floats(self, argument: Any) -> Any:
        return None if argument is None else self.constant(argument).detach().float().contiguous()

    def operand(self, argument: Any) -> View | External | float:
        value = self.value(argument)
        if isinstance(value, View | int | float):
            return value
        if type(argument) is not Node or type(argument.example) is tuple:
            raise UnsupportedError(f"it takes a {type(argument).__name__}")
        if type(argument.example) is not TensorInfo:
            return self.rows.variable(argument)
        if not argument.example.is_plain or argument.example.dtype.is_complex:
            raise UnsupportedError("it takes a complex, sparse or quantized tensor")
        if type(value) is Constant and value.value.numel() <= _MOST_FOLDED:
            if not value.value.ndim:
                return float(self.constant(argument))
            return External.of(self.constant(argument))
        return External(self.lines.add("{}", argument), self.shape(argument))

    def tensor(self, node: Node, kinds: str) -> View:
        """Returns a floating tensor as a view. `Builder.as_kinds` says what the kinds are."""
        if node.example.dtype not in FLOATS or len(kinds) != len(node.example.shape):
            raise UnsupportedError(
                f"it takes {node.example.dtype}, in {len(node.example.shape)} dimensions"
            )
        operand = self.operand(node)
        if isinstance(operand, int | float):
            raise UnsupportedError("it takes a number")
        return self.rows.as_kinds(operand, kinds)

    def step(
        self,
        kind: Any,
        extent: tuple[Size, ...],
        inputs: list[Operand],
        *outputs: Dims,
        **fields: Any,
    ) -> list[View]:
        """Adds a step, and returns its outputs."""
        samples, height, width, *_ = *extent, ONE, ONE
        step = Step(kind, (samples, height, width), inputs, **fields)
        for dims in outputs:
            pieces = pieces_of(dims)
            step.outputs.append(Buffer(rows_in(pieces), features_in(pieces), step))
        views = list(map(self.rows.whole, step.outputs, outputs))
        self.lines.items.append(step)
        return views


def _standardize(node: Node) -> None:
    """Spares the rules NumPy's keywords, and a first argument that is given by its name."""
    node.kwargs = {_NUMPY_KEYWORDS.get(name, name): each for name, each in node.kwargs.items()}
    if not node.args and "input" in node.kwargs and node.op != "where":
        node.args = (node.kwargs.pop("input"),)


def _shares(constant: Constant, source: Tensor) -> bool:
    parts = (part for each in leaves_of(constant.value) for part in _parts_of(each))
    return any(share_memory(part, source) for part in parts)


def _parts_of(value: Any) -> tuple[Tensor, ...]:
    if isinstance(value, QTensor):
        return tuple(part for part in value._stored.all_parts.values() if part is not None)
    return (value,) if isinstance(value, Tensor) else ()
