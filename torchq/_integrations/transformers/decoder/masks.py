"""Reduces a call's attention mask to the one that the kernels take: the tokens that are hidden."""

from typing import Any

import torch
from torch import Tensor

from torchq._integrations.transformers.decoder.blocks import Description, UnservedError


def is_plain(tensor: Any, dimensions: int) -> bool:
    return type(tensor) is Tensor and tensor.ndim == dimensions and tensor.is_cpu


def token_mask(
    mask: Any, description: Description, embeddings: Tensor, cache: Any
) -> Tensor | None:
    """Returns a row for each sequence that is False for padding, or None if there is none."""
    if isinstance(mask, dict):
        mask = _from_prepared(mask, description, embeddings, cache)
    if mask is None:
        return None
    if not is_plain(mask, 2) or len(mask) != len(embeddings):
        raise UnservedError("its attention mask is not one row for each sequence")
    if mask.shape[1] == 0:
        raise UnservedError("its attention mask is empty")
    return mask.bool().contiguous()  # type: ignore[no-any-return]


def _from_prepared(
    masks: dict[str, Any], description: Description, embeddings: Tensor, cache: Any
) -> Tensor:
    """Gemma 3 with a vision tower makes a mask for each type of layer itself, even for text.

    A token that no other sees is padding. Each mask is then compared with what the kernels would
    see, which differs where the tokens of an image see one another.
    """
    sequences, tokens, _ = embeddings.shape
    total = tokens + (0 if cache is None else cache.get_seq_length())
    keys = torch.arange(total, device="cpu")
    distance = keys[-tokens:, None] - keys
    seen = {}
    for layer_type, index in description.first_of_type.items():
        count = total if cache is None else cache.get_mask_sizes(tokens, index)[0]
        mask = masks.get(layer_type, ...)
        if mask is None:
            mask = (distance[:, total - count :] >= 0).expand(sequences, 1, -1, -1)
        if not is_plain(mask, 4) or mask.shape != (sequences, 1, tokens, count):
            raise UnservedError("its prepared masks have another shape than usual")
        seen[description.blocks[index].window] = torch.nn.functional.pad(mask, (total - count, 0))
    if not seen or any(mask.dtype != torch.bool for mask in seen.values()):
        raise UnservedError("its prepared masks are not boolean")
    row: Tensor = seen[max(seen)].any(dim=2)
    for window, mask in seen.items():
        if not torch.equal(mask, row[:, :, None] & (distance >= 0) & (distance < window)):
            raise UnservedError("its prepared masks are not causal")
    return row[:, 0]
