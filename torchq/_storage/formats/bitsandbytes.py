"""Reads bitsandbytes' NF4 checkpoints, whose blocks run over the flattened matrix."""

import json
import math

import torch
from torch import Tensor

from torchq._library import ops
from torchq._storage.formats.codes import Codes, unpacked
from torchq._storage.formats.source import (
    FLOATS,
    Encoded,
    Settings,
    Source,
    check_settings,
    reading_layer,
)

_STATE = "weight.quant_state.bitsandbytes__nf4"
# Each layer's own state says how it is stored.
_KNOWN = """load_in_4bit _load_in_4bit _load_in_8bit bnb_4bit_use_double_quant
    bnb_4bit_quant_storage bnb_4bit_compute_dtype llm_int8_threshold llm_int8_skip_modules
    llm_int8_has_fp16_weight llm_int8_enable_fp32_cpu_offload"""
_KNOWN_IN_STATE = "shape dtype blocksize nested_blocksize nested_dtype nested_offset"


def read(source: Source, settings: Settings) -> None:
    # Eight bits come first, since such a model also has the default type for four.
    settings = {"load_in_8bit": False, **settings}
    check_settings(settings, _KNOWN, load_in_8bit=[False], bnb_4bit_quant_type=["nf4"])
    for layer in source.layers_with(_STATE):
        with reading_layer(layer):
            source.matrices[f"{layer}.weight"] = _matrix(source, layer)


def _matrix(source: Source, layer: str) -> Encoded:
    text = source.take(layer, _STATE, [torch.uint8], None).numpy().tobytes()
    try:
        state = json.loads(text)
        rows, columns, size, nested_size = torch.Size(
            [*state["shape"], state["blocksize"], state.get("nested_blocksize", 1)]
        )
        nested_offset = float(state.get("nested_offset", 0))
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"its quant_state is damaged ({error!r})") from None
    check_settings(state, _KNOWN_IN_STATE, quant_type=["nf4"])
    data = source.take(layer, "weight", [torch.uint8, *FLOATS]).flatten().view(torch.uint8)
    if min(rows, columns, size, nested_size) < 1 or len(data) != -(-rows * columns // 2):
        raise ValueError(f"its {len(data)} bytes don't fit its quant_state, {state}")
    levels = ops.dequantize.default(
        torch.arange(16, dtype=torch.uint8), torch.ones(()), qtype="nf4"
    )
    if not torch.equal(source.take(layer, "weight.quant_map", [torch.float32], 16), levels):
        raise ValueError("its quant_map has other levels than NF4's")
    blocks, is_nested = -(-rows * columns // size), "nested_offset" in state
    maxima = source.take(layer, "weight.absmax", [torch.uint8] if is_nested else FLOATS, blocks)
    parts = [data, maxima]
    if is_nested:
        table = source.take(layer, "weight.nested_quant_map", [torch.float32], 256)
        outer = source.take(layer, "weight.nested_absmax", FLOATS, -(-blocks // nested_size))
        parts += table, outer

    def scales() -> Tensor:
        if not is_nested:
            return maxima
        return table[maxima.long()] * outer[torch.arange(blocks) // nested_size] + nested_offset

    def decode() -> Codes:
        codes = unpacked((data << 4 | data >> 4)[None], 4, rows * columns).view(rows, columns)
        # A block that runs on into the next row is cut into parts that don't.
        part = math.gcd(size, columns)
        scale = scales()[torch.arange(0, rows * columns, part) // size].view(rows, -1)
        return Codes("nf4", codes, scale, part)

    return Encoded(parts, decode)
