"""Stands in for a layer of a cache while a model is traced, and records its reads and writes."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torchq._graph.arguments import Arguments, Code, Opaque
from torchq._graph.memory import Alias
from torchq._graph.nodes import CaptureError, Node, TensorInfo
from torchq._integrations.transformers.fusing import paged_layers

Pair = tuple[Tensor, Tensor]
# Keys whose size comes from a few channels, as from Qwen2.5's biases, need 16 bits for the others.
_MOST_SPREAD_FOR_8_BITS = 6


def _format_for(keys: Tensor, values: Tensor, cache: str | None) -> paged_layers.Format:
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:3] or not values.numel():
        raise ValueError("these keys and values have no pages")
    if keys.dtype != values.dtype or keys.dtype == torch.float64:
        raise ValueError("pages hold less than these keys do")
    key_bytes = value_bytes = 1 if cache == "int8" else 2
    if key_bytes == 1:
        squares = keys.float().square().mean((0, 2))
        spread = (squares.mean(-1) / squares.median(-1).values).sqrt().max()
        key_bytes = 1 if spread < _MOST_SPREAD_FOR_8_BITS else 2
    return keys.shape[1], keys.shape[3], values.shape[3], key_bytes, value_bytes


class _TracedLayer(DynamicLayer):
    """Has the attributes of the layer, but for its keys and values.

    Args:
        name: The variable that the graph has the layer in.
        length: Its count of tokens, as a traced number.
    """

    def __init__(self, arguments: Arguments, layer: Any, name: str, length: Any) -> None:
        hidden = "keys", "values", "pages"
        vars(self).update({key: each for key, each in vars(layer).items() if key not in hidden})
        self._arguments, self._tracer = arguments, arguments.tracer
        self._layer, self._name = layer, name
        self.cumulative_length = length
        self._held: Pair | None = None
        self._pages: Node | None = None
        self._write: Node | None = None

    keys = property(lambda self: self._everything()[0])
    values = property(lambda self: self._everything()[1])

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise ValueError("a layer that is copied within the call must hold tensors")

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        was_paused, self._tracer.is_paused = self._tracer.is_paused, True
        try:
            yield
        finally:
            self._tracer.is_paused = was_paused

    def _open(self, keys: Tensor, values: Tensor, sequences: Any) -> None:
        form = _format_for(keys, values, self._arguments.options["cache"])
        given = self._arguments.input(self._name, None), form, self._tracer.node_of(sequences)
        self._pages = self._tracer.add("pages", paged_layers.pages_for, given, {}, None)
        self._sequences, self._dtype = sequences, keys.dtype

    def _read(self, pair: Pair, first: Any) -> Pair:
        """Makes the pair stand for the pages' tokens from the first on."""
        tracer, end = self._tracer, self.cumulative_length
        sizes = map(tracer.node_of, (self._sequences, first, end, end - first))
        with self._unseen():
            examples = tuple(map(TensorInfo.of, pair))
            both = tracer.add("read_cache", None, (self._pages, self._write, *sizes), {}, examples)
            both.follows_product = True
            for i, tensor in enumerate(pair):
                node = tracer.add("item_of", operator.getitem, (both, i), {}, examples[i])
                tracer.bind(tensor, Alias.fresh(node, "its cache"))
        return pair

    def _everything(self) -> Pair | tuple[None, None]:
        if not self.is_initialized:
            return None, None
        if self.is_sliding or self.cumulative_length == 0:
            raise ValueError("only a full layer's keys can be read as tensors")
        if self._held is None:
            name = self._arguments.variable(f"{{}}({self._name})", paged_layers.sequences_of)
            with self._unseen():
                keys, values = (each.detach() for each in paged_layers.tensors_of(self._layer))
                count = self._arguments.input(name, len(keys))
            self._held, sequences = (keys, values), self._tracer.number(count)
            with self._unseen():
                self._open(keys, values, sequences)
        return self._read(self._held, 0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Pair:
        if self._pages is not None:
            raise ValueError("a layer is used twice in one call")
        tracer, past, sequences = self._tracer, self.cumulative_length, key_states.shape[0]
        self.cumulative_length, self.is_initialized = past + key_states.shape[-2], True
        window = getattr(self, "sliding_window", None)
        first = 0 if window is None or past < window else past + 1 - window
        seen = past - first
        with self._unseen():
            self._open(key_states, value_states, sequences)
            given = self._pages, tracer.node_of(key_states), tracer.node_of(value_states)
            self._write = tracer.add("write_cache", None, given, {}, None)
            if count := int(seen):
                keys, values = paged_layers.tensors_of(self._layer)
                keys = torch.cat([keys[:, :, -count:], key_states], 2)
                values = torch.cat([values[:, :, -count:], value_states], 2)
            else:
                keys, values = key_states.clone(), value_states.clone()
        self._held = None if window else (keys, values)
        return self._read((keys, values), first)

    def finish(self) -> list[Code]:
        if self._pages is None:
            return []
        length = self._tracer.node_of(self.cumulative_length)
        given = paged_layers.commit, self._write or self._pages, length, self._dtype
        unread = " - UNREAD" if self._write else ""
        return [Code(f"{{}}({self._name}, {{}}, {{}}{unread}, {{}})", given)]


class _TracedSlidingLayer(_TracedLayer, DynamicSlidingWindowLayer):
    pass


def _length_of(arguments: Arguments, layer: Any, name: str) -> Any:
    """Layers of one length share its variable, and so share their masks and positions too."""
    length, expression = layer.get_seq_length(), f"{name}.get_seq_length()"
    if not length:
        arguments.check(expression)
        return 0
    if length in arguments.shared:
        variable, number = arguments.shared[length]
        arguments.check(f"{expression} != {variable}")
        return number
    variable = arguments.variable(expression)
    number = arguments.tracer.number(arguments.input(variable, length))
    arguments.shared[length] = variable, number
    return number


def stand_in(arguments: Arguments, layer: Any, name: str) -> Any:
    if not arguments.options["has_pages"]:
        arguments.variable(f"{{}}({name})", paged_layers.restore)
        paged_layers.restore(layer)
        return None
    kind = Opaque(paged_layers.kind_of(layer))
    arguments.check(f"{{}}({name}) != {{}}", paged_layers.kind_of, kind)
    traced_class = _TracedSlidingLayer if layer.is_sliding else _TracedLayer
    traced = traced_class(arguments, layer, name, _length_of(arguments, layer, name))
    arguments.finishers.append(traced.finish)
    return traced


def stand_in_for_new_layer(arguments: Arguments, given: dict[str, Any]) -> None:
    """Precedes `Cache.update`, so that a layer which the model itself has made gets pages too."""
    cache, index = given["self"], given["layer_idx"]
    if not arguments.options["has_pages"] or type(index) is not int:
        return
    if cache.layer_class_to_replicate is DynamicLayer and index == len(cache.layers):
        cache.layers.append(DynamicLayer())
    layer = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is DynamicLayer and not layer.is_initialized:
        name = arguments.variable("{}()", DynamicLayer)
    elif type(layer) is DynamicSlidingWindowLayer and not (
        layer.is_initialized or layer.record_past
    ):
        name = arguments.variable("{}({})", DynamicSlidingWindowLayer, layer.sliding_window)
    else:
        return
    cache.layers[index] = arguments.stand_in(layer, name)


def refuse(arguments: Arguments, cache: Any, name: str) -> None:
    """A graph would copy all of such a cache for each token that it wrote."""
    arguments.check(f"type({name}) is not {{}}", type(cache))
    arguments.is_whole = True
    raise CaptureError(f"its cache is a {type(cache).__name__}")
