"""`fuse_decoder`, and the `forward` that it gives a decoder."""

import inspect
import logging
import threading
import warnings
import weakref
from typing import Any, Literal, TypeVar

import torch
from torch.nn import Module

from torchq._integrations.transformers.decoder.blocks import (
    Description,
    UnservedError,
    has_other_forward,
)
from torchq._integrations.transformers.decoder.calls import Runner, check_request
from torchq._integrations.transformers.decoder.checking import check_description
from torchq._integrations.transformers.decoder.families import FAMILIES, family_of
from torchq._integrations.transformers.decoder.snapshot import Snapshot, code_of
from torchq._integrations.transformers.internals import cache_argument
from torchq._models.modules import check_model
from torchq.nn._layers import published_as

Model = TypeVar("Model", bound=Module)

_CODE_BYTES = {None: 2, "int8": 1}
_logger = logging.getLogger("torchq")


def fuse_decoder(model: Model, *, cache: Literal["int8"] | None = None) -> Model:
    """Makes a quantized language model run its blocks in C++ on the CPU, and returns it.

    The model changes in place, and stays a transformers model: it generates and saves as before.
    A call that the kernels can't serve, such as one that needs gradients, takes the ordinary path,
    and the logger "torchq" gives the reason at the level INFO. A model that can't be fused is left
    as it is, with a warning.

    Args:
        model: A quantized language model of transformers, on the CPU.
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
    if cache not in list(_CODE_BYTES):
        raise ValueError(f'torchq: cache must be None or "int8", but got {cache!r}')
    decoders = [module for module in model.modules() if family_of(module)]
    if not decoders:
        _warn(model, f"it has none of the decoders that can be fused: {', '.join(FAMILIES)}")
    for decoder in decoders:
        forward = FusedForward(decoder, cache)
        if has_other_forward(decoder) and not isinstance(decoder.forward, FusedForward):
            _warn(decoder, "another library, such as accelerate, has wrapped its forward")
        elif isinstance(refusal := forward.runner(thorough=True), str):
            _warn(decoder, refusal)
        else:
            vars(decoder)["forward"] = forward
    return model


def _warn(model: Module, reason: str) -> None:
    message = f"torchq: fuse_decoder left this {type(model).__name__} as it is, because {reason}"
    warnings.warn(message, stacklevel=3)


@published_as("torchq.transformers._FusedForward")
class FusedForward:
    """Stands in for one decoder's `forward`, and follows the changes to its modules.

    It refers to the decoder weakly, so that deleting a model frees its weights at once.
    """

    def __init__(self, decoder: Module, cache: Literal["int8"] | None) -> None:
        self._decoder: Any = weakref.ref(decoder)
        self._cache = cache
        self._signature = inspect.signature(type(decoder).forward.__get__(decoder))
        self._positional_names = list(self._signature.parameters)
        self._cache_name = cache_argument(decoder)
        self._lock = threading.Lock()
        self._built: tuple[Snapshot, Runner | str] | None = None
        self._checked_code: list[object] = []
        self._logged: set[str] = set()

    @property
    def __signature__(self) -> inspect.Signature:
        return self._signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder = self._decoder()
        if decoder is None:
            raise ReferenceError("torchq: the decoder that this forward belongs to was deleted")
        ordinary = type(decoder).forward
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return ordinary(decoder, *args, **kwargs)
        arguments = dict(zip(self._positional_names[:-1], args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return ordinary(decoder, *args, **kwargs)
        if "past_key_values" in arguments and self._cache_name not in arguments:
            arguments[self._cache_name] = arguments.pop("past_key_values")
        try:
            check_request(decoder, arguments, self._cache_name)
            cache: Any = arguments.get(self._cache_name)
            continues = hasattr(cache, "get_seq_length") and cache.get_seq_length() > 0
            runner = self.runner(thorough=not continues)
            if isinstance(runner, str):
                raise UnservedError(runner)
            return runner.run(decoder, arguments)
        except UnservedError as error:
            self._log_once(f"a {type(decoder).__name__} takes the ordinary path, because {error}")
            if self._current(thorough=False) is None:
                # Kernels that are out of date would keep the earlier weights alive.
                self._built = None
        return ordinary(decoder, **arguments)

    def runner(self, *, thorough: bool) -> Runner | str:
        """Returns the kernels for the decoder as it is now, or the reason that there are none."""
        if (runner := self._current(thorough)) is not None:
            return runner
        with self._lock:
            if (runner := self._current(thorough)) is None:
                self._built = None
                runner = self._build()
                self._built = Snapshot(self._decoder()), runner
            return runner

    def _current(self, thorough: bool) -> Runner | str | None:
        built = self._built
        if built is None or not built[0].is_current(self._decoder(), thorough=thorough):
            return None
        runner = built[1]
        return runner if isinstance(runner, str) or runner.kernels.is_current() else None

    def _build(self) -> Runner | str:
        decoder = self._decoder()
        try:
            family = family_of(decoder)
            if family is None:
                raise UnservedError("its class has changed")
            description = Description(decoder, family)
            runner = Runner(decoder, description, _CODE_BYTES[self._cache])
            if (code := code_of(decoder)) != self._checked_code:
                check_description(decoder, description)
                self._checked_code = code
        except UnservedError as error:
            return str(error)
        return runner

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            _logger.info("torchq: %s", message)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model builds kernels of its own when it is first called."""
        return FusedForward, (self._decoder(), self._cache)
