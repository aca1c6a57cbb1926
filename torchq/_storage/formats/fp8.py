"""Reads float8 checkpoints with a scale for each tile, as DeepSeek's have, or row or matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchq._recipes import Recipe
from torchq._storage.formats.codes import Codes
from torchq._storage.formats.source import (
    FLOATS,
    Encoded,
    Settings,
    Source,
    check_settings,
    reading_layer,
)

# A layer's tensors show whether it has codes, and what shares a scale.
_KNOWN = """weight_block_size activation_scheme kv_cache_scheme modules_to_not_convert
    modules_to_convert ignored_layers dequantize weight_per_tensor act_per_tensor
    is_checkpoint_fp8_serialized"""
_KNOWN_TO_MODELOPT = """producer exclude_modules ignore config_groups group_size kv_cache_quant_algo
    kv_cache_scheme"""


def read(source: Source, settings: Settings) -> None:
    types = dict.fromkeys(("fmt", "expert_dtype", "store_dtype"), ("e4m3", "float8_e4m3fn", "fp8"))
    check_settings(settings, _KNOWN, **types, scale_fmt=["float", "ue8m0"])
    _read_layers(source, [settings.get("weight_block_size", (128, 128))])


def read_modelopt(source: Source, settings: Settings) -> None:
    check_settings(settings, _KNOWN_TO_MODELOPT, quant_algo=["fp8", "fp8_per_channel_per_token"])
    _read_layers(source, [])


def _read_layers(source: Source, tiles: Sequence[object]) -> None:
    # Despite its name, the first of these multiplies, as the second does.
    for role in ("weight_scale_inv", "weight_scale"):
        for layer in source.layers_with(role):
            with reading_layer(layer):
                source.matrices[f"{layer}.weight"] = matrix(source, layer, role, tiles)


def matrix(source: Source, layer: str, role: str, tiles: Sequence[object]) -> Encoded:
    codes = source.take(layer, "weight", [torch.float8_e4m3fn], None, None)
    scale = source.take(layer, role, [*FLOATS, torch.float8_e8m0fnu])
    height, width = tile_of(codes.shape, scale, tiles)

    def decode() -> Codes:
        by_row = for_each_row(scale, height, len(codes))
        return Codes("float8_e4m3fn", codes.view(torch.uint8), by_row, width)

    return Encoded([codes, scale], decode, Recipe.of("fp8"))


def tile_of(shape: Sequence[int], scale: Tensor, stated: Sequence[object]) -> tuple[int, int]:
    """Returns the extents that share a scale: all, a row, or one of the config's tiles."""
    rows, columns = shape
    counts = (1, 1) if scale.numel() == 1 else (*scale.shape, 1)[: max(scale.ndim, 2)]
    for tile in (*stated, (1, columns), (rows, columns)):
        match tile:
            case [int(height), int(width)] if height > 0 and width > 0:
                if (-(-rows // height), -(-columns // width)) == counts:
                    return height, min(width, columns)
    raise ValueError(f"its scales of shape {list(scale.shape)} fit no tiles of {list(shape)}")


def for_each_row(parameter: Tensor, height: int, rows: int) -> Tensor:
    """The kernels take no tiles, so each row gets its own copy of its tiles' parameters."""
    if parameter.dtype == torch.float8_e8m0fnu:
        parameter = parameter.float()
    return parameter.reshape(-(-rows // height), -1)[torch.arange(rows) // height]
