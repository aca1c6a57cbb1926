"""Writes a model as GGUF files."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from torchq._models.slots import Slot
from torchq._storage import atomic
from torchq._storage.formats.codes import Codes
from torchq._storage.formats.gguf import blocks, description
from torchq._storage.formats.gguf.contents import Contents, Held, plan_for
from torchq._storage.formats.gguf.family_settings import POOLINGS
from torchq._storage.formats.gguf.mixes import full_name
from torchq._storage.formats.gguf.parameters import Parameter
from torchq._storage.formats.notes import Notes, check_exportable, refusal
from torchq.nn._layers import QuantizedLayer

_ADVICE = (
    "quantize the float model with 'int4', 'int5', or for 8 bits "
    "Recipe(Weights('int8', block_size=32, scale_dtype=torch.float16)), or run "
    "`torchq quantize MODEL --recipe Q4_K_M --out FILE.gguf`"
)
_FLOAT_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16"}


class _Written(NamedTuple):
    """`data` has the tensor's leading dimensions, and then the bytes of a row."""

    name: str
    kind: str
    data: Tensor


def projector_path(path: Path) -> Path:
    return path.with_name(f"mmproj-{path.name}")


def write(
    model: Any,
    path: Path,
    processor: Any,
    notes: Notes,
    origin: description.Origin,
    *,
    mix: str | None = None,
    max_shard_size: int | None = None,
) -> list[Path]:
    """Writes the files, once all of them have been checked, and returns their paths.

    Args:
        mix: llama.cpp's name for the file's types. By default it goes by the commonest.
    """
    architecture, contents, vision = plan = plan_for(model, processor, notes)
    tensors = list(_tensors(contents, notes, has_tensor_scales=plan.takes_tensor_scales))
    count = sum(math.prod(contents.parameters[name].shape) for name in contents.weights)
    settings = description.merged(description.settings_of(origin, count), contents.settings)
    settings["general.file_type"] = _file_type(full_name(mix or _usual_type(tensors)))
    if architecture.head == "none":
        settings["bert.pooling_type"] = POOLINGS.index(origin.pooling)
    with atomic.replacing(path) as draft:
        _write_file(draft, settings, tensors, max_shard_size or 0)
        if vision:
            own = {key: x for key, x in settings.items() if description.is_descriptive(key)}
            own |= {"general.file_type": _file_type("F16")} | vision.settings
            _write_file(projector_path(draft), own, list(_tensors(vision, notes)), 0)
        names = sorted(each.name for each in draft.parent.iterdir())
    return [path.with_name(name) for name in sorted(names, key=projector_path(draft).name.__eq__)]


def _usual_type(tensors: list[_Written]) -> str:
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.kind] += tensor.data.numel() * tensor.name.startswith("blk.")
    usual = sizes.most_common(1)[0][0]
    is_pure = not any(size for kind, size in sizes.items() if kind not in (usual, "F32"))
    return f"{usual}_S" if is_pure and usual in ("Q3_K", "Q4_K", "Q5_K") else usual


def _file_type(name: str) -> int:
    label = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(name, f"MOSTLY_{name}")
    return int(gguf.LlamaFileType[label])


def _write_file(
    path: Path, settings: dict[str, Any], tensors: list[_Written], max_shard_size: int
) -> None:
    largest = max(tensors, key=lambda each: each.data.numel())
    if 0 < max_shard_size < largest.data.numel():
        raise ValueError(
            f"torchq: a part can't be as small as {max_shard_size:,} bytes, since "
            f"{largest.name!r} takes {largest.data.numel():,}"
        )
    settings = settings | {"general.quantization_version": gguf.GGML_QUANT_VERSION}
    writer = gguf.GGUFWriter(
        None, settings.pop("general.architecture"), split_max_size=max_shard_size
    )
    for key, value in settings.items():
        is_count = type(value) is int and value >= 0
        kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
        # gguf can't write an empty array.
        if value != []:
            writer.add_key_value(key, value, kind)
    for name, kind_name, data in tensors:
        writer.add_tensor(name, data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind_name])
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _tensors(
    contents: Contents, notes: Notes, *, has_tensor_scales: bool = False
) -> Iterator[_Written]:
    yield from (_as_floats(name, x.cpu().float()) for name, x in contents.extra_tensors.items())
    for name, held in contents.weights.items():
        parameter = contents.parameters[name]
        if isinstance(held, Slot) and isinstance(held.layer, QuantizedLayer):
            if not parameter.takes_codes:
                notes.add("llama.cpp takes no codes for {}, so they went as floats", name)
            elif held.size[1] % 32:
                notes.add("the rows of {} are not whole blocks of 32, so they went as floats", name)
            else:
                yield from _as_blocks(name, held, parameter, notes, has_tensor_scales)
                continue
        values = parameter.to_file(_values(held, parameter))
        yield from map(_as_floats, (piece.name for piece in parameter.pieces), values)


def _values(held: Held, parameter: Parameter) -> Tensor:
    """Only a matrix keeps a dtype of 16 bits."""
    if not isinstance(held, Slot):
        return held.detach().cpu().float()
    is_quantized = isinstance(held.layer, QuantizedLayer)
    values = (held.decoded_weight() if is_quantized else held.weight).detach().cpu()
    return values.float() if parameter.needs_float32 else values


def _as_blocks(
    name: str, slot: Slot, parameter: Parameter, notes: Notes, has_tensor_scales: bool
) -> Iterator[_Written]:
    order, wanted = slot.input_order, parameter.columns
    is_ordered = order is not None and wanted is not None and order.cpu().long().equal(wanted)
    if not is_ordered:
        check_exportable(slot, name, "GGUF", _ADVICE)
    codes = Codes.of(slot.matrix)
    try:
        if not (arranged := codes if is_ordered or wanted is None else codes.columns(wanted)):
            raise ValueError("llama.cpp has its columns in an order that would split its blocks")
        is_scaled = codes.qtype == "nvfp4" and codes.tensor_scale != 1
        if is_scaled and not (has_tensor_scales and parameter.pieces[0].name.startswith("blk.")):
            raise ValueError("llama.cpp would ignore or misapply its tensor scale")
        kind, rows = blocks.encode(arranged)
    except ValueError as error:
        raise refusal(name, "GGUF", str(error), _ADVICE) from None
    if codes.qtype.startswith("uint") and codes.bits not in (4, 5, 8):
        notes.add(f"the {codes.bits} bits of {{}} went as {kind}, which is wider", name)
    for piece, data in zip(parameter.pieces, parameter.split(rows), strict=True):
        yield _Written(piece.name, kind, data)
        if is_scaled and codes.tensor_scale is not None:
            scales = codes.tensor_scale.float().repeat(math.prod(piece.shape[:-2]))
            yield _as_floats(piece.name.removesuffix("weight") + "scale", scales)


def _as_floats(name: str, values: Tensor) -> _Written:
    kind = _FLOAT_NAMES.get(values.dtype, "F32")
    values = values.float() if kind == "F32" else values
    return _Written(name, kind, values.contiguous().view(torch.uint8))
