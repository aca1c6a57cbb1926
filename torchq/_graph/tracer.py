"""Records the calls that a model makes to torch, while it runs on real tensors."""

import itertools
import math
import operator
import re
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from inspect import isfunction
from types import FrameType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchq._graph import layouts
from torchq._graph.memory import Alias, Copying, are_equal, share_memory
from torchq._graph.nodes import PLAIN_TYPES, CaptureError, Node, TensorInfo, leaves_of, map_leaves
from torchq._graph.numbers import TracedFloat, TracedInt, is_traced, plain
from torchq._torch_internals import (
    DisableTorchFunction,
    OpOverload,
    is_any_autocast_enabled,
    is_in_func_transform,
    write_count,
    writes_to_an_argument,
)

# The answers to these follow from the dtypes and ranks of the inputs, which a graph fixes.
_FIXED = re.compile(
    r"dtype|device|n?dim|ndimension|layout|itemsize|element_size|requires_grad_?|grad_fn|names"
    r"|is_(?!nonzero|same_size|set_to|contiguous)\w+|get_device|result_type|_base|_set_grad_enabled"
)
_SIZES = "shape", "size", "numel", "nelement", "__len__"
_LAYOUT = re.compile(
    r"stride|as_strided|storage_offset|data_ptr|(untyped_)?storage|numpy|array|dlpack|set_?"
    r"|_version"
)
_VIEWS_IN_PLACE = re.compile(r"(un)?squeeze_|transpose_|t_|swap\w+_")
_RESIZING = re.compile(r"resize\w*_|as_strided_")
_RANDOM = re.compile(
    r"rand|dropout|bernoulli|nomial|normal_?$|uniform|poisson|exponential|gumbel|rrelu|gamma$"
    r"|cauchy|geometric|dirichlet"
)
_MAYBE_RANDOM = re.compile(r"attention|lstm|gru|rnn|fractional")
_CASTS = re.compile(r"to|type|type_as|cpu|float|half|bfloat16|double|long|int|bool")
_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?")
_CUSTOM = re.compile(r"(?!aten\.|prims\.|torchq\.)\w+\.")
_IN_PLACE_OPERATORS = re.compile(r"__i(add|sub|mul|\w*div|mod|pow|and|or|xor|\wshift|matmul)__")
_PRODUCTS = "torchq.linear", "torchq.convolution", "torchq._expert_linear"
_VIEWS_OR_COPIES = "contiguous", "reshape", "reshape_as", "flatten", "ravel", "sum_to_size"
_MOST_LISTED = 256


