"""Decides which requests run, reads their prompts in chunks, and extends their texts together."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.batching.prefixes import Prefixes
from torchq._integrations.transformers.fusing.batching.traits import Traits, call_for, traits_of
from torchq._integrations.transformers.fusing.calls import Call
from torchq._integrations.transformers.fusing.decoding import Decoding
from torchq._library import native
from torchq._platform import whole_memory
from torchq._runtime.generation import MOST_DRAFTED, Kind, Processor, drawn_seed

CHUNK_TOKENS, MOST_RUNNING = 256, 32
# A single token of a prompt would need a graph of its own.
_LEAST_CHUNK = 2
# A shorter prefix than this isn't worth a step of its own.
_LEAST_SHARED = 16


@dataclass(eq=False)
class Request:
    """One text to generate.

    Attributes:
        model: A fused model.
        arguments: Those of its `generate`, with the prompt as `input_ids`.
        seed: The text is what `generate` gives after `torch.manual_seed(seed)`.
        watch_scores: Is given the scores from which each token is chosen.
    """

    model: Any
    arguments: dict[str, Any]
    seed: int | None = None
    watch_scores: Callable[[Tensor], object] | None = None


class Update(NamedTuple):
    """A request's new tokens. Its last update `has_ended`."""

    request: Request
    tokens: list[int]
    has_ended: bool
    error: Exception | None = None


@dataclass(eq=False)
class _Running:
    """A request that has room in the cache. It has a sampler once its prompt has been read."""

    request: Request
    traits: Traits
    size: int
    call: Call | None = None
    held: int = 0
    is_text: bool = False
    answer: list[int] = field(default_factory=list)
    decoding: Decoding | None = None
    sampler: Any = None


