"""Reads AWQ's checkpoints, whose 4-bit codes are shuffled along the outputs."""

import torch
from torch import Tensor

from torchq._storage.formats import gptq
from torchq._storage.formats.codes import Codes, unpacked
from torchq._storage.formats.source import (
    FLOATS,
    Encoded,
    Settings,
    Source,
    block_size_of,
    check_settings,
    reading_layer,
)


def read(source: Source, settings: Settings) -> None:
    # GPTQ's tools write this format too, with their settings. Zero points are always stored.
    known = f"{gptq.KNOWN} zero_point do_fuse fuse_max_seq_len modules_to_fuse"
    layouts = dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
    check_settings(settings, known, **gptq.CHOICES, **layouts, bits=[4], desc_act=[False])
    sizes = [rule.get("group_size") for rule in gptq.rules_of(settings)]
    for layer in source.layers_with("qweight"):
        with reading_layer(layer):
            source.matrices[f"{layer}.weight"] = _matrix(source, layer, sizes)


def _matrix(source: Source, layer: str, sizes: list[object]) -> Encoded:
    words = source.take(layer, "qweight", [torch.int32], None, None)
    scales = source.take(layer, "scales", FLOATS, None, 8 * words.shape[1])
    zeros = source.take(layer, "qzeros", [torch.int32], len(scales), words.shape[1])
    size = block_size_of(len(words), len(scales), sizes)
    return Encoded(
        [words, scales, zeros],
        lambda: Codes.integers(_by_output(words), 4, scales.T, size, _by_output(zeros)),
    )


def _by_output(words: Tensor) -> Tensor:
    """A word holds the four even outputs, and then the four odd ones."""
    fields = unpacked(words, 4, 8 * words.shape[1]).view(len(words), -1, 2, 4)
    return fields.permute(1, 3, 2, 0).reshape(-1, len(words))
