"""The memory that layers keep their weights in."""

import os
from pathlib import Path

import pytest
import torch

from torchq._library import ops

PAGE, HUGE_PAGE = os.sysconf("SC_PAGESIZE"), 2 << 20


def resident_bytes():
    # Unlike statm, this file is exact.
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Anonymous:"))


# The first size loses most to rounding, and the last leaves most of each region unused.
@pytest.mark.parametrize("size", [16 * PAGE + 1, 300_000, (33 << 20) + 1])
def test_weights_take_little_more_than_their_size_and_give_it_back(size):
    weights = torch.ones(size, dtype=torch.uint8)
    ops._resident_copy(weights)
    before = resident_bytes()
    copies = [ops._resident_copy(weights) for _ in range((140 << 20) // size)]
    # One huge page is partly filled, and another allows for the tensors' own objects.
    slack = 2 * HUGE_PAGE
    assert resident_bytes() - before <= len(copies) * size * 17 / 16 + slack
    del copies[::2]
    assert resident_bytes() - before <= len(copies) * size * 17 / 16 + slack
