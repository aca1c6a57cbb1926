"""Times contenders in turn, so that a drifting machine affects them all alike."""

import statistics
import time
from collections.abc import Callable

Contenders = dict[str, Callable[[], object]]

ROUND_SECONDS = 0.02
MIN_ROUNDS = 7


def race(
    contenders: Contenders, seconds: float, wait: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Each contender's median seconds a call, over interleaved rounds. `wait` drains a device."""

    def seconds_per_call(function: Callable[[], object], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, function in contenders.items():
        seconds_per_call(function, 2)
        calls[name] = max(1, int(ROUND_SECONDS / seconds_per_call(function, 2)))
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, done = time.perf_counter() + seconds, 0
    while done < MIN_ROUNDS or time.perf_counter() < deadline:
        for name, function in contenders.items():
            # Untimed, while the previous contender's threads stop spinning and the caches refill.
            seconds_per_call(function, max(1, calls[name] // 2))
            rounds[name].append(seconds_per_call(function, calls[name]))
        done += 1
    return {name: statistics.median(times) for name, times in rounds.items()}