@cache
def _describe(function: Any) -> tuple[str, Any, bool]:
    """Returns a function's op, the function that replays it, and whether it writes."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
        return name, operator.attrgetter(name), False
    if type(function).__module__ == "torch._ops":
        return str(function).removesuffix(".default"), function, False
    if match := _IN_PLACE_OPERATORS.fullmatch(name):
        return match[1], function, True
    if name.startswith("__"):
        kept = name in ("__bool__", "__int__", "__float__", "__index__", "__len__")
        return name if kept else name.strip("_"), function, name == "__setitem__"
    if name.endswith("_") and not (_VIEWS_IN_PLACE.fullmatch(name) or _RESIZING.fullmatch(name)):
        return name[:-1], function, True
    return name, function, False


@cache
def _declares_a_write(function: Any) -> bool:
    """torch counts a write only once it is done, and not at all if it is through a pointer."""
    if type(function).__module__ != "torch._ops":
        return False
    if isinstance(function, OpOverload):
        return writes_to_an_argument(function)
    return all(writes_to_an_argument(getattr(function, name)) for name in function.overloads())


def _argument(args: Any, kwargs: dict[str, Any], position: int, *names: str) -> Any:
    return next((kwargs[name] for name in names if name in kwargs), *args[position : position + 1])


def _place() -> str:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torchq"):
        frame = frame.f_back
    code = frame and frame.f_code
    return getattr(code, "co_qualname", code.co_name) if code else ""


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is Node:
        return value
    if kind in (tuple, list):
        return kind, *map(_key, value)
    if kind is slice:
        return kind, _key(value.start), _key(value.stop), _key(value.step)
    return (kind, repr(value)) if kind in PLAIN_TYPES or kind is dict else id(value)


def _key_of_call(op: str, function: Any, args: Any, kwargs: dict[str, Any]) -> object:
    return op, function, _key(args), *((name, _key(each)) for name, each in kwargs.items())


class Tracer(TorchFunctionMode):
    """Makes a node of each call. It holds no tensor but those that the model holds too.

    Attributes:
        is_symbolic: Whether sizes and numbers are variables. If not, each is pinned as it is read.
        has_raised: Whether an op or the tracing of it has failed, which the model might catch.
    """

    def __init__(self, *, is_symbolic: bool) -> None:
        super().__init__()
        self.is_symbolic, self.is_paused, self.has_raised = is_symbolic, False, False
        self.nodes: list[Node] = []
        self._known: dict[object, Node] = {}
        self._aliases: dict[int, tuple[weakref.ref[Tensor], Alias]] = {}
        self._found: list[weakref.ref[Tensor]] = []
        # By a tensor's identity, its memory's count of writes and torch's, when it was last seen.
        self._counts: dict[int, tuple[int, int]] = {}
        # The nodes whose layouts are guarded, and the layout of each input.
        self._laid_out: set[Node] = set()
        self.input_layouts: dict[Node, int] = {}
        # The guards that are there only because a number was written as this text.
        self._texts: dict[Node, str] = {}

    def add(
        self, op: str, function: Any, args: Any, kwargs: Any, example: Any, has_effect: bool = False
    ) -> Node:
        """Returns a node for the call, which is an earlier one if that made the same call."""
        has_effect |= op == "guard" or "assert" in op or bool(_RANDOM.search(op))
        key = _key_of_call(op, function, args, kwargs)
        if (node := self._known.get(key)) is None:
            node = Node(op, function, args, kwargs, example, has_effect)
            node.follows_product = op in _PRODUCTS or (
                op != "size" and any(each.follows_product for each in node.inputs())
            )
            node.place = _place() if isinstance(example, tuple) else ""
            self.nodes.append(node)
            if op == "guard" or not has_effect:
                self._known[key] = node
        return node

    def pin(self, node: Node, text: str | None = None) -> None:
        """Adds a guard that the node keeps its value, which may only be needed as this `text`."""
        if self.is_paused:
            return
        if node.follows_product:
            self.has_raised = True
            raise CaptureError(f"what it does depends on the values in a tensor, in {_place()}")
        count = len(self.nodes)
        guard = self.add("guard", None, (node, node.example), {}, None)
        if text is None:
            self._texts.pop(guard, None)
        elif len(self.nodes) > count:
            self._texts[guard] = text

    def unpin_message(self, message: str) -> None:
        """Drops the guards that were just added for the sake of a message that goes unused."""
        recent = itertools.takewhile(
            lambda node: type(node.example) is not TensorInfo, reversed(self.nodes)
        )
        for guard in [node for node in recent if node in self._texts]:
            if self._texts[guard] in message:
                self.nodes.remove(guard)
                del self._known[_key_of_call("guard", None, guard.args, {})], self._texts[guard]

    def compute(self, function: Callable[..., Any], *numbers: Any) -> Any:
        result = function(*map(plain, numbers))
        if self.is_paused:
            return result
        args = tuple(map(self.node_of, numbers))
        return self.number(self.add(function.__name__, function, args, {}, result))

    def number(self, node: Node) -> Any:
        """Returns what the model is given for a node that is no tensor."""
        kind = {int: TracedInt, float: TracedFloat}.get(type(node.example))
        if kind and self.is_symbolic:
            return kind(self, node)
        self.pin(node)
        return node.example

    def bind(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = weakref.ref(tensor), alias
        self._counts[id(tensor)] = alias.memory.writes, _write_count(tensor)

    def alias_of(self, tensor: Tensor) -> Alias:
        reference, alias = self._aliases.get(id(tensor), (None, None))
        if alias is None or reference is None or reference() is not tensor:
            alias = self.bind_constant(tensor, weakref.ref(tensor))
            self._found.append(weakref.ref(tensor))
        before, now = self._counts[id(tensor)], (alias.memory.writes, _write_count(tensor))
        if before[0] == now[0] and before[1] != now[1]:
            raise CaptureError(f"it writes to a tensor outside torch's functions, in {_place()}")
        self._counts[id(tensor)] = now
        return alias

    def bind_constant(self, tensor: Tensor, reference: Callable[[], Tensor | None]) -> Alias:
        was_paused, self.is_paused = self.is_paused, True
        if not tensor.is_cpu:
            raise CaptureError(f"it uses a tensor on {tensor.device}")
        node = Node("constant", reference, (), example=TensorInfo.of(tensor))
        self.is_paused = was_paused
        self.nodes.append(node)
        self.bind(tensor, alias := Alias.fresh(node, "one of the model's own tensors"))
        return alias

    def node_of(self, leaf: Any) -> Any:
        if is_traced(leaf):
            return leaf.source if leaf.recorder is self else plain(leaf)
        if isinstance(leaf, numpy.number):
            return leaf.item()
        return self.alias_of(leaf).read(self.add) if isinstance(leaf, Tensor) else leaf

    def hold_constants(self) -> set[int]:
        """Gives each constant's node its tensor, and returns the identities of those."""
        constants = [node for node in self.nodes if node.op == "constant"]
        for node in constants:
            node.args, node.function = (node.function(),), None
        return {id(node.args[0]) for node in constants}

    def has_lost_constants(self) -> bool:
        """A tensor that came from nowhere, and is gone now, was made where tracing can't see."""
        return any(reference() is None for reference in self._found)

    def has_leaked(self) -> bool:
        """Returns whether something still holds a tensor that the call made."""
        return any(
            reference() is not None and alias.memory.owner is None
            for reference, alias in self._aliases.values()
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._trace(function, args, kwargs or {})
        except (RuntimeError, IndexError, CaptureError):
            self.has_raised |= not self.is_paused
            raise

    def _trace(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.new and type(args[-1]) is torch.Size:
            function = Tensor.new_empty  # A plain tuple, as a node has, would be taken for values.
        op, replay, writes = _describe(function)
        given = leaves_of((args, kwargs))
        real_args, real_kwargs = args, kwargs
        if any(map(is_traced, given)):
            real_args, real_kwargs = map_leaves(plain, (args, kwargs))
        if self.is_paused or _FIXED.fullmatch(op):
            return function(*real_args, **real_kwargs)
        if op in _SIZES:
            return self._size(op, *args, **kwargs)
        if op == "is_contiguous":
            self._pin_layout(self.node_of(args[0]), has_gaps=bool(kwargs))
            return function(*args, **kwargs)
        if _DROPOUT.fullmatch(op) and not (
            _argument(args, kwargs, 2, "training", "train") and _argument(args, kwargs, 1, "p")
        ):
            return function(*real_args, **real_kwargs)
        self._check_call(op, function, args, kwargs, given)
        if op == "stride":
            return self._stride(*args, **kwargs)
        if _VIEWS_IN_PLACE.fullmatch(op):
            return self._view_in_place(op, args, kwargs)

        tensors = [leaf for leaf in given if isinstance(leaf, Tensor)]
        if kwargs.get("inplace"):
            writes, kwargs = True, kwargs | {"inplace": False}
        elif writes:
            replay = Copying(function)
        elif replay in (Tensor.view, Tensor.view_as) and torch.dtype not in map(type, given):
            # The graph's tensors may have other strides than the model's.
            replay = Tensor.reshape if op == "view" else Tensor.reshape_as
        if writes:
            self._prepare_write(self.alias_of(args[0]))
        node_args, node_kwargs = map_leaves(self.node_of, (args, kwargs))
        counts = list(map(_write_count, tensors))
        result, has_effect = _run(op, partial(function, *real_args, **real_kwargs), tensors)

        if _CASTS.fullmatch(op) and (result is args[0] or isinstance(result, str)):
            return result
        if writes:
            node = self.add(op, replay, node_args, node_kwargs, TensorInfo.of(args[0]))
            self._aliases[id(args[0])][1].write(node, self.add)
            return result
        if counts != list(map(_write_count, tensors)):
            raise CaptureError(f"{op} writes to one of its arguments, in {_place()}")
        node = self.add(op, replay, node_args, node_kwargs, _example_of(result), has_effect)
        if op.startswith("__") or op == "format":
            self.pin(node, result if op == "format" else None)
            return result
        result = self._traced(result, (node,), tensors)
        if op in _VIEWS_OR_COPIES:
            for each in (tensors[0], result):
                self.alias_of(each).memory.reshaped += [node, self.node_of(tensors[0])]
        return result

    def _prepare_write(self, alias: Alias) -> None:
        """A tensor that has to be copied to be reshaped may not have to be in another call."""
        alias.check_writable()
        while alias.memory.reshaped:
            self._pin_layout(alias.memory.reshaped.pop())

    def _pin_layout(self, tensor: Node, *, has_gaps: bool = False) -> None:
        """Makes the graph hold only where the model would lay out the tensor as it has now."""
        sizes = self._sizes(tensor) if has_gaps else []
        for node in layouts.ancestors(tensor, self._laid_out):
            if (layout := self.input_layouts.get(node)) is not None:
                self.pin(self.add("layout_of", layouts.layout_of, (node,), {}, layout))
            sizes += self._sizes(node) if layouts.may_have_gaps(node) else []
            if whole := layouts.sliced(node):
                mine, theirs = self._sizes(node), self._sizes(whole)
                pair_up: Any = zip if len(mine) == len(theirs) else itertools.product
                sizes += [a == b for a, b in pair_up(mine, theirs)]
        for size in sizes:
            bool(size > 1 or size)  # Each comparison adds a guard.

    def _check_call(
        self, op: str, function: Any, args: Any, kwargs: dict[str, Any], given: list[Any]
    ) -> None:
        if _LAYOUT.fullmatch(op):
            if not self._has_known_layout(op, args[0]):
                raise CaptureError(f"it uses a tensor's {op}, in {_place()}")
        elif _RESIZING.fullmatch(op) or kwargs.get("out") is not None:
            raise CaptureError(f"it calls {op} in place, in {_place()}")
        elif _declares_a_write(function):
            raise CaptureError(f"{op} writes to one of its arguments, in {_place()}")
        elif op.endswith(("batch_norm", "instance_norm")):
            statistics = _argument(args, kwargs, 1 if isfunction(function) else 3, "running_mean")
            if statistics is not None and _argument(args, kwargs, 5, "training", "use_input_stats"):
                raise CaptureError("it updates a norm's statistics")
        elif is_any_autocast_enabled() or is_in_func_transform() or torch.is_grad_enabled():
            raise CaptureError(f"it uses autocast, autograd or torch.func, in {_place()}")
        for leaf in given:
            if not isinstance(leaf, (Tensor, type, numpy.number, *PLAIN_TYPES)):
                raise CaptureError(f"it gives {op} a {type(leaf).__name__}, in {_place()}")

    def _has_known_layout(self, op: str, tensor: Tensor) -> bool:
        """The graph may lay out its own tensors otherwise, but can make any of them contiguous."""
        alias = self.alias_of(tensor)
        if alias.read(self.add).op == "constant":
            return not op.startswith("set")
        self._pin_layout(alias.node)
        # A slice has memory beyond its end, and so may another call's argument.
        is_whole = alias.memory.owner is None and tensor.nbytes == tensor.untyped_storage().nbytes()
        return tensor.is_contiguous() and (op == "stride" or (op == "as_strided" and is_whole))

    def _stride(self, tensor: Tensor, dim: int | None = None) -> Any:
        strides: Any = tensor.stride()
        if self.node_of(tensor).op != "constant":
            sizes = self._sizes(self.node_of(tensor))
            strides = tuple(math.prod(sizes[d + 1 :]) for d in range(len(sizes)))
        return strides if dim is None else strides[dim]

    def _view_in_place(self, op: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Traces the view that the op would return without its underscore."""
        tensor: Tensor = args[0]
        alias = self.alias_of(tensor)
        if not alias.views:
            alias.check_writable()
        view = self._trace(getattr(Tensor, op[:-1]), args, kwargs)
        real_args, real_kwargs = map_leaves(plain, (args, kwargs))
        alias = self.alias_of(view)
        getattr(Tensor, op)(*real_args, **real_kwargs)
        alias.memory.writes += 1
        self.bind(tensor, alias)
        return tensor

    def _sizes(self, node: Node) -> list[Any]:
        if node.op == "constant":
            return list(node.example.shape)
        return [
            self.number(self.add("size", Tensor.size, (node, d), {}, size))
            for d, size in enumerate(node.example.shape)
        ]

    def _size(self, op: str, tensor: Tensor, dim: int | None = None) -> Any:
        sizes = self._sizes(self.node_of(tensor))
        if op == "__len__":
            return int(sizes[0]) if sizes else len(tensor)
        if op in ("numel", "nelement"):
            return math.prod(sizes)
        return torch.Size(sizes) if dim is None else sizes[dim]

    def _traced(self, result: Any, path: tuple[Node, ...], given: list[Tensor]) -> Any:
        """Returns the result as the model is to see it. `path` leads to it from the call's node."""
        node = path[-1]
        if isinstance(result, Tensor):
            return self._traced_tensor(result, path, given)
        if isinstance(result, tuple | list):
            if len(result) > _MOST_LISTED:
                raise CaptureError(f"it splits a tensor into {len(result)} pieces, in {_place()}")
            count = self.add("len", len, (node,), {}, len(result))
            count.follows_product = False
            self.pin(count)
            items = []
            for i, each in enumerate(result):
                item = self.add("item_of", operator.getitem, (node, i), {}, _example_of(each))
                items.append(self._traced(each, (*path, item), given))
            return type(result)(items)
        if type(result) not in PLAIN_TYPES:
            raise CaptureError(f"{node.op} gives it a {type(result).__name__}, in {_place()}")
        return None if result is None else self.number(node)

    def _traced_tensor(self, result: Tensor, path: tuple[Node, ...], given: list[Tensor]) -> Tensor:
        node = path[-1]
        if not result.is_cpu:
            raise CaptureError(f"it makes a tensor on {result.device}, in {_place()}")
        if "squeeze" in node.op and "unsqueeze" not in node.op:
            rank = self.add("rank", Tensor.dim, (node,), {}, result.ndim)
            rank.follows_product = False
            self.pin(rank)
        source = next((each for each in given if share_memory(result, each)), None)
        if source is None:
            is_weight = not node.example.is_plain and not node.follows_product
            self.bind(result, Alias.fresh(node, "a weight" if is_weight else None))
            return result
        alias = self.alias_of(source)
        if any(result is each for each in given):
            # With other sizes this may be a new tensor, so it mustn't take its argument's node.
            result = result.view_as(result)
        if path[0].args and path[0].args[0] is alias.node:
            self.bind(result, alias.viewed(path))
        else:
            # Neither could follow a write to the other.
            alias.memory.owner = alias.memory.owner or f"a tensor that {node.op} has viewed"
            self.bind(result, Alias.fresh(node, alias.memory.owner))
        return result


def _write_count(tensor: Tensor) -> int:
    with DisableTorchFunction():
        return 0 if tensor.is_inference() else write_count(tensor)


def _run(op: str, call: Callable[[], Any], tensors: list[Tensor]) -> tuple[Any, bool]:
    """Returns a call's result, and whether the same call might give another."""
    if _CUSTOM.match(op):
        # Its schema may not tell all that it does.
        saved = [(each, each.clone()) for each in tensors if TensorInfo.of(each).is_plain]
        result = call()
        written = [(each, values) for each, values in saved if not are_equal(each, values)]
        for each, values in written:
            each.data.copy_(values)
        if written or result is None:
            raise CaptureError(f"{op} writes to one of its arguments, in {_place()}")
        return result, True
    state = torch.get_rng_state() if _MAYBE_RANDOM.search(op) else None
    return call(), state is not None and not state.equal(torch.get_rng_state())


def _example_of(result: Any) -> Any:
    if isinstance(result, Tensor):
        return TensorInfo.of(result)
    return tuple(map(_example_of, result)) if isinstance(result, tuple | list) else result
