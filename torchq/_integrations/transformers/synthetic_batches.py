"""Makes batches for one of transformers' models, from its config and its processor."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

from torchq._calibration.batches import Batch, run, watching
from torchq._calibration.synthetic_batches import UnknownInputError, batches_like
from torchq._integrations.transformers import media
from torchq._integrations.transformers.fusing.decoder import fuse_decoder
from torchq._models import offloading
from torchq._models.slots import quantized_layers, slots_of
from torchq._quantize_model import quantize_model
from torchq._recipes import Recipe, Weights
from torchq._torch_internals import tree_leaves

_TEXTS, _LENGTH, _TEXTS_IN_A_BATCH = 32, 256, 2
# A language model that also sees or hears gets this many more batches, for each of those senses.
_MOST_WITH_MEDIA, _ANSWER_LENGTH = 8, 64
# A larger model writes through a copy of 4 bits, since one of 8 might not fit in memory.
_MOST_PARAMETERS_AT_8_BITS = 2_000_000_000
# Vocabularies list common words early, so texts start with one of this many.
_FIRST_WORDS = 4000

# Given a prompt's tensors and a count, this returns the prompt's tokens with that many more.
_Writer = Callable[[dict[str, Any], int], Tensor]


def make_batches(
    model: Any, example: Batch | None, random: torch.Generator, count: int | None = None
) -> list[Batch]:
    """Returns no batches if the model's own description is not enough.

    Args:
        count: How many inputs of each kind to make, if not the number that calibration needs.
    """
    takes = getattr(model, "main_input_name", None)
    if not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        return []
    size, channels = (getattr(model.config, name, None) for name in ("image_size", "num_channels"))
    if example is None and takes == "pixel_values" and size and channels:
        frames = [model.config.num_frames] if hasattr(model.config, "num_frames") else []
        shape = 1, *frames, channels, *([size] * 2 if isinstance(size, int) else size)
        images = torch.zeros(shape, dtype=model.dtype, device=media.input_device(model))
        return batches_like({takes: images}, random)[:count]
    write = partial(_written, cache(partial(_fast_copy, model)), random)
    batches = _with_media(model, count, random, write) if example is None else []
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    # A model that only compares or classifies, as CLIP does, may take no text alone.
    if takes == "input_ids" and (is_decoder or (example is None and not batches)):
        batches = _texts(model, count or _TEXTS, random, write, is_decoder=is_decoder) + batches
        inputs = tree_leaves(dict(example) if isinstance(example, Mapping) else example)
        if example is not None and any(
            isinstance(x, Tensor) and x.is_floating_point() for x in inputs
        ):
            # The tokens that stand for an image or a sound must stay where they are.
            batches += batches_like(example, random, keeps_integers=True)[:_MOST_WITH_MEDIA]
    return batches


def media_batches(model: Any, count: int, random: torch.Generator) -> list[Batch]:
    """Returns `count` inputs for each of the model's senses beside text."""
    write = partial(_written, cache(partial(_fast_copy, model)), random)
    return _with_media(model, count, random, write)


def _with_media(
    model: Any, count: int | None, random: torch.Generator, write: _Writer
) -> list[Batch]:
    """Shows the model made pictures and sounds through its own processor, and lets it answer."""
    if not (kinds := media.modalities(model)) or not model.name_or_path:
        return []
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=False
        )
        is_small = kinds == ["image"] and not hasattr(processor, "tokenizer")
        count = count or (_TEXTS if is_small else _MOST_WITH_MEDIA)
        device, batches = media.input_device(model), list[Batch]()
        encode = partial(media.encoded, processor, model, device=device, is_made=True)
        for chat in media.made_chats(processor, kinds, count, random):
            if model.can_generate():
                tokens = write(encode(chat), _ANSWER_LENGTH)[0, -_ANSWER_LENGTH:]
                answer = processor.decode(tokens, skip_special_tokens=True)
                chat.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
            batches.append(encode(chat))
        with watching(model, {}):
            run(model, batches[0])
    # Processors differ in what they need, from packages to boxes around words.
    except Exception as error:
        cause = f"no {' or '.join(kinds)} inputs can be made for this model ({error!r:.300})"
        if model.main_input_name != "input_ids":
            raise UnknownInputError(cause) from error
        warnings.warn(f"torchq: {cause}, so it gets only text", stacklevel=1)
        return []
    return batches


