"""Tells fusing about transformers' caches, hooks, layers and loops. Importing this does so."""

from typing import Any

from transformers import cache_utils
from transformers.utils.import_utils import torch_compilable_check

from torchq._graph import extensions
from torchq._graph.arguments import Arguments
from torchq._integrations.transformers.fusing import (
    generate,
    paged_layers,
    prompts,
    recurrences,
    traced_layers,
)
from torchq._integrations.transformers.fusing.batching import manager
from torchq._integrations.transformers.internals import is_capturing_hook


def _ignore_message(arguments: Arguments, given: dict[str, Any]) -> None:
    """A check's message has the count of an image's tokens, which mustn't tie a graph to it."""
    if isinstance(given["msg"], str):
        arguments.tracer.unpin_message(given["msg"])


extensions.STATE_TYPES += [
    kind
    for kind in vars(cache_utils).values()
    if isinstance(kind, type) and kind.__module__ == cache_utils.__name__
]
extensions.TOKEN_COUNTS.append("cumulative_length_linear")
extensions.STAND_INS |= dict.fromkeys(paged_layers.ORDINARY_CLASSES, traced_layers.stand_in)
extensions.STAND_INS[cache_utils.StaticCache] = traced_layers.refuse
extensions.CALL_HOOKS[cache_utils.Cache.update.__code__] = traced_layers.stand_in_for_new_layer
extensions.CALL_HOOKS[torch_compilable_check.__code__] = _ignore_message
extensions.SHORTENERS.append(prompts.shortened)
extensions.EQUIVALENTS |= recurrences.EQUIVALENTS
extensions.INERT_HOOKS.append(is_capturing_hook)
generate.install()
manager.install()
