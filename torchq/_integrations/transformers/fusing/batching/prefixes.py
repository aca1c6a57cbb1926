"""Keeps the caches of recent texts, so that a prompt that starts like one isn't read again."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchq._integrations.transformers.fusing.paged_layers import PagedLayer

_MOST_TEXTS = 64


@dataclass(eq=False)
class _Text:
    model: Any
    tokens: Tensor
    cache: Any
    size: int

    def __post_init__(self) -> None:
        # A recurrent state can't go back, and nor can a window that has moved on.
        layers = self.cache.layers
        self.can_be_cut = all(isinstance(each, PagedLayer) and not each.start for each in layers)

    def shared_with(self, tokens: Tensor) -> int:
        ours, theirs = self.tokens.numpy(), tokens.numpy()
        differs = ours[: len(theirs)] != theirs[: len(ours)]
        return int(differs.argmax()) if differs.any() else len(differs)


class Prefixes:
    """The text that was used longest ago is the first to go. Copies of a cache share its pages."""

    def __init__(self) -> None:
        self._texts: list[_Text] = []

    @property
    def size(self) -> int:
        """In bytes. A page that two texts share counts twice."""
        return sum(text.size for text in self._texts)

    def keep(self, model: Any, tokens: Tensor, cache: Any, size: int) -> None:
        new = _Text(model, tokens, copy.deepcopy(cache), size)

        def is_needless(old: _Text) -> bool:
            is_within = old.model is model and old.shared_with(tokens) == len(old.tokens)
            return is_within and (new.can_be_cut or len(old.tokens) == len(tokens))

        self._texts = [*(old for old in self._texts if not is_needless(old)), new][-_MOST_TEXTS:]

    def find(self, model: Any, tokens: Tensor, held: int) -> tuple[Any, int]:
        """Returns a cache with more than `held` of the first tokens and their count, if it can.

        Otherwise it returns None, and the count that they share with a text that can't be cut.
        """
        shared = {text: text.shared_with(tokens) for text in self._texts if text.model is model}
        usable = (text for text in shared if text.can_be_cut or shared[text] == len(text.tokens))
        best = max(usable, key=shared.__getitem__, default=None)
        if best is None or shared[best] <= held:
            return None, max(shared.values(), default=0)
        self._texts.remove(best)
        self._texts.append(best)
        cache = copy.deepcopy(best.cache)
        if extra := len(best.tokens) - shared[best]:
            cache.crop(-extra)
        return cache, shared[best]

    def shrink_to(self, size: int) -> None:
        while self._texts and self.size > size:
            del self._texts[0]
