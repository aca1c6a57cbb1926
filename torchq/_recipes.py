"""How a model's layers are quantized."""

from dataclasses import dataclass

import torch

from torchq._qtypes import find_qtype


def _check_block_size(block_size: int) -> None:
    if not isinstance(block_size, int) or (block_size < 1 and block_size != -1):
        raise ValueError(
            f"torchq: block_size must be a positive integer, or -1 for a whole row, but got "
            f"{block_size!r}"
        )


@dataclass(frozen=True)
class Weights:
    """How a matrix with a row for each output is stored.

    Args:
        qtype: Any of :func:`torchq.quantize`'s.
        block_size: How many weights of a row share their parameters; -1 is the whole row. A block
            format brings its own.
        offsets: Whether each block has a real-valued offset. If not, it is symmetric.
        scale_dtype: float16 or bfloat16, for scales and offsets. A matrix that is beyond its range
            keeps them in float32.
    """

    qtype: str = "int8"
    block_size: int = -1
    offsets: bool = False
    scale_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        qtype = find_qtype(self.qtype)
        _check_block_size(self.block_size)
        if self.offsets and not qtype.is_integer:
            raise ValueError(f"torchq: only integer types take offsets, but qtype is {qtype.name}")
        if self.scale_dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                f"torchq: scale_dtype must be float16 or bfloat16, but got {self.scale_dtype}"
            )
        if qtype.block and (self.scale_dtype or self.block_size not in (-1, qtype.block)):
            raise ValueError(
                f"torchq: {qtype.name} has one-byte scales for blocks of {qtype.block}, so it "
                "takes no scale_dtype or other block_size"
            )


@dataclass(frozen=True)
class Activations:
    """How a linear layer quantizes its input, in each call.

    Args:
        qtype: "int8" or "float8_e4m3fn".
        block_size: How many elements of a row share a scale; -1 is the whole row.
        min_rows: An input with fewer rows stays floating.
    """

    qtype: str = "int8"
    block_size: int = 64
    min_rows: int = 0

    def __post_init__(self) -> None:
        if self.qtype not in ("int8", "float8_e4m3fn"):
            raise ValueError(
                f"torchq: activations' qtype must be 'int8' or 'float8_e4m3fn', but got "
                f"{self.qtype!r}"
            )
        _check_block_size(self.block_size)


@dataclass(frozen=True)
class Recipe:
    """What :func:`torchq.quantize_model` does to each layer. Without activations, inputs stay
    floating. `embeddings` also stores a language model's head, whose input is never quantized.

    >>> from dataclasses import replace
    >>> replace(torchq.Recipe.of("int8"), cpu_activations=None).weights
    Weights(qtype='int8', block_size=-1, offsets=False, scale_dtype=None)
    """

    weights: Weights = Weights()
    cpu_activations: Activations | None = None
    cuda_activations: Activations | None = None
    embeddings: Weights = Weights("int8", 32, scale_dtype=torch.float16)

    @staticmethod
    def of(recipe: "Recipe | str") -> "Recipe":
        """The preset of this name, or the recipe itself."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str) or recipe not in _PRESETS:
            raise ValueError(
                f"torchq: recipe must be a Recipe or one of {', '.join(_PRESETS)}, but got "
                f"{recipe!r}"
            )
        return _PRESETS[recipe]


_PRESETS = {
    "int8": Recipe(Weights("int8"), Activations("int8", 64)),
    "int4": Recipe(Weights("uint4", 32, True, torch.float16), Activations("int8", 32)),
    # Up to 64 rows, the CUDA kernels read the weights once and quantizing would gain nothing.
    "fp8": Recipe(Weights("float8_e4m3fn"), None, Activations("float8_e4m3fn", -1, min_rows=65)),
}
