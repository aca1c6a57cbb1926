"""Reads compressed-tensors checkpoints. A layer's own tensors show which group's scheme it has."""

from dataclasses import replace

import torch

from torchq._recipes import Recipe
from torchq._storage.formats import fp8, gptq, limits
from torchq._storage.formats.codes import Codes, unpacked
from torchq._storage.formats.source import (
    FLOATS,
    Encoded,
    Settings,
    Source,
    check_settings,
    reading_layer,
)

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)
# A transform is not among these. It rotates a layer's input, so the weights are wrong without it.
_KNOWN = """version config_groups ignore kv_cache_scheme sparsity_config global_compression_ratio
    run_compressed dequantize use_optimized_inference registry_requires_subclass provider"""
_KNOWN_IN_GROUP = "targets weights input_activations output_activations"
_KNOWN_IN_WEIGHTS = """num_bits symmetric group_size block_structure actorder scale_dtype zp_dtype
    observer observer_kwargs"""
_STRATEGIES = "tensor", "channel", "group", "tensor_group", "block"


def read(source: Source, settings: Settings) -> None:
    # Older files say "frozen" for the same thing.
    check_settings(settings, _KNOWN, format=_FORMATS, quantization_status=["compressed", "frozen"])
    # Of dense storage, the rest only says where the zeros are.
    sparsity = (settings.get("sparsity_config") or {}).get("format")
    check_settings({"sparsity": sparsity}, "", sparsity=["dense"])
    groups = [g for g in (settings.get("config_groups") or {}).values() if g.get("weights")]
    limits.check_count(len(groups), limits.GROUPS, "the number of config_groups")
    for group in groups:
        check_settings(group, _KNOWN_IN_GROUP, format=_FORMATS)
        choices = {"type": ["int", "float"], "strategy": _STRATEGIES, "dynamic": [False]}
        check_settings(group["weights"], _KNOWN_IN_WEIGHTS, **choices)
    for layer in source.layers_with("weight_scale"):
        with reading_layer(layer):
            source.matrices[f"{layer}.weight"] = _matrix(source, layer, groups)


def _matrix(source: Source, layer: str, groups: list[Settings]) -> Encoded:
    if f"{layer}.weight_global_scale" in source.tensors:
        return _nvfp4(source, layer)
    plain = source.tensors.get(f"{layer}.weight")
    if plain is not None and plain.is_floating_point():
        floating = [group for group in groups if group["weights"].get("type") == "float"]
        matrix = fp8.matrix(source, layer, "weight_scale", _tiles(floating))
        rounds = any(group.get("input_activations") for group in floating)
        return matrix if rounds else matrix._replace(recipe=Recipe())
    integer = [group for group in groups if group["weights"].get("type", "int") == "int"]
    return _integers(source, layer, integer, is_packed=plain is None)


def _tiles(groups: list[Settings]) -> list[object]:
    schemes = [group["weights"] for group in groups]
    return [each.get("block_structure") or (1, each.get("group_size")) for each in schemes]


def _integers(source: Source, layer: str, groups: list[Settings], *, is_packed: bool) -> Encoded:
    if is_packed:
        words = source.take(layer, "weight_packed", [torch.int32], None, None)
        rows, columns = source.take(layer, "weight_shape", [torch.int64, torch.int32], 2).tolist()
        groups = [
            group
            for group in groups
            if group["weights"].get("num_bits") in range(2, 9)
            and words.shape == (rows, -(-columns * group["weights"]["num_bits"] // 32))
        ]
    else:
        words = source.take(layer, "weight", [torch.int8], None, None)
        rows, columns = words.shape
    if not groups:
        raise ValueError(f"no group's integers of 2 to 8 bits fit its {list(words.shape)} words")
    bits = groups[0]["weights"]["num_bits"] if is_packed else 8
    scale = source.take(layer, "weight_scale", FLOATS)
    height, size = fp8.tile_of((rows, columns), scale, _tiles(groups))
    parts, zeros, order = [words, scale], None, None
    is_symmetric = [group["weights"].get("symmetric", True) for group in groups]
    if f"{layer}.weight_zero_point" in source.tensors or not any(is_symmetric):
        shape = -(-rows * bits // 32), -(-columns // size)
        parts.append(zeros := source.take(layer, "weight_zero_point", [torch.int32, torch.int8]))
        if zeros.shape != (shape if zeros.dtype == torch.int32 else scale.shape):
            raise ValueError(f"its weight_zero_point has the shape {list(zeros.shape)}")
    if f"{layer}.weight_g_idx" in source.tensors:
        parts.append(source.take(layer, "weight_g_idx", [torch.int32], columns))
        order = gptq.order_of(parts[-1], size)
    elif all(group["weights"].get("actorder") in (True, "group", "dynamic") for group in groups):
        raise ValueError("actorder has scattered its groups, but it has no weight_g_idx")

    def decode() -> Codes:
        middle = 1 << bits - 1
        codes = unpacked(words, bits, columns) if is_packed else words.view(torch.uint8) + middle
        found = Codes.integers(codes, bits, fp8.for_each_row(scale, height, rows), size, middle)
        if zeros is not None and zeros.dtype == torch.int32:
            found = replace(found, zero_point=unpacked(zeros.T, bits, rows).T)
        elif zeros is not None:
            signed = fp8.for_each_row(zeros, height, rows)
            found = replace(found, zero_point=signed.view(torch.uint8) + middle)
        return gptq.reordered(found, order)

    rounds = all((group.get("input_activations") or {}).get("type") == "int" for group in groups)
    return Encoded(parts, decode, Recipe.of("int8") if rounds else Recipe())


def _nvfp4(source: Source, layer: str) -> Encoded:
    scale = source.take(layer, "weight_scale", [torch.float8_e4m3fn], None, None)
    data = source.take(layer, "weight_packed", [torch.uint8], len(scale), 8 * scale.shape[1])
    divisor = source.take(layer, "weight_global_scale", [torch.float32], 1)

    def decode() -> Codes:
        codes = unpacked(data, 4, 2 * data.shape[1])
        return Codes("nvfp4", codes, scale.view(torch.uint8), 16, tensor_scale=1 / divisor[0])

    return Encoded([scale, data, divisor], decode)
