"""`fuse_decoder`, which fuses a model that generates, in place."""

import warnings
from typing import Literal, TypeVar

from torch.nn import Module

from torchq._models.modules import check_model
from torchq._runtime.fused import Fusion

Model = TypeVar("Model", bound=Module)


def fuse_decoder(model: Model, *, cache: Literal["int8"] | None = None) -> Model:
    """Makes a quantized model that generates run in C++ on the CPU, and returns it.

    It reads the architecture from the model's own code, so that may be any: a language model, one
    with an encoder or a vision tower, or remote code. The model changes in place, and generates and
    saves as before. A call that can't be fused, such as one that needs gradients, runs the model's
    own code, with one warning for each cause.

    Args:
        model: A quantized model of transformers, on the CPU.
        cache: Keys and values are kept in 16 bits, or with "int8" in about half that.

    Examples:
        >>> import transformers
        >>> from torchq.transformers import fuse_decoder
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=2
        ... )
        >>> model = fuse_decoder(torchq.quantize_model(transformers.LlamaForCausalLM(config)))
        >>> model.generate(torch.tensor([[5, 6, 7]]), min_new_tokens=4, max_new_tokens=4).shape
        torch.Size([1, 7])
    """
    check_model(model)
    if cache not in [None, "int8"]:
        raise ValueError(f'torchq: cache must be None or "int8", but got {cache!r}')
    if not Fusion(cache).install(model):
        name = type(model).__name__
        message = (
            f"torchq: fuse_decoder left this {name} as it is, because it has no quantized layer"
        )
        warnings.warn(message, stacklevel=2)
    return model
