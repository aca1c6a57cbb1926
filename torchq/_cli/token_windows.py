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
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    # What the tokenizer puts around a text, such as BERT's [CLS] and [SEP].
    marked, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    if not tokens or not bare:
        raise ValueError("the model's tokenizer finds no tokens in the text")
    start = marked.index(bare[0])
    before, after = marked[:start], marked[start + len(bare) :]
    size = max(usable_length(config, length) - len(before) - len(after), 1)

    def window(first: int) -> Batch:
        ids = torch.tensor([before + tokens[first : first + size] + after], device=device)
        return {"input_ids": ids} | ({"labels": ids} if config.is_encoder_decoder else {})

    count = min(count, -(-len(tokens) // size))
    spread = torch.linspace(0, max(len(tokens) - size, 0), count, dtype=torch.float64)
    starts = spread.long().tolist()
    gaps = [a + size for a, b in pairwise([*starts, len(tokens)]) if b - a >= 2 * size]
    return Windows(list(map(window, starts)), list(map(window, gaps)))
