"""The inputs on which a model is judged."""

from pydoc_data.topics import topics
from typing import Any

import torch

from torchq._calibration.batches import Batch
from torchq._calibration.synthetic_batches import UnknownInputError
from torchq._cli.prose import PROSE
from torchq._cli.token_windows import consecutive_windows, cut_windows
from torchq._integrations.transformers import media
from torchq._integrations.transformers.synthetic_batches import make_batches, media_batches

_PROSE_WINDOW = 128


def predicts_next_tokens(model: Any) -> bool:
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return bool(is_decoder and model.main_input_name == "input_ids")


def default_batches(model: Any, processor: Any, count: int, length: int) -> tuple[list[Batch], str]:
    """Returns inputs that no calibration has seen, and says what they are."""
    tokenizer = getattr(processor, "tokenizer", processor)
    options: dict[str, Any] = {"count": count, "device": media.input_device(model)}
    random = torch.Generator().manual_seed(1)
    if model.main_input_name == "input_ids" and _knows_english(tokenizer):
        if predicts_next_tokens(model):
            # Many of the manual's topics overlap. These three are long, and mostly prose.
            text = "\n".join(topics[name] for name in ("types", "specialnames", "compound"))
            windows = consecutive_windows(text, tokenizer, model.config, length=length, **options)
            return windows + media_batches(model, min(count, 4), random), "Python's manual"
        if not media.modalities(model):
            batches = cut_windows(
                PROSE, tokenizer, model.config, length=_PROSE_WINDOW, **options
            ).calibration
            return batches, "a few paragraphs of English"
    if batches := make_batches(model, None, random, count):
        return batches, "inputs made for the test"
    raise UnknownInputError.of(model)


def _knows_english(tokenizer: Any) -> bool:
    """A model of proteins, say, knows few of these words."""
    if not hasattr(tokenizer, "encode"):
        return False
    tokens = tokenizer.encode(PROSE, add_special_tokens=False, verbose=False)
    return bool(10 * tokens.count(tokenizer.unk_token_id) < len(tokens))
