"""Reads the experts of GPT-OSS as they are published."""

from functools import partial

import torch
from torch import Tensor

from torchq._storage.formats.codes import Codes, unpacked
from torchq._storage.formats.source import Encoded, Settings, Source, check_settings, reading_layer


def read(source: Source, settings: Settings) -> None:
    check_settings(settings, "modules_to_not_convert dequantize")
    for name in [name for name in source.tensors if name.endswith("_proj_blocks")]:
        layer, _, role = name.removesuffix("_blocks").rpartition(".")
        with reading_layer(layer):
            blocks = source.take(layer, f"{role}_blocks", [torch.uint8], None, None, None, 16)
            scales = source.take(layer, f"{role}_scales", [torch.uint8], *blocks.shape[:3])
        source.matrices[f"{layer}.{role}"] = Encoded(
            [blocks, scales], partial(_codes, blocks, scales)
        )


def _codes(blocks: Tensor, scales: Tensor) -> Codes:
    """Both have a row for each output of each expert."""
    codes = unpacked(blocks.flatten(0, 1), 4, 32 * blocks.shape[2])
    return Codes("mxfp4", codes, scales.flatten(0, 1), 32)
