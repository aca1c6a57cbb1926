"""Keeps the layers of a transformers cache as the pages that the kernels read.

A layer changes class in place, so the cache stays the object that its owner knows. Anything that
needs its keys or values as tensors changes it back, and the next fused call changes it again.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torchq._integrations.transformers.decoder.blocks import NO_WINDOW, Block, UnservedError
from torchq._library import native

_PAGE_TOKENS: int = native.PAGE_TOKENS


class Pages:
    """One block's keys and values, for the tokens from `start` up to `length`.

    `data` has the shape [sequences, heads, pages, bytes]. csrc/kernels/cpu/kv_cache.h shows a page.
    """

    def __init__(self, block: Block, sequences: int, code_bytes: int, start: int = 0) -> None:
        self.width, self.code_bytes = block.width, code_bytes
        self.start = self.length = start
        self.first_page = start // _PAGE_TOKENS
        shape = sequences, block.cached_heads, 0, native.page_bytes(block.width, code_bytes)
        self.data = torch.empty(shape, dtype=torch.uint8, device="cpu")
        self._room_until = 0

    def reserve(self, tokens: int) -> tuple[Tensor, int]:
        """Makes room for more tokens, and returns the pages as the kernels take them."""
        if self.length + tokens > self._room_until:
            self._move(self.length + tokens)
        return self.data, self.first_page

    def forget_before(self, token: int) -> None:
        self.start = max(self.start, token)
        if 2 * (self.start // _PAGE_TOKENS - self.first_page) > self.data.shape[2]:
            self._move(self.length)

    def write(self, keys: Tensor, values: Tensor) -> None:
        keys, values = keys.float().contiguous(), values.float().contiguous()
        pages = self.reserve(keys.shape[2])
        native.copy_cache(pages, self.code_bytes, keys, values, self.length, False)
        self.length += keys.shape[2]

    def read(self) -> tuple[Tensor, Tensor]:
        shape = *self.data.shape[:2], self.length - self.start, self.width
        keys, values = (self.data.new_empty(shape, dtype=torch.float32) for _ in range(2))
        native.copy_cache(self.reserve(0), self.code_bytes, keys, values, self.start, True)
        return keys, values

    def _move(self, end: int) -> None:
        """Leaves an eighth to spare, so that on average a token is copied only a few times."""
        first = self.start // _PAGE_TOKENS
        count = (end + (end - self.start) // 8) // _PAGE_TOKENS + 1 - first
        used = self.data[:, :, first - self.first_page :][:, :, :count]
        data = used.new_empty(*used.shape[:2], count, used.shape[3])
        data[:, :, : used.shape[2]] = used
        self.data, self.first_page = data, first
        self._room_until = (first + count) * _PAGE_TOKENS


def _as_tensor(name: str) -> property:
    def get(layer: "PagedLayer") -> Any:
        return getattr(layer.restore(), name)

    def assign(layer: "PagedLayer", value: Any) -> None:
        setattr(layer.restore(), name, value)

    return property(get, assign)


class PagedLayer(DynamicLayer):
    """A cache layer whose contents are `pages`. `tensor_dtype` is that of its ordinary form."""

    ordinary_class: Any = DynamicLayer
    pages: Pages
    tensor_dtype: torch.dtype
    keys, values = _as_tensor("keys"), _as_tensor("values")

    def restore(self) -> Any:
        """Turns this into an ordinary layer, and returns it."""
        state = vars(self)
        state["keys"], state["values"] = (each.to(self.tensor_dtype) for each in self.pages.read())
        self.__class__ = self.ordinary_class
        del state["pages"], state["tensor_dtype"]
        return self

    def advance(self, tokens: int) -> None:
        self.pages.length += tokens

    def get_seq_length(self) -> int:
        return self.pages.length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self.restore().update(*args, **kwargs)

    def crop(self, count: int) -> None:
        """Leaves it to transformers if the count is unusual, or needs tokens that are gone."""
        change = int(count)
        length = self.pages.length + change
        first_seen = max(length + 1 - getattr(self, "sliding_window", NO_WINDOW), 0)
        if change <= 0 <= length and self.pages.start <= first_seen:
            self.advance(change)
        else:
            self.restore().crop(count)

    def reorder_cache(self, beam_idx: Any) -> None:
        self.pages.data = self.pages.data.index_select(0, beam_idx.cpu())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.pages.data = self.pages.data.repeat_interleave(repeats, dim=0)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.pages.data = self.pages.data[indices, ...].contiguous()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles an ordinary layer, so that nothing stored depends on the layout of a page."""
        return self.restore().__reduce_ex__(protocol)


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    """Holds the same tokens as its ordinary form, which keeps more only while it records."""

    ordinary_class = DynamicSlidingWindowLayer

    def advance(self, tokens: int) -> None:
        self.cumulative_length = self.pages.length = self.pages.length + tokens
        if tokens <= 0 or not getattr(self, "record_past", False):
            self.pages.forget_before(self.pages.length + 1 - self.sliding_window)


_PAGED_CLASSES: dict[type, type[PagedLayer]] = {
    DynamicLayer: PagedLayer,
    DynamicSlidingWindowLayer: PagedSlidingLayer,
}


def paged_layers(
    cache: Any, blocks: list[Block], hidden: Tensor, code_bytes: int
) -> list[PagedLayer]:
    """Returns the cache's layer for each block, in paged form and all of one length."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise UnservedError(f"its cache is a {type(cache).__name__}, or is offloaded")
    layers: list[Any] = cache.layers
    while len(layers) < len(blocks) and cache.layer_class_to_replicate is not None:
        layers.append(cache.layer_class_to_replicate())
    length = cache.get_seq_length()
    for layer, block in zip(layers, blocks, strict=False):
        if not isinstance(layer, PagedLayer):
            _make_paged(layer, block, hidden, code_bytes)
        elif layer.pages.code_bytes != code_bytes:
            _make_paged(layer.restore(), block, hidden, code_bytes)
        pages = layer.pages
        if pages.length != length or (pages.start and pages.start > length + 1 - block.window):
            raise UnservedError("its cache lacks some of the tokens that attention sees")
    if len(layers) < len(blocks):
        raise UnservedError("its cache has fewer layers than the model")
    return layers[: len(blocks)]


def _make_paged(layer: Any, block: Block, hidden: Tensor, code_bytes: int) -> None:
    if type(layer) not in _PAGED_CLASSES:
        raise UnservedError(f"its cache has a {type(layer).__name__}")
    if getattr(layer, "sliding_window", block.window) != block.window:
        raise UnservedError("its cache has another sliding window than its attention")
    length = layer.get_seq_length()
    held = layer.keys.shape[-2] if length else 0
    pages = Pages(block, len(hidden), code_bytes, start=length - held)
    if held:
        shape = len(hidden), block.cached_heads, held, block.width
        for tensor in (layer.keys, layer.values):
            if tensor.shape != shape or not tensor.is_cpu or type(tensor) is not Tensor:
                raise UnservedError("its cache holds tensors of another shape, device or class")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise UnservedError("it needs gradients")
        pages.write(layer.keys.detach(), layer.values.detach())
    if not layer.is_initialized:
        layer.lazy_initialization(hidden, hidden)
    del layer.keys, layer.values
    layer.pages, layer.tensor_dtype = pages, hidden.dtype
    layer.__class__ = _PAGED_CLASSES[type(layer)]
