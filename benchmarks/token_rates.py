"""Times language models as they generate, in turns."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchq._runtime.fused import forward_of

STEPS = 32


class Clock:
    """A streamer that notes when each token comes. It is given the prompt first."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        del self.times[0]


def token_times(
    model: Any, prompt: list[int], count: int, batch: int = 1, **options: Any
) -> list[float]:
    tokens = torch.stack([torch.tensor(prompt).roll(row) for row in range(batch)])
    clock = Clock()
    options = {"do_sample": False, "eos_token_id": None, "streamer": clock} | options
    # Random tokens soon lead a model to repeat itself, which drafts would make look fast.
    if forward_of(model):
        options.setdefault("prompt_lookup_num_tokens", 0)
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)
    return clock.times


def rates(
    runs: dict[str, Callable[..., list[float]]], length: int, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Returns each contender's tokens a second for one sequence, in prefill and in decoding."""
    prompt = torch.randint(100, 30000, (length,), generator=torch.manual_seed(0)).tolist()
    times: dict[str, list[list[float]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            # Untimed, while the previous contender's threads stop spinning.
            run(prompt[:4], 4)
            times[name].append(run(prompt, STEPS + 1))
    median = statistics.median
    return (
        {name: length / median(t[0] for t in each) for name, each in times.items()},
        {name: STEPS / median(t[-1] - t[0] for t in each) for name, each in times.items()},
    )
