"""Picks one option for each matrix, to lose the least within limits on size and time."""

import heapq
from collections.abc import Sequence

# A price on time starts at this share of the loss, and rises by this factor so many times at most.
_FIRST_PRICE, _RISE, _ROUNDS = 0.01, 1.025, 450


def choose(sizes: list[list[int]], losses: list[list[float]], spare: int) -> list[int]:
    """Starts each matrix at its first option, and spends the spare bytes where each gains most."""
    picks = [0] * len(sizes)
    upgrades: list[tuple[float, int, int]] = []

    def push_best_upgrade(matrix: int) -> None:
        size, loss = sizes[matrix][picks[matrix]], losses[matrix][picks[matrix]]
        possible = [
            ((losses[matrix][option] - loss) / max(larger - size, 1), matrix, option)
            for option, larger in enumerate(sizes[matrix])
            if option > picks[matrix] and larger - size <= spare and losses[matrix][option] <= loss
        ]
        if possible:
            heapq.heappush(upgrades, min(possible))

    for matrix in range(len(sizes)):
        push_best_upgrade(matrix)
    while upgrades:
        _, matrix, option = heapq.heappop(upgrades)
        if (extra := sizes[matrix][option] - sizes[matrix][picks[matrix]]) <= spare:
            picks[matrix], spare = option, spare - extra
        push_best_upgrade(matrix)
    return picks


def choose_in_time(
    sizes: list[list[int]],
    losses: list[list[float]],
    spare: int,
    times: list[list[Sequence[float]]],
    limits: Sequence[float],
) -> list[int]:
    """Does what `choose` does, and raises the price of each kind of time until it is in its limit.

    If the bytes allow no choice within the limits, it returns the one at the highest prices.

    Args:
        times: For each option, a time for each of the limits.
    """
    prices, picks = [0.0] * len(limits), choose(sizes, losses, spare)
    least_loss = sum(own[pick] for own, pick in zip(losses, picks, strict=True))
    for _ in range(_ROUNDS):
        chosen = [own[pick] for own, pick in zip(times, picks, strict=True)]
        over = [n for n, most in enumerate(limits) if sum(each[n] for each in chosen) > most]
        if not over:
            break
        for n in over:
            prices[n] = _RISE * prices[n] or _FIRST_PRICE * least_loss / limits[n]
        priced = [
            [loss + sum(map(float.__mul__, prices, each)) for loss, each in zip(*own, strict=True)]
            for own in zip(losses, times, strict=True)
        ]
        picks = choose(sizes, priced, spare)
    return picks
