"""Reads GPTQ's checkpoints, whose codes are streams of bits along the inputs."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from torchq._storage.formats.codes import Codes, unpacked
from torchq._storage.formats.source import (
    FLOATS,
    Encoded,
    Settings,
    Source,
    block_size_of,
    reading_layer,
    require,
)


def read(source: Source, settings: Settings) -> None:
    for name in ("checkpoint_format", "format"):
        require(settings, name, "gptq", "gptq_v2")
    require(settings, "is_marlin_format", False)
    require(settings, "rotation", None)
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    # Some layers may have settings of their own. Their sizes tell which.
    overrides = [each for name in ("dynamic", "extra_config") for each in _rules(settings, name)]
    for layer in source.layers_with("qweight"):
        with reading_layer(layer):
            matrix = _matrix(source, layer, [settings, *overrides], version.lower() == "gptq")
            source.matrices[f"{layer}.weight"] = matrix


def _rules(settings: Settings, name: str) -> list[Settings]:
    return [rule for rule in dict(settings.get(name) or {}).values() if isinstance(rule, dict)]


def _matrix(source: Source, layer: str, rules: list[Settings], is_version_1: bool) -> Encoded:
    scales = source.take(layer, "scales", FLOATS, None, None)
    groups, rows = scales.shape
    words = source.take(layer, "qweight", [torch.int32], None, rows)
    zeros = source.take(layer, "qzeros", [torch.int32], groups, None)
    stated = [rule["bits"] for rule in rules if rule.get("bits") in range(2, 9)]
    bits = next((b for b in stated if zeros.shape[1] == -(-rows * b // 32)), None)
    if bits is None or len(words) * 32 % bits:
        raise ValueError(f"its sizes don't fit codes of {rules[0].get('bits')} bits, from 2 to 8")
    columns, parts = len(words) * 32 // bits, [scales, words, zeros]
    size, order = block_size_of(columns, groups, [rule.get("group_size") for rule in rules]), None
    if f"{layer}.g_idx" in source.tensors:
        parts.append(source.take(layer, "g_idx", [torch.int32, torch.int64], columns))
        order = order_of(parts[-1], size)

    def decode() -> Codes:
        zero = unpacked(zeros, bits, rows).T
        if is_version_1:
            zero = _with_one_added(zero, bits)
        codes = Codes.integers(unpacked(words.T, bits, columns), bits, scales.T, size, zero)
        return reordered(codes, order)

    return Encoded(parts, decode)


def _with_one_added(stored: Tensor, bits: int) -> Tensor:
    """Version 1 stores each zero point less one, so that 0 wraps around."""
    top = (1 << bits) - 1
    if (stored == top).any():
        warnings.warn(
            "torchq: this GPTQ file has zero points of 0, which its version can't store, and on "
            "which its readers disagree; they are read as 0",
            stacklevel=1,
        )
    return (stored + 1) & top


def order_of(groups: Tensor, size: int) -> Tensor | None:
    """Returns the order of inputs that puts each group's together, or None if they are."""
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order.long(), torch.arange(len(groups)) // size):
        raise ValueError(f"its g_idx does not put {size} inputs in each group")
    return None if torch.equal(in_order, groups) else order


def reordered(codes: Codes, order: Tensor | None) -> Codes:
    if order is None:
        return codes
    return replace(codes, codes=codes.codes.index_select(1, order), order=order)