class Session:
    """Serves requests for any fused models, whose texts don't depend on one another.

    One thread drives it, by calling `step` while it `is_busy`. A request starts once the cache has
    room for its prompt and its longest answer. Earlier texts take whatever room is left.

    Args:
        cache_bytes: The bound, which by default is a quarter of the memory.
        chunk_tokens: Answers go on after each this many tokens of a prompt.
    """

    def __init__(
        self,
        cache_bytes: int | None = None,
        chunk_tokens: int = CHUNK_TOKENS,
        most_running: int = MOST_RUNNING,
        *,
        reuses_prefixes: bool = True,
    ) -> None:
        self.cache_bytes = cache_bytes or whole_memory() // 4
        self._chunk_tokens, self._most_running = chunk_tokens, most_running
        self._reuses_prefixes = reuses_prefixes
        self._traits: dict[Any, Traits] = {}
        self._prefixes = Prefixes()
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, _Running] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    @torch.no_grad()
    def traits(self, model: Any) -> Traits:
        """The first call for a model runs it, and so spares the first request the wait."""
        if model in self._traits and self._traits[model].has_changed():
            del self._traits[model]
            self.forget_prefixes()
        if model not in self._traits:
            self._traits[model] = traits_of(model)
        return self._traits[model]

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Frees its pages, if it hasn't ended. It gets no more updates."""
        if self._running.pop(request, None) is None and request in self._waiting:
            self._waiting.remove(request)

    def forget_prefixes(self) -> int:
        """Returns the bytes that they counted for."""
        size, self._prefixes = self._prefixes.size, Prefixes()
        return size

    @torch.no_grad()
    def step(self, seconds: float = 0) -> list[Update]:
        """Extends the answers by a step and reads a chunk, or else extends them for `seconds`."""
        updates = self._admit()
        answering = [each for each in self._running.values() if each.sampler]
        reading = next((each for each in self._running.values() if not each.sampler), None)
        if answering:
            native.Sampler.advance([each.sampler for each in answering], 0 if reading else seconds)
        for each in answering:
            updates += self._attempt(each, self._collect)
        if reading:
            # Prompts take turns, so that a long one doesn't keep the others waiting.
            self._running[reading.request] = self._running.pop(reading.request)
            updates += self._attempt(reading, self._read_chunk)
        self._prefixes.shrink_to(self._room)
        return updates

    @property
    def _room(self) -> int:
        return self.cache_bytes - sum(each.size for each in self._running.values())

    def _admit(self) -> list[Update]:
        refusals = []
        while self._waiting and len(self._running) < self._most_running:
            try:
                running = self._sized(self._waiting[0])
            except Exception as error:
                refusals.append(Update(self._waiting.popleft(), [], True, error))
                continue
            if running.size > self._room:
                break
            self._running[self._waiting.popleft()] = running
        self._prefixes.shrink_to(self._room)
        return refusals

    def _sized(self, request: Request) -> _Running:
        """Cuts its answer down to what the context and the cache can hold."""
        traits, arguments = self.traits(request.model), request.arguments
        length = arguments["input_ids"].shape[1]
        answer = traits.room_for_answer(self.cache_bytes, length, arguments.get("max_new_tokens"))
        request.arguments = arguments | {"max_new_tokens": answer}
        return _Running(request, traits, traits.bytes_for(length + answer))

    def _attempt(
        self, running: _Running, work: Callable[[_Running], Update | None]
    ) -> list[Update]:
        """An error ends one request, and harms no other."""
        try:
            update = work(running)
        except Exception as error:
            # Its traceback would keep the request's pages.
            update = Update(running.request, [], True, error.with_traceback(None))
        if update and update.has_ended:
            del self._running[running.request]
        return [update] if update else []

    def _read_chunk(self, running: _Running) -> Update | None:
        model, traits = running.request.model, running.traits
        if (call := running.call) is None:
            call = running.call = call_for(model, running.request.arguments)
            is_text = internals.is_text(call.prompt, call.config, call.arguments)
            running.is_text = is_text and traits.reads_in_chunks
        length = call.prompt.shape[1]
        end = self._end_of_chunk(running, call) if running.is_text else length
        if end < length:
            cut = internals.cut_to(end, call.config, call.arguments)
            internals.prefill(model, call.prompt[:, :end], *cut)
        else:
            running.decoding = Decoding(model, call.prompt, call.config, call.arguments)
        running.held = end
        self._keep(running, call, call.prompt[0, :end])
        if end < length:
            return None
        running.sampler = _sampler_for(running, call)
        native.Sampler.advance([running.sampler], 0)
        return self._collect(running)

    def _end_of_chunk(self, running: _Running, call: Call) -> int:
        """First skips what an earlier text has read."""
        length, parting = call.prompt.shape[1], 0
        while self._shares(running):
            wanted = call.prompt[0, :-_LEAST_CHUNK]
            cache, parting = self._prefixes.find(call.model, wanted, running.held)
            if cache is None:
                break
            call.arguments[internals.cache_argument(call.model)], running.held = cache, parting
        end = running.held + self._chunk_tokens
        # Where two texts part, a third will probably part from them too.
        if running.held + _LEAST_SHARED <= parting < end:
            end = parting
        return end if end + _LEAST_CHUNK <= length else length

    def _shares(self, running: _Running) -> bool:
        is_latest = self._traits.get(running.request.model) is running.traits
        may_share = self._reuses_prefixes and running.is_text and running.traits.is_invariant
        return may_share and is_latest and not running.traits.has_changed()

    def _keep(self, running: _Running, call: Call, tokens: Tensor) -> None:
        if self._shares(running):
            cache = call.arguments[internals.cache_argument(call.model)]
            self._prefixes.keep(call.model, tokens, cache, running.traits.bytes_for(len(tokens)))

    def _collect(self, running: _Running) -> Update:
        tokens, has_ended = running.sampler.take(), not running.sampler.goes_on
        running.answer += tokens
        if has_ended and running.call and running.decoding:
            running.decoding.end_stream()
            text = torch.cat([running.call.prompt[0], torch.tensor(running.answer)])
            self._keep(running, running.call, text[:-1])
        return Update(running.request, tokens, has_ended)


def _sampler_for(running: _Running, call: Call) -> Any:
    request, decoding = running.request, running.decoding
    assert decoding is not None
    rules = call.rules(decoding.logits.shape[-1], [])
    rules.seed = drawn_seed(request.seed) if call.config.do_sample else None
    if watch := request.watch_scores:

        def show(_: Tensor, scores: Tensor) -> Tensor:
            watch(scores[0])
            return scores

        rules.processors.append(Processor(Kind.CUSTOM, function=show))
    return native.Sampler(decoding, rules, call.prompt.tolist(), MOST_DRAFTED, False, None, None)
