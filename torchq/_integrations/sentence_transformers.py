"""Wraps some methods of sentence-transformers for quantized models. Importing this does so."""

import copy
import functools
from contextvars import ContextVar
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Module
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding

from torchq._models.dequantize_model import dequantize_model
from torchq._models.slots import quantized_layers
from torchq._runtime.fused import forward_of
from torchq._torch_internals import has_forward_hooks

_POOLED, _STATES = "sentence_embedding", "token_embeddings"
_wants_pooled_alone = ContextVar("wants_pooled_alone", default=False)


def _save_decoded(owner: type, method: str) -> None:
    """A module such as `Dense` has no place for a scheme, so it saves the values of its codes."""
    own = getattr(owner, method)

    @functools.wraps(own)
    def save(module: Any, *args: Any, **kwargs: Any) -> Any:
        decoded = dequantize_model(copy.deepcopy(module)) if quantized_layers(module) else module
        return own(decoded, *args, **kwargs)

    setattr(owner, method, save)


class _Encoder:
    """Stands in for a model while it encodes, and asks `forward` for the pooled result alone."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs, _is_pooled=True)


def _spare_padding() -> None:
    """A graph that returned each token's state, as `forward` does, would compute the padding's."""
    methods: Any = SentenceTransformer
    own_forward, own_inference = methods.forward, methods._inference
    own_pooling = Pooling.forward

    @functools.wraps(own_forward)
    def forward(self: Any, input: Any, _is_pooled: bool = False, **kwargs: Any) -> Any:
        if not _is_pooled:
            return own_forward(self, input, **kwargs)
        before = _wants_pooled_alone.set(True)
        try:
            return {_POOLED: own_forward(self, dict(input), **kwargs)[_POOLED]}
        finally:
            _wants_pooled_alone.reset(before)

    @functools.wraps(own_pooling)
    def pool(self: Any, features: Any, *args: Any, **kwargs: Any) -> Any:
        states, mask = features.get(_STATES), features.get("attention_mask")
        if not _wants_pooled_alone.get() or mask is None or mask.shape != states.shape[:2]:
            return own_pooling(self, features, *args, **kwargs)
        # No pooling reads the padding, but only a product with the mask shows a graph that.
        masked = features | {_STATES: states * mask.unsqueeze(-1).to(states.dtype)}
        return own_pooling(self, masked, *args, **kwargs) | {_STATES: states}

    @functools.wraps(own_inference)
    def inference(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = type(model).forward is forward and not has_forward_hooks(model)
        is_pooled = is_usual and forward_of(model) and kwargs.get("output_value") == _POOLED
        return own_inference(_Encoder(model) if is_pooled else model, *args, **kwargs)

    methods.forward, methods._inference = forward, inference
    Pooling.forward = pool


_spare_padding()
_save_decoded(Module, "save_torch_weights")
_save_decoded(StaticEmbedding, "save")
