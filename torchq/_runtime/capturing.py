"""Makes a compiled graph of one call of a module, or finds why there can be none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchq._graph.arguments import Arguments
from torchq._graph.capture import capture
from torchq._graph.nodes import CaptureError, SideEffectError, TracingError, summary_of
from torchq._graph.tracer import Tracer
from torchq._models.listeners import notify_capture
from torchq._runtime.compiling import Compiled, compile_checks
from torchq._runtime.fallbacks import Fallback, logger
from torchq._runtime.packing import Form, Packer
from torchq.nn._matrix import Matrix


@dataclass(frozen=True)
class Refusal:
    """Says that a kind of call has no graph.

    Attributes:
        matches: Takes a call's arguments, and tells whether it is of this kind.
        may_pass: Whether the call changed the model, as many do only once, to fill a cache.
    """

    fallback: Fallback
    matches: Callable[[Any, Any], bool] | None = None
    may_pass: bool = False


class Capturer:
    """Captures the calls of one module.

    Args:
        cache: The type of the codes of keys and values, or None for 16 bits.
        packer: Without one, the weights stay as they are stored.

    Attributes:
        has_pages: Whether to try a cache of ours first.
    """

    def __init__(self, cache: str | None, packer: Packer | None) -> None:
        self._cache, self._packer, self.has_pages = cache, packer, True

    def capture(self, module: Module, args: Any, kwargs: Any) -> Compiled | Refusal:
        """If tracing raises, tries with less: no cache of ours, and then no symbolic sizes."""
        notify_capture(module)
        attempts = dict.fromkeys([(self.has_pages, True), (False, True), (False, False)])
        for has_pages, is_symbolic in attempts:
            options = {"cache": self._cache, "has_pages": has_pages}
            arguments = Arguments(Tracer(is_symbolic=is_symbolic), options)
            try:
                graph = self._compile(module, args, kwargs, arguments)
            except (CaptureError, Exception) as error:
                logger.debug("torchq: no graph for a %s", type(module).__name__, exc_info=True)
                refusal = _refusal(error, arguments)
                if not isinstance(error, TracingError):
                    break
            else:
                # Graphs that took turns with and without pages would copy the cache each time.
                self.has_pages &= has_pages or not is_symbolic
                return graph
        return refusal

    def _compile(self, module: Module, args: Any, kwargs: Any, arguments: Arguments) -> Compiled:
        # This also holds any unpacked codes, which another thread's call could free.
        owners = {each.codes: each for each in module.modules() if isinstance(each, Matrix)}
        packer = self._packer

        def pack(codes: Tensor, weights: Any, form: Form) -> Any:
            # An inference tensor doesn't count its writes.
            if packer is None or codes not in owners or codes.is_inference():
                return None
            return packer.pack(owners[codes], weights, form)

        return Compiled(capture(module, args, kwargs, arguments), pack, owners)


def _refusal(error: BaseException, arguments: Arguments) -> Refusal:
    if isinstance(error, CaptureError):
        fallback = Fallback(str(error), is_minor=True)
    else:
        fallback = Fallback(f"torchq failed to compile it, with {summary_of(error)}")
    matches = compile_checks(arguments.checks) if arguments.is_whole else None
    return Refusal(fallback, matches, may_pass=isinstance(error, SideEffectError))
