"""Stands in for a layer of a cache while a model is traced, and records its reads and writes."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torchq._graph.arguments import Arguments, Code, Opaque
from torchq._graph.memory import Alias
from torchq._graph.nodes import CaptureError, Node, TensorInfo
from torchq._integrations.transformers.fusing import paged_layers

# Keys whose size comes from a few channels, as from Qwen2.5's biases, need 16 bits for the others.
_MOST_SPREAD_FOR_8_BITS = 6


class _TracedLayer(DynamicLayer):
    """Has the attributes of the layer, but for its keys and values."""

    def __init__(self, arguments: Arguments, layer: Any, name: str, length: Any) -> None:
        vars(self).update(
            {k: v for k, v in vars(layer).items() if k not in ("keys", "values", "pages")}
        )
        self._arguments, self._tracer, self._layer, self._name = (
            arguments,
            arguments.tracer,
            layer,
            name,
        )
        self.cumulative_length = length
        self._held: tuple[Tensor, Tensor] | None = None
        self._pages: Node | None = None
        self._write: Node | None = None

    keys = property(lambda self: self._everything()[0])
    values = property(lambda self: self._everything()[1])

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        self._tracer.is_paused = True
        try:
            yield
        finally:
            self._tracer.is_paused = False

    def _open(self, keys: Tensor, values: Tensor, sequences: Any) -> Node:
        if (
            keys.ndim != 4
            or keys.shape[:3] != values.shape[:3]
            or keys.dtype != values.dtype
            or not values.numel()
        ):
            raise ValueError("these keys and values have no pages")
        if keys.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError("pages hold less than these keys do")
        value_bytes = key_bytes = 2
        if self._arguments.options["cache"] == "int8":
            sizes = keys.float().square().mean((0, 2))
            spread = (sizes.mean(-1) / sizes.median(-1).values).sqrt().max()
            value_bytes, key_bytes = 1, 1 if spread < _MOST_SPREAD_FOR_8_BITS else 2
        form = keys.shape[1], keys.shape[3], values.shape[3], key_bytes, value_bytes
        layer, self._dtype = self._arguments.input(self._name, None), keys.dtype
        return self._tracer.add(
            "pages",
            paged_layers.pages_for,
            (layer, form, self._tracer.node_of(sequences)),
            {},
            None,
        )

    def _read(
        self, pair: tuple[Tensor, Tensor], sequences: Any, first: Any
    ) -> tuple[Tensor, Tensor]:
        tracer, end = self._tracer, self.cumulative_length
        sizes = map(tracer.node_of, (sequences, first, end, end - first))
        with self._unseen():
            examples = tuple(map(TensorInfo.of, pair))
            both = tracer.add("read_cache", None, (self._pages, self._write, *sizes), {}, examples)
            both.follows_product = True
            for i, tensor in enumerate(pair):
                node = tracer.add("item_of", operator.getitem, (both, i), {}, examples[i])
                tracer.bind(tensor, Alias.fresh(node, "its cache"))
        return pair

    def _everything(self) -> Any:
        if not self.is_initialized:
            return None, None
        if self.is_sliding or self.cumulative_length == 0:
            raise ValueError("only a full layer's keys can be read as tensors")
        if self._held is None:
            name = self._arguments.variable(f"{{}}({self._name})", _sequences_of)
            with self._unseen():
                self._held = tuple(each.detach() for each in paged_layers.tensors_of(self._layer))  # type: ignore[assignment]
                count = self._arguments.input(name, len(self._held[0]))
            self._sequences = self._tracer.number(count)
            with self._unseen():
                self._pages = self._open(*self._held, self._sequences)
        return self._read(self._held, self._sequences, 0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if self._pages is not None:
            raise ValueError("a layer is used twice in one call")
        tracer, past, self._sequences = self._tracer, self.cumulative_length, key_states.shape[0]
        self.cumulative_length, self.is_initialized = past + key_states.shape[-2], True
        window = getattr(self, "sliding_window", None)
        first = 0 if window is None or past < window else past + 1 - window
        seen = past - first
        with self._unseen():
            self._pages = self._open(key_states, value_states, self._sequences)
            given = self._pages, tracer.node_of(key_states), tracer.node_of(value_states)
            self._write = tracer.add("write_cache", None, given, {}, None)
            held = paged_layers.tensors_of(self._layer) if seen else (None, None)
            keys, values = (
                torch.cat([old[:, :, -int(seen) :], new], 2) if seen else new.clone()
                for old, new in zip(held, (key_states, value_states), strict=True)
            )
        self._held = None if window else (keys, values)
        return self._read((keys, values), self._sequences, first)

    def finish(self) -> list[Code]:
        if self._pages is None:
            return []
        length = self._tracer.node_of(self.cumulative_length)
        given = paged_layers.commit, self._write or self._pages, length, self._dtype
        return [Code(f"{{}}({self._name}, {{}}, {{}}, {{}})", given)]


class _TracedSlidingLayer(_TracedLayer, DynamicSlidingWindowLayer):
    pass


def _sequences_of(layer: Any) -> int:
    is_paged = isinstance(layer, paged_layers.PagedLayer)
    return layer.pages.sequences if is_paged else len(layer.keys) if layer.get_seq_length() else 0


def stand_in(arguments: Arguments, layer: Any, name: str) -> Any:
    if not arguments.options["has_pages"]:
        arguments.variable(f"{{}}({name})", paged_layers.restore)
        paged_layers.restore(layer)
        return None
    kind = paged_layers.kind_of(layer)
    arguments.check(f"{{}}({name}) != {{}}", paged_layers.kind_of, Opaque(kind))
    # Layers of one length share its variable, and so share their masks and positions too.
    length = layer.get_seq_length()
    if length in arguments.shared:
        arguments.check(f"{name}.get_seq_length() != {arguments.shared[length][0]}")
    else:
        variable = arguments.variable(f"{name}.get_seq_length()")
        arguments.shared[length] = (
            variable,
            arguments.tracer.number(arguments.input(variable, length)),
        )
    traced = (_TracedSlidingLayer if layer.is_sliding else _TracedLayer)(
        arguments, layer, name, arguments.shared[length][1]
    )
    arguments.finishers.append(traced.finish)
    return traced


def refuse(arguments: Arguments, cache: Any, name: str) -> None:
    """A graph would copy all of such a cache for each token that it wrote."""
    raise CaptureError(f"its cache is a {type(cache).__name__}")
