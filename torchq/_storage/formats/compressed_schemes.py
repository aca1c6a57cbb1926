"""Chooses each layer's compressed-tensors scheme, and refuses what vLLM or transformers misreads.

This needs no weights, so a model on the meta device shows what its export would do.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._models.slots import Slot
from torchq._models.swapping import InputSchemes
from torchq._qtypes import find_qtype
from torchq._storage.formats.notes import Notes, check_exportable, refusal

FORMAT = "compressed-tensors"
ADVICE = "quantize the float model with 'w4a16', 'int8', 'fp8' or 'nvfp4'"
# What a checkpoint calls the layers of single experts.
EXPERT_LAYERS = r".*\.experts\.\d+\..*"
TILE = 128
# vLLM joins each of these sets of layers into one, with one scheme and one tensor scale.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_SMALLEST_GROUP, _SMALLEST_USUAL_GROUP = 16, 32


class StoredLayer(NamedTuple):
    """A linear layer of the checkpoint, which is some rows of a matrix of the model's `module`."""

    module: str
    slot: Slot
    rows: Tensor

    @property
    def is_expert(self) -> bool:
        return self.slot.kind.name == "Experts"


class LayerScheme(NamedTuple):
    """How the format stores a layer.

    Attributes:
        strategy: What shares a scale: "channel", "group", "tensor_group" or "block", a tile.
        inputs: The same for a rounded input: "token", "group", or "tensor" for a static scale.
    """

    type: str
    bits: int
    symmetric: bool
    strategy: str
    group_size: int | None = None
    inputs: str | None = None

    @property
    def format(self) -> str:
        if self.strategy == "tensor_group":
            return "nvfp4-pack-quantized"
        if self.inputs:
            return f"{self.type}-quantized"
        return "pack-quantized" if self.type == "int" else "naive-quantized"

    def as_group(self, targets: Iterable[str]) -> dict[str, Any]:
        common = {"num_bits": self.bits, "type": self.type, "symmetric": self.symmetric}
        weights = common | {"strategy": self.strategy, "group_size": self.group_size}
        inputs = common | {"strategy": self.inputs, "dynamic": self.inputs != "tensor"}
        if self.strategy == "tensor_group":
            weights["scale_dtype"] = "torch.float8_e4m3fn"
        if self.strategy == "block":
            weights["block_structure"], inputs["group_size"] = [TILE, TILE], TILE
        return {
            "format": self.format,
            "targets": sorted(set(targets)),
            "weights": weights,
            "input_activations": inputs if self.inputs else None,
        }


def joined_with(name: str) -> list[str]:
    """Names the layers that vLLM would make one of, with this one, if the model has them."""
    role = name.rpartition(".")[2]
    roles = next((each for each in _JOINED if role in each), [role])
    return [name.removesuffix(role) + each for each in roles]


def choose_schemes(
    layers: Mapping[str, StoredLayer], floating: Collection[str], notes: Notes
) -> dict[str, LayerScheme]:
    """Takes the checkpoint's layers that hold codes, and the names of those that don't."""
    schemes = {name: _weight_scheme(layer) for name, layer in layers.items()}
    _share_group_sizes(layers, schemes, notes)
    # Among layers with zero points, some may happen to be symmetric.
    for name, scheme in schemes.items():
        shifted = scheme._replace(symmetric=False)
        if any(schemes.get(other) == shifted for other in joined_with(name)):
            schemes[name] = shifted
    # transformers joins integer experts only if they are packed, which means with a floating input.
    has_experts = any(layer.is_expert for layer in layers.values())
    for name, layer in layers.items():
        if not (has_experts and schemes[name].type == "int"):
            schemes[name] = _with_inputs(schemes[name], layer, notes)
        if not schemes[name].inputs and any(InputSchemes.of(layer.slot.layer)):
            notes.add("the input of {} will stay floating", layer.module)
    _check_experts(layers, schemes, floating, notes)
    if len({schemes[name] for name, layer in layers.items() if not layer.is_expert}) > 1:
        notes.add("layers differ in scheme, so transformers must not be given dequantize=True")
    for name, scheme in schemes.items():
        for other in joined_with(name):
            if other in floating or schemes.get(other, scheme) != scheme:
                state = "is floating" if other in floating else "has another scheme"
                cause = f"vLLM joins it with {other!r}, which {state}"
                raise refusal(name, FORMAT, cause, "quantize them alike, or skip them all")
    return schemes


def settings_of(
    layers: Mapping[str, StoredLayer], schemes: Mapping[str, LayerScheme], floating: Collection[str]
) -> dict[str, Any]:
    """Returns the `quantization_config`."""
    targets: dict[tuple[bool, LayerScheme], list[str]] = {}
    for name, layer in layers.items():
        # transformers finds the experts' group by its pattern. vLLM looks up all that it joins,
        # even a layer that the model lacks, as Gemma 4 does its values.
        own = [f"re:{EXPERT_LAYERS}"] if layer.is_expert else [*joined_with(name), layer.module]
        targets.setdefault((layer.is_expert, schemes[name]), []).extend(own)
    groups = [scheme.as_group(names) for (_, scheme), names in targets.items()]
    if len(set(schemes.values())) == 1:
        groups = [groups[0] | {"targets": ["Linear"]}]
    ignored = {each for name in floating for each in joined_with(name)}
    first, *others = {group["format"] for group in groups}
    if not any(".experts." in name for name in layers):
        # vLLM takes "Linear" to include experts, under names of its own.
        ignored.add(r"re:.*\.experts(\..*)?$")
        if _has_experts(floating):
            # transformers heeds no `ignore` for experts, but lets floats through a float8 scheme.
            groups.append(
                LayerScheme("float", 8, True, "channel").as_group([f"re:{EXPERT_LAYERS}"])
            )
    return {
        "quant_method": FORMAT,
        "quantization_status": "compressed",
        "format": "mixed-precision" if others else first,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }


