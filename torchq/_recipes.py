"""How a model's layers are quantized."""

from dataclasses import dataclass, replace

import torch

from torchq._linear_op import InputScheme
from torchq._qtypes import find_qtype

_METHODS = ("minmax", "percentile", "mse", "entropy")
_SCALE_DTYPES = None, torch.float16, torch.bfloat16


def _check_block_size(block_size: int) -> None:
    if not isinstance(block_size, int) or not (block_size == -1 or 0 < block_size < 2**63):
        raise ValueError(
            f"torchq: block_size must be a positive integer, or -1 for a whole row, but got "
            f"{block_size!r}"
        )


@dataclass(frozen=True)
class Weights:
    """Says how a matrix of weights is stored. The matrix has a row for each output.

    Args:
        qtype: The type of the codes, such as "int8", "uint4", "nf4", "mxfp4" or "q4_k".
        block_size: How many weights of a row share their parameters; -1 is the whole row. A block
            format or a k-quant brings its own.
        offsets: Whether each block has a real-valued offset. If not, it is symmetric.
        scale_dtype: float16 or bfloat16, for scales and offsets. A matrix that is beyond its range
            keeps them in float32. For nvfp4, float8_e8m0fnu makes the tensor scale a power of two.
        search: Whether to clip each block where that lowers its squared error. With calibration,
            each weight's error counts by the mean square of its input.
        rotate: Whether to store integers of 2 to 6 bits as the rotated type of that width, such as
            "rot4". That has a scale for each row and each column, and no blocks.

    Examples:
        >>> recipe = torchq.Recipe(torchq.Weights("int6", block_size=32, search=True))
        >>> torchq.quantize_model(torch.nn.Linear(64, 8), recipe).matrix
        Matrix(8x64, qtype=int6, block_size=[32])
    """

    qtype: str = "int8"
    block_size: int = -1
    offsets: bool = False
    scale_dtype: torch.dtype | None = None
    search: bool = False
    rotate: bool = False

    def __post_init__(self) -> None:
        qtype = find_qtype(self.qtype)
        if qtype.is_rotated:
            qtype = find_qtype(f"int{qtype.bits}")
            object.__setattr__(self, "rotate", True)
        if self.rotate and not (qtype.is_integer and qtype.bits <= 6):
            raise ValueError(f"torchq: rotate is for integers of 2 to 6 bits, not {qtype.name}")
        if self.rotate and (self.block_size != -1 or self.offsets or self.scale_dtype):
            raise ValueError("torchq: rotated weights take no block_size, offsets or scale_dtype")
        object.__setattr__(self, "qtype", qtype.name)
        if kind := qtype.k_quant:
            has_offsets = kind.factors == 2
            if (
                self.block_size not in (-1, kind.block)
                or self.scale_dtype
                or self.offsets > has_offsets
            ):
                raise ValueError(f"torchq: {qtype.name} has its own blocks, offsets and scales")
            object.__setattr__(self, "block_size", kind.block)
            object.__setattr__(self, "offsets", has_offsets)
            return
        _check_block_size(self.block_size)
        if self.offsets and not qtype.is_integer:
            raise ValueError(f"torchq: only integer types take offsets, but qtype is {qtype.name}")
        scale_dtype = None if self._has_binary_tensor_scale else self.scale_dtype
        if scale_dtype not in _SCALE_DTYPES:
            raise ValueError(
                f"torchq: scale_dtype must be float16 or bfloat16, but got {self.scale_dtype}"
            )
        if qtype.block and (scale_dtype or self.block_size not in (-1, qtype.block)):
            raise ValueError(
                f"torchq: {qtype.name} has one-byte scales for blocks of {qtype.block}, so it "
                "takes no scale_dtype or other block_size"
            )
        if self.search and ((qtype.block and not qtype.has_tensor_scale) or qtype.bits > 8):
            raise ValueError(
                f"torchq: search is for nvfp4 and types of up to 8 bits with real scales, "
                f"not {qtype.name}"
            )

    @property
    def _has_binary_tensor_scale(self) -> bool:
        return self.qtype == "nvfp4" and self.scale_dtype == torch.float8_e8m0fnu


@dataclass(frozen=True)
class Activations:
    """Says how a linear layer rounds its input in each call.

    With "int8" on the CPU, convolutions round their inputs too. They use uint8 with a zero point,
    and a scale for each image or a static one, whatever the `block_size`.

    Args:
        qtype: "int8" or "float8_e4m3fn".
        block_size: How many elements of a row share a scale; -1 is the whole row.
        min_rows: An input with fewer rows stays floating.
        static: In place of blocks, one scale that calibration finds by "minmax", "percentile",
            "mse" or "entropy".
        percentile: The percentage of magnitudes that "percentile" leaves unclipped.

    Examples:
        >>> recipe = torchq.Recipe(cpu_activations=torchq.Activations(block_size=32))
        >>> torchq.report(torchq.quantize_model(torch.nn.Linear(64, 8), recipe)).rows[0].scheme
        'int8 per channel, input int8 in blocks of 32'
    """

    qtype: str = "int8"
    block_size: int = 64
    min_rows: int = 0
    static: str | None = None
    percentile: float = 99.99

    def __post_init__(self) -> None:
        if self.qtype not in ("int8", "float8_e4m3fn"):
            raise ValueError(
                f"torchq: activations' qtype must be 'int8' or 'float8_e4m3fn', but got "
                f"{self.qtype!r}"
            )
        _check_block_size(self.block_size)
        if not isinstance(self.min_rows, int) or abs(self.min_rows) >= 2**63:
            raise ValueError(f"torchq: min_rows must be an integer, but got {self.min_rows!r}")
        if self.static not in (None, *_METHODS):
            raise ValueError(
                f"torchq: static must be None or one of {', '.join(_METHODS)}, but got "
                f"{self.static!r}"
            )
        if self.static == "entropy" and self.qtype != "int8":
            raise ValueError("torchq: 'entropy' needs the even steps of int8")
        if not 50 <= self.percentile <= 100:
            raise ValueError(f"torchq: percentile must be from 50 to 100, but is {self.percentile}")


