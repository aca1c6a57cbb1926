"""Runs transformers' `generate_batch`, and the manager behind it, on a fused model's session."""

import functools
import random
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import continuous_api
from transformers.generation.continuous_batching.requests import RequestState, RequestStatus
from transformers.generation.continuous_batching.utils import drain_queue

from torchq._integrations.transformers.fusing.batching.session import (
    CHUNK_TOKENS,
    MOST_RUNNING,
    Request,
    Session,
    Update,
)
from torchq._platform import whole_memory
from torchq._runtime.fused import forward_of
from torchq._runtime.generation import drawn_seed

# The manager takes a negative end token for none, but `generate` would warn of it.
_NO_TOKEN = 2**31
_NOT_FOR_ONE_TEXT = re.compile("_|transformers_version|max_length|cache_impl|continuous_batching")
_STEP_SECONDS, _IDLE_SECONDS = 0.02, 0.1


class Manager(continuous_api.ContinuousBatchingManager):
    """Keeps the queues, the thread and the methods of transformers' manager, but not its loop."""

    def __init__(self, model: Any, generation_config: Any, config: Any) -> None:
        super().__init__(model, generation_config, config)
        share = config.max_memory_percent
        self._session = Session(
            share and int(share * whole_memory()),
            config.max_batch_tokens or CHUNK_TOKENS,
            config.max_requests_per_batch or MOST_RUNNING,
            reuses_prefixes=config.allow_block_sharing,
        )
        self._config = config
        given = vars(generation_config).items()
        self._settings = {
            k: v for k, v in given if v is not None and not _NOT_FOR_ONE_TEXT.match(k)
        }
        self._seeds = random.Random(drawn_seed(config.seed))
        # Each request's state, and the scores of the tokens that it has yet to be told of.
        self._states: dict[Request, tuple[RequestState, deque[Tensor]]] = {}

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since the engine has its own attention."""

    def warmup(self) -> None:
        traits = self._session.traits(self.model)
        if blocks := self._config.num_blocks:
            self._session.cache_bytes = traits.bytes_for(blocks * self._config.page_size)
        # transformers warns if a manager that is stopped has none.
        self.batch_processor: Any = self._session
        self.warmed_up = True

    @contextmanager
    def pause(self, release_memory: bool = False) -> Iterator[int | None]:
        """Only the pages of texts that have ended can be released."""
        with super().pause():
            yield self._session.forget_prefixes() if release_memory else None

    def _run_generation_loop(self, *args: Any, **kwargs: Any) -> None:
        status = self.background_thread_status
        error: Exception = RuntimeError("the manager was stopped before this request had ended")
        try:
            self.warmup()
            while (wish := status.local_status) != status.HARD_STOP:
                if status.is_pause_requested():
                    status.pause_and_wait()
                self._wake_up_loop.clear()
                self._take_requests()
                if self._session.is_busy:
                    self._deliver(self._session.step(_STEP_SECONDS))
                elif wish == status.FLUSH_AND_STOP:
                    break
                else:
                    self._wake_up_loop.wait(_IDLE_SECONDS)
        except Exception as fatal:
            status.record_fatal_error(error := fatal)
        finally:
            self._take_requests()
            for request in self._states:
                self._session.cancel(request)
            self._deliver([Update(request, [], True, error) for request in self._states])
            self._session.forget_prefixes()
            status.mark_as_stopped()

    def _take_requests(self) -> None:
        # A request is queued before it is cancelled, so this order misses no cancellation.
        cancelled = set(drain_queue(self.cancel_queue))
        for state in drain_queue(self.input_queue):
            names = (f"{state.request_id}__child#{i}" for i in range(state.num_children))
            for each in (state, *map(state.fork, names)):
                try:
                    self._add(each)
                except Exception as error:
                    self.output_router.fail_and_deliver(each, error)
        for request, (state, _) in list(self._states.items()) if cancelled else ():
            if {state.request_id, state.request_id.partition("__child#")[0]} & cancelled:
                self._session.cancel(request)
                del self._states[request]

    def _add(self, state: RequestState) -> None:
        ends = torch.tensor(-1 if state.eos_token_id is None else state.eos_token_id).flatten()
        arguments = {
            "input_ids": torch.tensor([state.initial_tokens], dtype=torch.long),
            **self._settings,
            "max_new_tokens": state.max_new_tokens,
            "eos_token_id": ends[ends >= 0].tolist() or _NO_TOKEN,
            **state.logit_processor_kwargs,
        }
        scores: deque[Tensor] = deque()
        watch = scores.append if self._config.return_logprobs else None
        request = Request(self.model, arguments, self._seeds.getrandbits(62), watch)
        self._states[request] = state, scores
        self._session.add(request)

    def _deliver(self, updates: list[Update]) -> None:
        outputs = []
        for request, tokens, has_ended, error in updates:
            state, scores = self._states.pop(request) if has_ended else self._states[request]
            if error is not None:
                self.output_router.fail_and_deliver(state, error)
                continue
            for place, token in enumerate(tokens, 1):
                state.status = RequestStatus.DECODING
                chance = float(scores.popleft().log_softmax(0)[token]) if scores else None
                state.update_and_check_completion(token, chance)
                is_last = has_ended and place == len(tokens)
                state.status = RequestStatus.FINISHED if is_last else RequestStatus.DECODING
                if state.streaming or is_last:
                    outputs.append(state.to_generation_output())
        self.output_router.deliver_batch(outputs)


def install() -> None:
    own = continuous_api.ContinuousMixin.init_continuous_batching

    @functools.wraps(own)
    def start(
        model: Any,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_kept = hasattr(model, "_cached_continuous_batching_manager")
        if is_kept or forward_of(model) is None or model.device.type != "cpu":
            return own(model, generation_config, continuous_batching_config, *args, **kwargs)
        settings = generation_config or model.generation_config
        config = continuous_batching_config or getattr(settings, "continuous_batching_config", None)
        return Manager(model, settings, config or ContinuousBatchingConfig())

    continuous_api.ContinuousMixin.init_continuous_batching = start  # type: ignore[method-assign, assignment]
