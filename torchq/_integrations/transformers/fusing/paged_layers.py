"""Keeps the layers of a transformers cache as the pages that the engine reads.

A layer changes class in place, so the cache stays the object that its owner knows. Anything that
needs its keys or values as tensors changes it back, and the next fused call changes it again.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torchq._library import native
from torchq._runtime import steps

# The heads, the widths of a key and of a value, and the bytes of each one's codes.
Format = tuple[int, int, int, int, int]
_RESTORING = threading.Lock()


def _as_tensor(name: str) -> property:
    def get(layer: Any) -> Any:
        return getattr(restore(layer), name)

    def assign(layer: Any, value: Any) -> None:
        setattr(restore(layer), name, value)

    return property(get, assign)


class PagedLayer(DynamicLayer):
    """A cache layer whose contents are the tokens of `pages` from `start` up to `length`.

    Attributes:
        start: The first token that its ordinary form would hold. A page may have earlier ones.
        tensor_dtype: That of its ordinary form.
    """

    pages: Any
    start: int
    length: int
    tensor_dtype: torch.dtype
    keys, values = _as_tensor("keys"), _as_tensor("values")

    def set_length(self, length: int, *, may_forget: bool = True) -> None:
        self.pages.keep(self.start, length)
        self.length = length

    def get_seq_length(self) -> int:
        return self.length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return restore(self).update(*args, **kwargs)

    def crop(self, count: int) -> None:
        """Leaves it to transformers if the count is unusual, or needs tokens that are gone."""
        length = self.length + int(count)
        first_seen = max(length + 1 - getattr(self, "sliding_window", length + 1), 0)
        if 0 < length <= self.length and self.start <= first_seen:
            self.set_length(length)
        else:
            restore(self).crop(count)

    def reorder_cache(self, beam_idx: Any) -> None:
        self.pages.select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.pages.sequences).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(self.pages.sequences)[indices])

    def __copy__(self) -> "PagedLayer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), pages=self.pages.fork())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        return self.__copy__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles an ordinary layer, so that nothing stored depends on the layout of a page."""
        return restore(self).__reduce_ex__(protocol)


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    """Holds the same tokens as its ordinary form, which keeps more only while it records."""

    def set_length(self, length: int, *, may_forget: bool = True) -> None:
        if may_forget:
            self.start = max(self.start, length + 1 - self.sliding_window)
        super().set_length(length)
        self.cumulative_length = length


_PAGED_CLASSES: dict[type, type[PagedLayer]] = {
    DynamicLayer: PagedLayer,
    DynamicSlidingWindowLayer: PagedSlidingLayer,
}
ORDINARY_CLASSES = {kind: kind for kind in _PAGED_CLASSES}
ORDINARY_CLASSES |= {paged: ordinary for ordinary, paged in _PAGED_CLASSES.items()}


def tensors_of(layer: Any) -> tuple[Tensor, Tensor]:
    """Returns the keys and values of a layer that holds some, and leaves it as it is."""
    if not isinstance(layer, PagedLayer):
        return layer.keys, layer.values
    pages, (heads, *widths) = layer.pages, layer.pages.format[:3]
    size = pages.sequences, layer.length - layer.start
    channels = [heads * width for width in widths]
    found = [torch.empty(0, count) for count in channels]
    if size[1]:
        found = steps.run_alone(
            steps.ReadCache(0, 3), size, [], channels, cache=pages, number=layer.start
        )
    keys, values = (
        each.view(*size, heads, width).transpose(1, 2).to(layer.tensor_dtype).contiguous()
        for each, width in zip(found, widths, strict=True)
    )
    return keys, values


def sequences_of(layer: Any) -> int:
    if isinstance(layer, PagedLayer):
        return int(layer.pages.sequences)
    return len(layer.keys) if layer.get_seq_length() else 0


def restore(layer: Any) -> Any:
    """Turns a paged layer into an ordinary one, and returns it."""
    with _RESTORING:
        if isinstance(layer, PagedLayer):
            state = vars(layer)
            state["keys"], state["values"] = tensors_of(layer)
            layer.__class__ = ORDINARY_CLASSES[type(layer)]
            del state["pages"], state["start"], state["length"], state["tensor_dtype"]
    return layer


def kind_of(layer: Any) -> object:
    """Returns all that a graph assumes of a layer, in either of its forms."""
    kind = ORDINARY_CLASSES.get(type(layer))
    return kind and (kind, layer.is_initialized, vars(layer).get("sliding_window"))


def pages_for(layer: Any, form: Format, sequences: int) -> Any:
    """Returns the layer's pages, or new ones with its tokens. Only `commit` changes the layer."""
    if isinstance(layer, PagedLayer):
        pages = layer.pages
        if pages.format[:3] != form[:3]:
            raise ValueError("torchq: the cache was made for another model")
        return pages
    if not (length := layer.get_seq_length()):
        return native.KvCache(form, sequences, 0)
    held = [each.detach().transpose(1, 2) for each in tensors_of(layer)]
    if (*held[0].shape[2:], held[1].shape[3]) != form[:3]:
        raise ValueError("torchq: the cache was made for another model")
    size = held[0].shape[0], held[0].shape[1]
    pages = native.KvCache(form, size[0], length - size[1])
    if size[1]:
        steps.run_alone(steps.WriteCache(0), size, held, [], cache=pages)
    pages.keep(0, length)
    pages.share_equal_pages()
    return pages


def commit(layer: Any, pages: Any, length: int, dtype: torch.dtype) -> None:
    """Makes the pages the layer's contents, once a call has written all its tokens."""
    is_new = not isinstance(layer, PagedLayer)
    if is_new:
        if not layer.is_initialized:
            empty = torch.empty(0, dtype=dtype)
            layer.lazy_initialization(empty, empty)
        del layer.keys, layer.values
        layer.pages, layer.start, layer.tensor_dtype = pages, pages.start, dtype
        layer.__class__ = _PAGED_CLASSES[type(layer)]
    layer.set_length(length, may_forget=not getattr(layer, "record_past", False))
    if is_new:
        # Beams start as copies of one prompt, and attend to copies of one encoder's result.
        pages.share_equal_pages()
