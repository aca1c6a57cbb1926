"""The test that ends `quantize`: how far the saved model is from the float one."""

from collections.abc import Callable
from typing import Any

import torch

from torchq._calibration.batches import Batch
from torchq._calibration.synthetic_batches import UnknownInputError
from torchq._cli.prose import PROSE
from torchq._cli.token_windows import cut_windows
from torchq._integrations.transformers import media
from torchq._integrations.transformers.synthetic_batches import make_batches
from torchq._report.report import figures, report

_PROSE_WINDOW = 128


def print_comparison(
    model: Any, read: Callable[[], Any], processor: Any, spare: list[Batch], count: int
) -> None:
    """Compares the model with the float one, on inputs that calibration has not seen."""
    if not count:
        return print(report(model).brief())
    reference, last_line = None, ""
    try:
        reference = read()
        batches = spare or _made_batches(reference, processor, count)
        found = report(model, reference, batches)
        # Text, which a tower doesn't change, would water down the tower's error.
        if 0 < len(with_media := list(filter(media.is_in, batches))) < len(batches):
            errors = ", ".join(figures(report(model, reference, with_media)))
            last_line = f"\nOn just the inputs with images or sound: {errors}"
        source = "other windows of the text" if spare else "inputs made for the test"
        print(f"The worst layers, and the whole model's error on {source}:")
    # The model is saved, so the command has not failed.
    except Exception as error:
        cause = error.cause if isinstance(error, UnknownInputError) else f"{error!r:.400}"
        print(f"It can't be tested on inputs: {cause}")
        found = report(model, reference)
    print(found.brief() + last_line)


def _made_batches(reference: Any, processor: Any, count: int) -> list[Batch]:
    is_decoder = reference.can_generate() and not reference.config.is_encoder_decoder
    reads_text = reference.main_input_name == "input_ids" and not media.modalities(reference)
    if reads_text and not is_decoder and hasattr(processor, "encode"):
        tokens = processor.encode(PROSE, add_special_tokens=False, verbose=False)
        # A model of proteins, say, knows few of these words.
        if 10 * tokens.count(processor.unk_token_id) < len(tokens):
            device = media.input_device(reference)
            sizes = {"count": count, "length": _PROSE_WINDOW}
            return cut_windows(
                PROSE, processor, reference.config, **sizes, device=device
            ).calibration
    if batches := make_batches(reference, None, torch.Generator().manual_seed(1), count):
        return batches
    raise UnknownInputError.of(reference)
