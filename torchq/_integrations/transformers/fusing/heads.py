"""Drafts tokens with a model's own multi-token heads, for `generate(use_mtp=True)`."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.decoder import fuse_decoder
from torchq._integrations.transformers.fusing.decoding import Decoding
from torchq._quantize_model import quantize_model

_LOADED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def has_usual_heads(model: Any) -> bool:
    """With hyper-connections, heads read other states than the last hidden ones."""
    count = getattr(model.config.get_text_config(), "num_mtp_layers", None)
    return bool(count) and not hasattr(model.get_decoder(), "hyper_connection_mixer")


def _heads_of(model: Any) -> Any:
    """Reads them from the checkpoint just once. They only guess, so int8 can't change the text."""
    if (heads := _LOADED.get(model)) is None:
        heads = MtpModel.from_pretrained(model, device_map={"": model.device}).eval()
        for layer in heads.layers:
            fuse_decoder(quantize_model(layer, "int8", progress=False))
        _LOADED[model] = heads
    heads.tie_with_main_model(model)
    heads.layers.to(model.dtype)
    return heads


class Heads:
    """Head k reads token i + k + 1, and what the head or model before it made of token i."""

    def __init__(self, model: Any, decoding: Decoding) -> None:
        self._heads, self._decoding = _heads_of(model), decoding
        self._cache = MtpCache(config=model.config.get_mtp_config())
        internals.record_past(self._cache, len(self._heads.layers))

    def __call__(self, texts: Tensor) -> Tensor:
        """Returns each head's logits, as csrc/generation/drafts.h describes them."""
        hidden, length = self._decoding.hidden, texts.shape[1]
        assert hidden is not None
        self._decoding.collect_hidden()
        positions = torch.arange(hidden.start + 1, length)
        states = hidden.rows[None, : len(positions)]
        _, logits, _ = self._heads(texts[:, positions], states, None, positions[None], self._cache)
        # The later heads' last tokens were guesses, so all read those positions again.
        guessed = min(len(self._heads.layers) - 1, len(positions))
        self._cache.crop(-guessed)
        hidden.forget_before(length - 1 - guessed)
        found: Tensor = logits[0]
        return found
