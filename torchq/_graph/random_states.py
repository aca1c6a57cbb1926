"""Undoes the random draws of a call that the user didn't make."""

import random

import numpy
import torch


class RandomStates:
    """The states of the global generators of torch, Python and NumPy, as they are now."""

    def __init__(self) -> None:
        self._torch, self._python = torch.get_rng_state(), random.getstate()
        self._numpy = numpy.random.get_state()

    def has_drawn_outside_torch(self) -> bool:
        are_equal = map(numpy.array_equal, numpy.random.get_state(), self._numpy)
        return random.getstate() != self._python or not all(are_equal)

    def restore(self, *, torchs_too: bool = True) -> None:
        if torchs_too:
            torch.set_rng_state(self._torch)
        if self.has_drawn_outside_torch():
            random.setstate(self._python)
            numpy.random.set_state(self._numpy)