@dataclass(frozen=True)
class Recipe:
    """Says what `torchq.quantize_model` does to each layer.

    Args:
        weights: How linear layers, convolutions, recurrent layers and experts are stored.
        cpu_activations: How a layer rounds its input on the CPU. With None, it stays floating.
        cuda_activations: The same, on a GPU.
        embeddings: How tables are stored, and also a language model's head, whose input stays
            floating.
        gptq: Whether, given calibration, each weight makes up for the rounding of those before it.

    Examples:
        >>> from dataclasses import replace
        >>> replace(torchq.Recipe.of("int8"), cpu_activations=None).weights.qtype
        'int8'
    """

    weights: Weights = Weights()
    cpu_activations: Activations | None = None
    cuda_activations: Activations | None = None
    embeddings: Weights = Weights("int8", block_size=32, scale_dtype=torch.float16)
    gptq: bool = True

    def __post_init__(self) -> None:
        for name in ("weights", "embeddings", "cpu_activations", "cuda_activations"):
            value, kind = getattr(self, name), Activations if "activations" in name else Weights
            if not isinstance(value, kind) and not (kind is Activations and value is None):
                raise TypeError(f"torchq: {name} must be torchq.{kind.__name__}, but got {value!r}")
        both = {(a.static, a.qtype, a.percentile) for a in self._activations}
        if len(both) > 1 and self._static:
            raise ValueError(
                "torchq: a layer has one static scale, so cpu_activations and cuda_activations "
                "must agree on it, or one must be None"
            )

    @staticmethod
    def of(recipe: "Recipe | str") -> "Recipe":
        """Returns the preset of this name, or the recipe itself if it is one."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str) or recipe not in PRESETS:
            raise ValueError(
                f"torchq: recipe must be a Recipe or one of {', '.join(PRESETS)}, but got "
                f"{recipe!r}"
            )
        return PRESETS[recipe]

    @property
    def _activations(self) -> list[Activations]:
        return [each for each in (self.cpu_activations, self.cuda_activations) if each]

    @property
    def _static(self) -> Activations | None:
        return next((each for each in self._activations if each.static), None)

    def _without_static(self) -> "Recipe":
        """Returns the recipe with scales that are chosen in each call, for blocks of the input."""
        cpu, cuda = (
            a and replace(a, static=None) for a in (self.cpu_activations, self.cuda_activations)
        )
        return replace(self, cpu_activations=cpu, cuda_activations=cuda)


def input_scheme_of(activations: Activations | None, *, is_static: bool) -> InputScheme | None:
    """Returns how a layer will round its input. A static scale takes the place of blocks."""
    if activations is None:
        return None
    block_size = -1 if is_static else activations.block_size
    return InputScheme(activations.qtype, block_size, activations.min_rows)


def _groups_of_32(qtype: str, *, offsets: bool) -> Weights:
    return Weights(qtype, block_size=32, offsets=offsets, scale_dtype=torch.float16, search=True)


def _rotated(bits: int) -> Recipe:
    weights = Weights(f"int{bits}", search=True, rotate=True)
    return Recipe(weights, ROTATED_INPUT, embeddings=weights)


def plain_form(weights: Weights) -> Weights:
    """Returns what takes the place of rotated weights or a k-quant, where a layer can't have them.

    GGUF holds what stands in for a k-quant.
    """
    bits = find_qtype(weights.qtype).bits
    if not weights.rotate and bits == 6:
        return Recipe().embeddings
    return _groups_of_32(f"uint{bits if weights.rotate else max(bits, 4)}", offsets=True)


# A rotated input has no outliers, so one scale serves its row.
ROTATED_INPUT = Activations("int8", block_size=-1)
PRESETS = {
    "int8": Recipe(Weights("int8"), Activations("int8", block_size=64)),
    "int8-static": Recipe(Weights("int8"), Activations("int8", static="minmax")),
    "int4": Recipe(_groups_of_32("uint4", offsets=True), Activations("int8", block_size=32)),
    "int5": Recipe(_groups_of_32("uint5", offsets=True), Activations("int8", block_size=32)),
    "int2": Recipe(_groups_of_32("uint2", offsets=True), Activations("int8", block_size=32)),
    # Readers cast the scales to the model's dtype, and every usual one holds these exactly.
    "w4a16": Recipe(Weights("int4", block_size=128, scale_dtype=torch.bfloat16, search=True)),
    # Up to 64 rows, the CUDA kernels read the weights once and quantizing would gain nothing.
    "fp8": Recipe(
        Weights("float8_e4m3fn"),
        cuda_activations=Activations("float8_e4m3fn", block_size=-1, min_rows=65),
    ),
    "nf4": Recipe(_groups_of_32("nf4", offsets=False)),
    **{f"rot{bits}": _rotated(bits) for bits in range(2, 7)},
    **{name: Recipe(Weights(name)) for name in ("mxfp8", "mxfp4", "nvfp4")},
}