def usable_length(config: Any, wanted: int) -> int:
    """Returns how many tokens the model can take. Some keep two positions for padding."""
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    limits = [getattr(config.get_text_config(), name, None) or 0 for name in names]
    return min([wanted, *(limit - 2 for limit in limits if limit > 2)])


def _texts(
    model: Any, count: int, random: torch.Generator, write: _Writer, *, is_decoder: bool
) -> list[Batch]:
    config, device = model.config.get_text_config(), media.input_device(model)
    if not (words := getattr(config, "vocab_size", None)):
        return []
    length = usable_length(model.config, _LENGTH)
    shape, highest = ((count, 1), _FIRST_WORDS) if is_decoder else ((count, length), words)
    tokens = torch.randint(min(words, highest), shape, generator=random, device="cpu").to(device)
    first, last = (getattr(config, f"{end}_token_id", None) for end in ("bos", "eos"))
    if is_decoder:
        if isinstance(first, int) and first < words and length > 2:
            tokens = torch.cat([torch.full_like(tokens, first), tokens], 1)
        tokens = write({"input_ids": tokens}, length - tokens.shape[1])
    elif isinstance(last, int) and last < words:
        # A classifier, such as BART's, looks for just one of these.
        tokens[tokens == last], tokens[:, -1] = (last + 1) % words, last
    columns = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        writes = model.can_generate()
        answers = write(columns, length // 4 or 1) if writes else tokens
        columns["decoder_input_ids"] = answers
    # Without a token for padding, a decoder's classifier takes only one text.
    size = (
        _TEXTS_IN_A_BATCH if is_decoder or getattr(config, "pad_token_id", None) is not None else 1
    )
    parts = zip(*(each.split(size) for each in columns.values()), strict=True)
    return [dict(zip(columns, part, strict=True)) for part in parts]


def _written(
    get_writer: Callable[[], Any], random: torch.Generator, prompts: dict[str, Any], count: int
) -> Tensor:
    """Samples from the model's own distribution, whatever its generation config would do."""

    def draw(tokens: Tensor, scores: Tensor) -> Tensor:
        totals = scores.float().softmax(1).cumsum(1)
        marks = torch.rand(len(scores), 1, generator=random, device="cpu").to(totals)
        drawn = torch.searchsorted(totals, marks * totals[:, -1:]).clamp(max=scores.shape[1] - 1)
        return torch.zeros_like(scores).scatter_(1, drawn, 1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        writer = get_writer()
        inner = writer.get_base_model() if hasattr(writer, "get_base_model") else writer
        own, modes = inner.generation_config, {m: m.training for m in writer.modules()}
        start = getattr(own, "decoder_start_token_id", None)
        inner.generation_config = transformers.GenerationConfig(
            max_new_tokens=count, decoder_start_token_id=start, bos_token_id=own.bos_token_id
        )
        inputs = {name: x for name, x in prompts.items() if name != "logits_to_keep"}
        if "input_ids" in inputs:
            inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
        # Whisper's own method would transcribe by settings that are left out here.
        owner = transformers.GenerationMixin if "decoder_input_ids" in inputs else type(inner)
        try:
            return owner.generate(inner.eval(), **inputs, logits_processor=[draw])  # type: ignore[no-any-return]
        finally:
            inner.generation_config = own
            for module, mode in modes.items():
                module.training = mode


def _fast_copy(model: Any) -> Any:
    """Returns a quantized and fused copy where that is faster. It copies no float weight."""
    if model.device.type != "cpu" or offloading.is_in_use(model) or _is_quantized(model):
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


def _is_quantized(model: Any) -> bool:
    """A few quantized layers would leave a copy much to gain."""
    return 2 * len(quantized_layers(model)) > sum(bool(slots_of(each)) for each in model.modules())
