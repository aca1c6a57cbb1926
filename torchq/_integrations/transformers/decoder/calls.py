"""Decides whether the kernels can serve one call of a decoder, and then makes it."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from torchq._integrations.transformers.decoder.blocks import Description, UnservedError
from torchq._integrations.transformers.decoder.cache import Pages, paged_layers
from torchq._integrations.transformers.decoder.masks import is_plain, token_mask
from torchq._integrations.transformers.internals import attention_implementation, cache_argument
from torchq._library import native
from torchq._torch_internals import (
    has_global_forward_hooks,
    is_any_autocast_enabled,
    is_in_forward_ad,
    is_in_func_transform,
)

# Any other argument must be None or False.
_KNOWN_ARGUMENTS = {
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "use_cache",
    "return_dict",
    # These reach a decoder, but it doesn't need them.
    "cache_position",
    "logits_to_keep",
    "num_items_in_batch",
}


def check_request(decoder: Any, arguments: dict[str, Any], cache_name: str) -> None:
    """Raises `UnservedError` for a call that no kernels could serve, before any are built."""
    config = decoder.config
    if torch.is_grad_enabled() and any(p.requires_grad for p in decoder.parameters()):
        raise UnservedError("it needs gradients")
    if is_any_autocast_enabled() or is_in_forward_ad() or is_in_func_transform():
        raise UnservedError("it is under autocast, forward-mode autograd or torch.func")
    if has_global_forward_hooks():
        raise UnservedError("a hook is registered for all modules")
    if attention_implementation(config) not in ("sdpa", "eager"):
        raise UnservedError(f"its attention is {attention_implementation(config)}")
    if (arguments.get("input_ids") is None) == (arguments.get("inputs_embeds") is None):
        raise UnservedError("it needs either input_ids or inputs_embeds")
    for name in arguments.keys() - _KNOWN_ARGUMENTS - {cache_name}:
        if arguments[name] is not None and (arguments[name] is not False or name == "is_causal"):
            raise UnservedError(f"it has the argument {name}")
    for name in ("output_attentions", "output_hidden_states", "output_router_logits"):
        if arguments.get(name) is None and getattr(config, name, False):
            raise UnservedError(f"its config has {name}")
    if vars(config).get("is_causal") is False:
        raise UnservedError("its attention is not causal")


class Runner:
    """The kernels for a decoder's blocks as they are now."""

    def __init__(self, decoder: Any, description: Description, code_bytes: int) -> None:
        self._description, self._code_bytes = description, code_bytes
        self._cache_name = cache_argument(decoder)
        self.kernels = native.Decoder(
            description.blocks, description.last_norm, description.channels, code_bytes
        )

    def run(self, decoder: Any, arguments: dict[str, Any]) -> Any:
        """Raises `UnservedError` with `arguments` still fit for the ordinary path."""
        config = decoder.config
        if arguments.get("inputs_embeds") is None:
            # The embedding may have hooks, which must not run again.
            arguments["inputs_embeds"] = decoder.embed_tokens(arguments.pop("input_ids"))
        embeddings, cache = arguments["inputs_embeds"], arguments.get(self._cache_name)
        self._check_embeddings(embeddings)
        use_cache = arguments.get("use_cache")
        if cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=config)
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        _check_positions(positions, embeddings, may_pack=mask is None and cache is None)
        mask = token_mask(mask, self._description, embeddings, cache)

        hidden = self._hidden_state(decoder, embeddings, mask, positions, cache)
        has_experts = self._description.family.mixture is not None
        output_class = MoeModelOutputWithPast if has_experts else BaseModelOutputWithPast
        output = output_class(last_hidden_state=hidden, **{self._cache_name: cache})
        as_tuple = arguments.get("return_dict", config.return_dict) is False
        return output.to_tuple() if as_tuple else output

    def _hidden_state(
        self, decoder: Any, embeddings: Tensor, mask: Any, positions: Any, cache: Any
    ) -> Tensor:
        blocks, code_bytes = self._description.blocks_in_use(decoder.config), self._code_bytes
        sequences, tokens, _ = embeddings.shape
        if cache is None:
            layers, pages = [], [Pages(block, sequences, code_bytes) for block in blocks]
        else:
            layers = paged_layers(cache, blocks, embeddings, code_bytes)
            pages = [layer.pages for layer in layers]
        past = pages[0].length
        if positions is None:
            positions = torch.arange(past, past + tokens, device="cpu")[None]
        hidden = self._description.first_state(decoder, embeddings)
        angles = self._description.angles(decoder, hidden, positions)
        self.kernels.run(hidden, past, [each.reserve(tokens) for each in pages], angles, mask)
        for layer in layers:
            layer.advance(tokens)
        return hidden.to(embeddings.dtype)

    def _check_embeddings(self, embeddings: Tensor) -> None:
        if embeddings.requires_grad and torch.is_grad_enabled():
            raise UnservedError("it needs gradients")
        if not (
            is_plain(embeddings, 3)
            and embeddings.dtype == self._description.dtype
            and embeddings.shape[2] == self._description.channels
            and embeddings.numel() != 0
        ):
            raise UnservedError("its embeddings have another dtype, shape, device or class")


def _check_positions(positions: Any, embeddings: Tensor, *, may_pack: bool) -> None:
    sequences, tokens, _ = embeddings.shape
    if positions is None:
        return
    if not is_plain(positions, 2) or positions.shape not in ((1, tokens), (sequences, tokens)):
        raise UnservedError("its position_ids have another shape or device")
    # transformers reads a jump in these positions as the start of another text.
    if may_pack and (positions.diff() != 1).any():
        raise UnservedError("it packs several texts in one sequence")