def _weight_scheme(layer: StoredLayer) -> LayerScheme:
    check_exportable(layer.slot, layer.module, FORMAT, ADVICE)
    matrix, qtype = layer.slot.matrix, find_qtype(layer.slot.matrix.qtype)
    if qtype.name == "nvfp4":
        return LayerScheme("float", 4, True, "tensor_group", qtype.block)
    if matrix.offset is not None or not (qtype.is_integer or qtype.name == "float8_e4m3fn"):
        cause = f"it is {qtype.name}" if matrix.offset is None else "it has offsets"
        raise refusal(layer.module, FORMAT, cause, ADVICE)
    width = matrix._stored().grid.extents[1]
    size = width if 0 < width < matrix.columns else None
    if qtype.is_integer:
        is_symmetric = qtype.qmin < 0 and matrix.zero_point is None
        return LayerScheme("int", qtype.bits, is_symmetric, "group" if size else "channel", size)
    if size and not _has_tiles(layer):
        cause = f"vLLM takes float8 scales only for rows, or for tiles of {TILE}x{TILE}"
        raise refusal(layer.module, FORMAT, cause, ADVICE)
    return LayerScheme("float", 8, True, "block" if size else "channel")


def _has_tiles(layer: StoredLayer) -> bool:
    stored = layer.slot.matrix._stored()
    height, width = stored.grid.extents
    if width != TILE or stored.codes.is_meta:
        return False
    scale = stored.grid.parameters.scale.expand(stored.grid.counts).cpu()
    scale = scale[layer.rows // (height if height > 0 else layer.slot.matrix.rows)]
    return torch.equal(scale, scale[torch.arange(len(scale)) // TILE * TILE])


def _share_group_sizes(
    layers: Mapping[str, StoredLayer], schemes: dict[str, LayerScheme], notes: Notes
) -> None:
    """Gives each type one size of group, which divides every row, since readers expect that."""
    grouped = {name for name, scheme in schemes.items() if scheme.group_size}
    if any(layers[name].is_expert for name in grouped):
        grouped |= {name for name, layer in layers.items() if layer.is_expert}
    sizes: dict[tuple[object, ...], int] = {}
    for name in sorted(grouped):
        module, columns = layers[name].module, layers[name].slot.matrix.columns
        own, kind = math.gcd(schemes[name].group_size or 0, columns), schemes[name][:2]
        if own < _SMALLEST_GROUP:
            raise refusal(module, FORMAT, f"its {columns} columns are not whole groups", "skip it")
        if own < _SMALLEST_USUAL_GROUP and schemes[name].type == "int":
            notes.add(
                f"{{}} made the groups as small as {own}, which a server may not take", module
            )
        sizes[kind] = math.gcd(own, sizes.get(kind, 0))
    for name, scheme in schemes.items():
        size = sizes.get(scheme[:2])
        # A short row is a single group. Cutting it too spares the config a second scheme.
        is_short = size and scheme.bits < 8 and layers[name].slot.matrix.columns % size == 0
        if scheme.type == "int" and (name in grouped or (is_short and not layers[name].is_expert)):
            schemes[name] = scheme._replace(strategy="group", group_size=size)


def _with_inputs(scheme: LayerScheme, layer: StoredLayer, notes: Notes) -> LayerScheme:
    """Readers round the input only of symmetric 8-bit weights that are in rows or tiles."""
    wanted = "int8" if scheme.type == "int" else "float8_e4m3fn"
    own = next((s for s in InputSchemes.of(layer.slot.layer) if s and s.qtype == wanted), None)
    if own is None or scheme.bits != 8 or not scheme.symmetric or scheme.group_size:
        return scheme
    if scheme.strategy == "block":
        return scheme._replace(inputs="group")
    if own.block_size != -1:
        notes.add(
            "the input of {} will have one scale for each token, and not for each block. That is "
            "less faithful, so use a Recipe with no cpu_activations to keep it floating",
            layer.module,
        )
    return scheme._replace(inputs="token" if layer.slot.input_scale is None else "tensor")


def _check_experts(
    layers: Mapping[str, StoredLayer],
    schemes: Mapping[str, LayerScheme],
    floating: Collection[str],
    notes: Notes,
) -> None:
    modules = {schemes[name]: layer.module for name, layer in layers.items() if layer.is_expert}
    for scheme, module in modules.items():
        advice = "use 'w4a16' or 'fp8' for all the experts"
        if len(modules) > 1:
            cause = "transformers reads all experts by one scheme, and these have several"
        elif scheme.strategy == "tensor_group":
            cause = "transformers would ignore the experts' tensor scales"
        elif not scheme.symmetric:
            cause = "transformers reads no zero points for experts"
        elif scheme.type == "int" and _has_experts(floating):
            cause = "transformers can't read packed experts beside floating ones"
        elif scheme.type == "float" and not scheme.inputs:
            cause, advice = "vLLM runs float8 experts only on float8 inputs", "let it round them"
        else:
            if scheme.strategy == "block":
                notes.add("transformers won't load the tiles of {}, though vLLM does", module)
            continue
        raise refusal(module, FORMAT, cause, advice)


def _has_experts(names: Iterable[str]) -> bool:
    return any(re.match(EXPERT_LAYERS, name) for name in names)
