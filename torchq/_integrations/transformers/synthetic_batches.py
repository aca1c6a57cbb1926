"""Makes batches for one of transformers' models, from what its config says that it takes."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from torchq._calibration.batches import Batch
from torchq._calibration.synthetic_batches import batches_like
from torchq._integrations.transformers.decoder.fusing import fuse_decoder
from torchq._models import offloading
from torchq._quantize_model import quantize_model
from torchq._recipes import Recipe, Weights
from torchq._torch_internals import tree_leaves

_TEXTS, _LENGTH, _TEXTS_IN_A_BATCH = 32, 256, 2
# A language model that also sees or hears gets this many more batches, with noise for that.
_MOST_WITH_SIGNALS = 8
# A larger model writes through a copy of 4 bits, since one of 8 might not fit in memory.
_MOST_PARAMETERS_AT_8_BITS = 2_000_000_000
# Vocabularies list common words early, so texts start with one of this many.
_FIRST_WORDS = 4000


def make_batches(
    model: Any, example: Batch | None, random: torch.Generator, texts: int = _TEXTS
) -> list[Batch]:
    """Returns no batches if the model's own description is not enough."""
    takes = getattr(model, "main_input_name", None)
    if not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        return []
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    if takes == "input_ids" and (is_decoder or example is None):
        batches = _texts(model, texts, random, is_decoder=is_decoder)
        inputs = tree_leaves(dict(example) if isinstance(example, Mapping) else example)
        if example is not None and any(
            isinstance(x, Tensor) and x.is_floating_point() for x in inputs
        ):
            # The tokens that stand for an image or a sound must stay where they are.
            batches += batches_like(example, random, keeps_integers=True)[:_MOST_WITH_SIGNALS]
        return batches
    size, channels = (getattr(model.config, name, None) for name in ("image_size", "num_channels"))
    if example is None and takes == "pixel_values" and size and channels:
        frames = [model.config.num_frames] if hasattr(model.config, "num_frames") else []
        shape = 1, *frames, channels, *([size] * 2 if isinstance(size, int) else size)
        images = torch.zeros(shape, dtype=model.dtype, device=_input_device(model))
        return batches_like({takes: images}, random)
    return []


def usable_length(config: Any, wanted: int) -> int:
    """Returns how many tokens the model can take. Some keep two positions for padding."""
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    limits = [getattr(config.get_text_config(), name, None) or 0 for name in names]
    return min([wanted, *(limit - 2 for limit in limits if limit > 2)])


def _texts(model: Any, count: int, random: torch.Generator, *, is_decoder: bool) -> list[Batch]:
    config, device = model.config.get_text_config(), _input_device(model)
    if not (words := getattr(config, "vocab_size", None)):
        return []
    length = usable_length(model.config, _LENGTH)
    shape, highest = ((count, 1), _FIRST_WORDS) if is_decoder else ((count, length), words)
    tokens = torch.randint(min(words, highest), shape, generator=random, device="cpu").to(device)
    first, last = (getattr(config, f"{end}_token_id", None) for end in ("bos", "eos"))
    if is_decoder:
        if isinstance(first, int) and first < words and length > 2:
            tokens = torch.cat([torch.full_like(tokens, first), tokens], 1)
        tokens = _written(model, tokens, length - tokens.shape[1], random)
    elif isinstance(last, int) and last < words:
        # A classifier, such as BART's, looks for just one of these.
        tokens[tokens == last], tokens[:, -1] = (last + 1) % words, last
    columns = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        writes = model.can_generate()
        answers = _written(model, tokens, length // 4 or 1, random) if writes else tokens
        columns["decoder_input_ids"] = answers
    # Without a token for padding, a decoder's classifier takes only one text.
    size = (
        _TEXTS_IN_A_BATCH if is_decoder or getattr(config, "pad_token_id", None) is not None else 1
    )
    parts = zip(*(each.split(size) for each in columns.values()), strict=True)
    return [dict(zip(columns, part, strict=True)) for part in parts]


def _input_device(model: Any) -> torch.device:
    """accelerate moves the inputs of an offloaded model itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def _written(model: Any, prompts: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Samples from the model's own distribution, whatever its generation config would do."""

    def draw(tokens: Tensor, scores: Tensor) -> Tensor:
        totals = scores.float().softmax(1).cumsum(1)
        marks = torch.rand(len(scores), 1, generator=random, device="cpu").to(totals)
        drawn = torch.searchsorted(totals, marks * totals[:, -1:]).clamp(max=scores.shape[1] - 1)
        return torch.zeros_like(scores).scatter_(1, drawn, 1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        writer = _fast_copy(model)
        inner = writer.get_base_model() if hasattr(writer, "get_base_model") else writer
        own, modes = inner.generation_config, {m: m.training for m in writer.modules()}
        start = getattr(own, "decoder_start_token_id", None)
        inner.generation_config = transformers.GenerationConfig(
            max_new_tokens=count, decoder_start_token_id=start, bos_token_id=own.bos_token_id
        )
        try:
            return inner.eval().generate(  # type: ignore[no-any-return]
                prompts, attention_mask=torch.ones_like(prompts), logits_processor=[draw]
            )
        finally:
            inner.generation_config = own
            for module, mode in modes.items():
                module.training = mode


def _fast_copy(model: Any) -> Any:
    """Returns a quantized and fused copy where that is faster. It copies no float weight."""
    if model.device.type != "cpu" or offloading.is_in_use(model):
        return model
    shared = {
        id(tensor): tensor for _, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    recipe = Recipe.of("int8")
    if model.num_parameters() > _MOST_PARAMETERS_AT_8_BITS:
        recipe = Recipe(
            Weights("uint4", 32, True, torch.float16), Recipe.of("int4").cpu_activations
        )
    return fuse_decoder(quantize_model(copy.deepcopy(model, shared), recipe, progress=False))
