"""Encodes layers as the tensors of a compressed-tensors checkpoint."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._storage.formats.codes import Codes, held_exactly, packed
from torchq._storage.formats.compressed_schemes import (
    FORMAT,
    TILE,
    LayerScheme,
    StoredLayer,
    joined_with,
)
from torchq._storage.formats.notes import Notes, refusal

_FLOAT8 = torch.float8_e4m3fn
# Half of float8's smallest step. A block's scale moves this little only if it is nearly zero.
_NEGLIGIBLE = 2**-10


def tensors_of(
    layers: Mapping[str, StoredLayer],
    schemes: Mapping[str, LayerScheme],
    dtype: torch.dtype,
    notes: Notes,
) -> dict[str, Tensor]:
    whole = {slot: Codes.of(slot.matrix) for slot in {layer.slot for layer in layers.values()}}
    codes = {name: whole[layer.slot].rows(layer.rows) for name, layer in layers.items()}
    del whole
    _share_tensor_scales(codes, notes)
    tensors: dict[str, Tensor] = {}
    for name, layer in layers.items():
        own = _encoded(codes.pop(name), schemes[name])
        if schemes[name].inputs == "tensor" and layer.slot.input_scale is not None:
            own["input_scale"] = layer.slot.input_scale.cpu().reshape(1)
        if "weight_global_scale" not in own and held_exactly(own["weight_scale"], dtype):
            own["weight_scale"] = own["weight_scale"].to(dtype)
        elif "weight_global_scale" not in own:
            remark = f"readers may round the scales of {{}} to {dtype}; use that as scale_dtype"
            notes.add(remark, layer.module)
        tensors |= {f"{name}.{role}": tensor for role, tensor in own.items()}
    return tensors


def _share_tensor_scales(codes: dict[str, Codes], notes: Notes) -> None:
    """Gives one tensor scale to layers that may share an input, since a server joins those."""
    scaled = {name: each for name, each in codes.items() if each.tensor_scale is not None}
    siblings: dict[tuple[str, int], list[str]] = {}
    for name, each in scaled.items():
        siblings.setdefault((name.rpartition(".")[0], each.codes.shape[1]), []).append(name)
    for names in siblings.values():
        shared, error = _on_one_tensor_scale({name: codes[name] for name in names})
        if not error:
            codes |= shared
    # The layers that vLLM is known to join must share theirs.
    for name in scaled:
        shared, error = _on_one_tensor_scale(
            {n: codes[n] for n in joined_with(name) if n in scaled}
        )
        if error > _NEGLIGIBLE:
            cause = (
                "vLLM joins it with other layers, and would keep only one of their tensor scales"
            )
            advice = "quantize with Weights('nvfp4', scale_dtype=torch.float8_e8m0fnu)"
            raise refusal(name, FORMAT, cause, advice)
        if error:
            notes.add("scales that were nearly zero were rounded in {}, for vLLM to join it", name)
        codes |= shared


def _on_one_tensor_scale(layers: dict[str, Codes]) -> tuple[dict[str, Codes], float]:
    """Also returns the most by which that has moved a block's scale."""
    known = {name: c.tensor_scale for name, c in layers.items() if c.tensor_scale is not None}
    shared, error, result = max(known.values(), key=float), 0.0, {}
    for name, own in known.items():
        exact = layers[name].scale.view(_FLOAT8).double() * own / shared
        scale = exact.to(_FLOAT8)
        error = max(error, float((scale.double() - exact).abs().max()))
        result[name] = replace(layers[name], scale=scale.view(torch.uint8), tensor_scale=shared)
    return result, error


def _encoded(codes: Codes, scheme: LayerScheme) -> dict[str, Tensor]:
    if codes.tensor_scale is not None:
        return {
            "weight_packed": packed(codes.codes, 4),
            "weight_scale": codes.scale.view(_FLOAT8),
            "weight_global_scale": 1 / codes.tensor_scale.reshape(1),
        }
    if codes.zero_point is None:
        scale = codes.scale[::TILE] if scheme.strategy == "block" else codes.scale
        return {"weight": codes.codes.view(_FLOAT8), "weight_scale": scale}
    if scheme.inputs:
        return {"weight": (codes.codes - 128).view(torch.int8), "weight_scale": codes.scale}
    codes = codes.in_blocks_of(scheme.group_size or codes.block_size)
    tensors = {
        "weight_packed": _words(codes.codes, codes.bits),
        "weight_scale": codes.scale,
        "weight_shape": torch.tensor(codes.codes.shape),
    }
    if codes.zero_point is not None and not scheme.symmetric:
        tensors["weight_zero_point"] = _words(codes.zero_point.T, codes.bits).T
    return tensors


def _words(fields: Tensor, bits: int) -> Tensor:
    stream = packed(fields, bits)
    return pad(stream, (0, -stream.shape[1] % 4)).flatten().view(torch.int32).view(len(fields), -1)
