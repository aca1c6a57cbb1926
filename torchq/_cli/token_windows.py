"""Cuts a text into windows of tokens: some to calibrate on, and others to test on."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch

from torchq._calibration.batches import Batch
from torchq._integrations.transformers.synthetic_batches import usable_length


class Windows(NamedTuple):
    """`spare` has windows from the gaps between the others, if the text is long enough."""

    calibration: list[Batch]
    spare: list[Batch]

    def spare_sample(self, count: int) -> list[Batch]:
        return self.spare[:: -(-len(self.spare) // count)] if count and self.spare else []


def cut_windows(
    text: str, tokenizer: Any, config: Any, *, count: int, length: int, device: Any
) -> Windows:
    """Spreads up to `count` windows over the whole text, which may change its subject."""
    before, tokens, after = _encoded(text, tokenizer)
    size = max(usable_length(config, length) - len(before) - len(after), 1)

    def window(first: int) -> Batch:
        ids = torch.tensor([before + tokens[first : first + size] + after], device=device)
        return {"input_ids": ids} | ({"labels": ids} if config.is_encoder_decoder else {})

    count = min(count, -(-len(tokens) // size))
    spread = torch.linspace(0, max(len(tokens) - size, 0), count, dtype=torch.float64)
    starts = spread.long().tolist()
    gaps = [a + size for a, b in pairwise([*starts, len(tokens)]) if b - a >= 2 * size]
    return Windows(list(map(window, starts)), list(map(window, gaps)))


def consecutive_windows(
    text: str, tokenizer: Any, config: Any, *, count: int, length: int, device: Any
) -> list[Batch]:
    """Cuts the text's first windows as llama-perplexity does. A shorter text is one window."""
    before, tokens, _ = _encoded(text, tokenizer)
    tokens = before + tokens
    size = min(usable_length(config, length), len(tokens))
    windows = torch.tensor(tokens[: min(count, len(tokens) // size) * size], device=device)
    windows = windows.view(-1, 1, size)
    windows[..., : len(before)] = windows.new_tensor(before[:size])
    return [{"input_ids": window} for window in windows]


def _encoded(text: str, tokenizer: Any) -> tuple[list[int], list[int], list[int]]:
    """Returns the text's tokens, between those that go around any, such as [CLS] and [SEP]."""
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    marked, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    if not tokens or not bare:
        raise ValueError("the model's tokenizer finds no tokens in the text")
    start = marked.index(bare[0])
    return marked[:start], tokens, marked[start + len(bare) :]
